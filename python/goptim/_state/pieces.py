"""Reads and writes tensors a piece at a time, so that converting state needs only small temporaries."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime.tensors import local

PIECE = 1 << 18
"""Elements in a piece. It holds whole blocks of every format, and coding it takes about 10 MB."""


class Values(NamedTuple):
    """Real numbers that need not all be in memory. Those of a DTensor are this rank's."""

    like: Tensor  # has their shape, layout, device and placements
    read: Callable[[int, int], Tensor]  # a range of them in row-major order, flat. It starts a piece

    @classmethod
    def of(cls, tensor: Tensor) -> "Values":
        return cls(tensor, lambda first, stop: flat(local(tensor), first, stop))

    def pieces(self) -> Iterator[tuple[int, Tensor]]:
        """Each with the index of its first element."""
        count = local(self.like).numel()
        return ((first, self.read(first, min(first + PIECE, count))) for first in range(0, count, PIECE))

    def to(self, dtype: torch.dtype, convert: Callable[[Tensor], Tensor] = lambda piece: piece) -> Tensor:
        """A new tensor of them all."""
        whole = torch.empty_like(self.like, dtype=dtype)
        for first, piece in self.pieces():
            converted, done = convert(piece), 0
            for view in _views(local(whole), first, first + len(piece)):
                view.copy_(converted[done : done + view.numel()].view(view.shape))
                done += view.numel()
        return whole


def flat(tensor: Tensor, first: int, stop: int) -> Tensor:
    """A range of a plain tensor's elements in row-major order, which may be a view."""
    parts = [view.reshape(-1) for view in _views(tensor, first, stop)]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _views(tensor: Tensor, first: int, stop: int) -> Iterator[Tensor]:
    """A few views that hold that range between them, in order."""
    if tensor.is_contiguous() or tensor.dim() == 1:
        yield tensor.view(-1)[first:stop]
        return
    width = tensor.shape[1:].numel()
    while first < stop:
        row, offset = divmod(first, width)
        if offset == 0 and stop - first >= width:
            yield tensor[row : stop // width]
            first = stop // width * width
        else:
            yield from _views(tensor[row], offset, min(width, stop - row * width))
            first = (row + 1) * width
