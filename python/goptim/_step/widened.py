"""Float32 or float64 copies of many tensors, made and written back in a few batched operators."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from .._runtime.rules import Slot
from .._runtime.tensors import NARROW_DTYPES
from .._runtime.torch_private import foreach
from .._state.floats import rounded
from . import noise

_ALIGNMENT = 16  # elements. Batched kernels read unaligned tensors one element at a time.


class Column:
    """One dense tensor of each parameter, all of one dtype, and the same values in the dtype of the arithmetic."""

    def __init__(self, stored: list[Tensor], dtype: torch.dtype, like: list[Tensor] | None) -> None:
        """`like` is a column that has that dtype already, if there is one."""
        self._stored = stored
        self._flat: Tensor | None = None
        if stored[0].dtype == dtype:
            self.wide = stored
            return
        if like is None:
            self._flat, self.wide = _carved(stored, dtype)
        else:
            self.wide = list(foreach.neg(like))  # torch has no batched empty_like, and any unary operator serves
        foreach.copy_(self.wide, stored)

    def noise_words(self, keys: Sequence[int]) -> Tensor:
        """For a column of gradients: what `write_back` needs in order to round stochastically."""
        flat = self._flat
        if flat is None:
            flat, views = _carved(self._stored, torch.float32)
            foreach.copy_(views, self._stored)
        return noise.hashed(flat, _sizes(self._stored), keys)

    def write_back(self, slot: Slot | None = None, words: Tensor | None = None) -> None:
        """Any rounding but a plain cast takes a column made without `like`."""
        if self.wide is self._stored:
            return
        if self._flat is not None:
            round_(self._flat, self._stored[0].dtype, slot, words)
        foreach.copy_(self._stored, self.wide)


def round_(values: Tensor, dtype: torch.dtype, slot: Slot | None, words: Tensor | None) -> None:
    """Changes the values so that a cast to the dtype rounds them as the kernels would. With `words`, they are flat."""
    if words is not None and dtype in NARROW_DTYPES:
        for part, own_words in noise.in_slices(values, words):
            part.copy_(noise.rounded(part, dtype, own_words, slot))
    elif slot is not None:
        values.copy_(rounded(values, dtype, slot))


def _sizes(tensors: Sequence[Tensor]) -> list[int]:
    return [-(-tensor.numel() // _ALIGNMENT) * _ALIGNMENT for tensor in tensors]


def _carved(tensors: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
    """A new flat tensor, and a view of it with the layout of each of the others."""
    offsets = [0, *itertools.accumulate(_sizes(tensors))]
    flat = tensors[0].new_empty(offsets.pop(), dtype=dtype)
    return flat, [flat.as_strided(one.shape, one.stride(), at) for one, at in zip(tensors, offsets, strict=True)]
