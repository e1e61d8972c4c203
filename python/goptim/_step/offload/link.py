"""All that offloading asks of an accelerator. The tests put a simulated one in its place."""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from ..._runtime.tensors import PLAIN_TYPES


def accelerator() -> torch.device | None:
    """The kind of GPU that this machine has, if it has memory of its own."""
    device = torch.accelerator.current_accelerator(check_available=True)
    return None if device is None or device.type == "mps" else device


class Link:
    """Streams, copies and pinned memory, through torch's device-neutral API.

    Of a stream, the pipeline uses `record_event` and `wait_event`. Of an event, it uses `synchronize`.
    """

    def reaches(self, tensor: Tensor) -> bool:
        """Whether this is an ordinary tensor on the accelerator."""
        return type(tensor) in PLAIN_TYPES and tensor.device.type == self._device_type

    @functools.cached_property
    def _device_type(self) -> str | None:
        device = accelerator()
        return None if device is None else device.type

    def as_current(self, device: torch.device) -> AbstractContextManager[None]:
        """Streams and events end each call by setting the device that was current, which gives it a context.

        Leaving this does not, so a process that uses only its own GPU takes no memory on the first one.
        """
        return torch.accelerator.device_index(device.index)

    def is_capturing(self, device: torch.device) -> bool:
        """Whether the device's current stream records a graph. Not every back end can."""
        ask = getattr(torch.get_device_module(device), "is_current_stream_capturing", None)
        with self.as_current(device):
            return bool(ask and ask())

    def pinned(self, size: int) -> Tensor:
        """That many page-locked bytes, or a RuntimeError."""
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def current_stream(self, device: torch.device) -> torch.Stream:
        return torch.accelerator.current_stream(device)

    def new_stream(self, device: torch.device) -> torch.Stream:
        return torch.Stream(device)

    def copy(self, stream: torch.Stream, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        """Queues the copies, and does not wait for them."""
        with stream:
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
