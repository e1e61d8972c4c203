"""The few host buffers that weights and gradients pass through, and the streams that copy them."""

import threading
from typing import NamedTuple

import torch
from torch import Tensor

from .link import Link

# A power of two, since torch rounds a pinned allocation up to one.
BUFFER_BYTES = 32 << 20
DEPTH = 4


class Buffer:
    """Holds one chunk at a time."""

    def __init__(self, memory: Tensor) -> None:
        self._memory = memory
        self._typed: dict[torch.dtype, Tensor] = {}
        self.uploaded: torch.Event | None = None
        """Marks the end of the last upload from it, which may belong to an earlier step."""

    def view(self, dtype: torch.dtype, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
        """A tensor that starts `offset` bytes in."""
        if dtype not in self._typed:
            with torch.inference_mode(False):  # a later step may run outside it
                self._typed[dtype] = self._memory.view(dtype)
        return self._typed[dtype].as_strided(shape, strides, offset // dtype.itemsize)


class Streams(NamedTuple):
    down: torch.Stream
    up: torch.Stream


class Ring:
    """Makes each buffer and stream when it is first needed, and keeps it."""

    def __init__(self, link: Link, buffer_bytes: int = BUFFER_BYTES, depth: int = DEPTH) -> None:
        self.link = link
        self.buffer_bytes = buffer_bytes
        self.depth = depth
        # Autograd runs each device's hooks on a thread of its own.
        self.lock = threading.Lock()
        self._buffers: list[Buffer] = []
        self._streams: dict[torch.device, Streams] = {}

    def buffer(self, chunk_number: int) -> Buffer:
        index = chunk_number % self.depth
        while len(self._buffers) <= index:
            self._buffers.append(Buffer(self._allocate()))
        return self._buffers[index]

    def streams(self, device: torch.device) -> Streams:
        # Each stream has its own pool in the device's allocator, so new ones on every step would hoard memory.
        if device not in self._streams:
            self._streams[device] = Streams(self.link.new_stream(device), self.link.new_stream(device))
        return self._streams[device]

    def _allocate(self) -> Tensor:
        with torch.inference_mode(False):
            try:
                return self.link.pinned(self.buffer_bytes)
            except RuntimeError:  # WSL2 and some containers limit pinning. The copies are then slower.
                return torch.empty(self.buffer_bytes, dtype=torch.uint8, device="cpu")


shared = Ring(Link())
"""One for the process, so that pinned memory does not grow with the number of optimizers."""
