"""Float32 or float64 copies of many tensors, made and written back in a few batched operators."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._runtime.rules import Slot
from .._runtime.torch_private import foreach
from .._state.floats import rounded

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

    def write_back(self, slot: Slot | None = None) -> None:
        """A slot is rounded as the kernels round it, which takes a column made without `like`."""
        if self.wide is self._stored:
            return
        if slot is not None and self._flat is not None:
            self._flat.copy_(rounded(self._flat, self._stored[0].dtype, slot))
        foreach.copy_(self._stored, self.wide)


def _carved(tensors: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
    """A new flat tensor, and a view of it with the layout of each of the others."""
    offsets = [0]
    for tensor in tensors:
        offsets.append(offsets[-1] + -(-tensor.numel() // _ALIGNMENT) * _ALIGNMENT)
    flat = tensors[0].new_empty(offsets.pop(), dtype=dtype)
    return flat, [flat.as_strided(one.shape, one.stride(), at) for one, at in zip(tensors, offsets, strict=True)]
