"""Streams chunks through the ring: while one steps on the CPU, later ones come down and earlier ones go up.

Five waits order the copies, and the tests fail without any one of them.
"""

from collections.abc import Callable, Sequence

import torch

from .chunks import Chunk
from .ring import Ring


def stream(chunks: Sequence[Chunk], ring: Ring, step: Callable[[Chunk], None]) -> None:
    """Calls `step` on each chunk once it is in its buffer, and copies the weights back.

    On return the gradients have been read, so they may be freed. Each device's current stream waits for the
    weights, so that to the caller this is like any operator on that stream.
    """
    computing = {chunk.device: ring.link.current_stream(chunk.device) for chunk in chunks}
    for device, current in computing.items():
        ring.streams(device).down.wait_event(current.record_event())
    try:
        downloads = [_download(chunk, ring) for chunk in chunks[: ring.depth]]
        for number, chunk in enumerate(chunks):
            downloads[number].synchronize()
            step(chunk)
            _upload(chunk, ring)
            if number + ring.depth < len(chunks):
                downloads.append(_download(chunks[number + ring.depth], ring))
    except BaseException:
        # The caller may free the gradients, and the next step may fill the buffers from another device.
        for device in computing:
            ring.streams(device).down.record_event().synchronize()
        raise
    finally:
        for device, current in computing.items():
            current.wait_event(ring.streams(device).up.record_event())


def _download(chunk: Chunk, ring: Ring) -> torch.Event:
    down = ring.streams(chunk.device).down
    if chunk.buffer.uploaded is not None:
        down.wait_event(chunk.buffer.uploaded)
    ring.link.copy(down, chunk.weights.host + chunk.grads.host, chunk.weights.device + chunk.grads.device)
    return down.record_event()


def _upload(chunk: Chunk, ring: Ring) -> None:
    up = ring.streams(chunk.device).up
    ring.link.copy(up, chunk.weights.device, chunk.weights.host)
    chunk.buffer.uploaded = up.record_event()
