"""Operands are widened a panel at a time, so that a temporary does not grow with the tensor."""

import torch
from torch import Tensor

ELEMENTS = 1 << 21  # in a panel that all threads share
ELEMENTS_PER_THREAD = 96 << 10  # in one that stays in a core's own cache

_CAN_HAVE_NAMES = hasattr(Tensor, "has_names")  # in older versions of torch

Place = tuple[slice, ...] | None  # None is the whole tensor, which is quicker than slicing it


def part(tensor: Tensor, place: Place) -> Tensor:
    return tensor if place is None else tensor[place]


def widened(tensor: Tensor) -> Tensor:
    """A float32 copy with the dimensions in the same order, which `float` does not keep for a slice."""
    return torch.empty_like(tensor, dtype=torch.float32).copy_(tensor)


def cuts(length: int, most: int) -> list[slice]:
    """The fewest slices of about one size, and at most `most` or else 1, that cover the length."""
    count = -(-length // max(most, 1))
    size = -(-length // count)
    return [slice(start, start + size) for start in range(0, length, size)]


def are_ordinary(dtype: torch.dtype, *tensors: Tensor | None) -> bool:
    """Whether those that are given have this dtype, some elements, and no names for their dimensions."""
    for tensor in tensors:
        if tensor is not None and (tensor.dtype != dtype or not tensor.numel() or _has_names(tensor)):
            return False
    return True


def broadcasts(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    return tensor.dim() <= len(shape) and all(size in (1, whole) for size, whole in sizes)


def _has_names(tensor: Tensor) -> bool:
    return _CAN_HAVE_NAMES and any(getattr(tensor, "names", ()))
