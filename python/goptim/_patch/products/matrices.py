"""Matrix products in float32. Whatever is invalid or odd is left to torch, which has the errors for it."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime import torch_isa
from ..._runtime.torch_dispatch import shim_code
from ..operators import gate_module
from . import panels
from .tiles import Sizes, Tiling, tiling

_MOST_DOTTED = 2  # rows or columns, up to which torch's own dot products beat widening the other operand


class Form(NamedTuple):
    operand_rank: int
    result_rank: int
    shared: tuple[int, ...]  # the dimensions of the left operand that the right one has too


PLAIN = Form(2, 2, (1,))
BATCHED = Form(3, 3, (0, 2))
SUMMED = Form(3, 2, (0, 2))


def multiply(form: Form, left: Tensor, right: Tensor, *, out: Tensor | None = None) -> Any:
    return add(form, None, left, right, beta=0, out=out)


def add_in_place(form: Form, addend: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Any:
    return add(form, addend, left, right, out=addend, **factors)


def add_and_activate(addend: Tensor, left: Tensor, right: Tensor, *, use_gelu: bool = False, **options: Any) -> Any:
    """As in torch, the activation takes the rounded product."""
    result = add(PLAIN, addend, left, right, **options)
    if result is NotImplemented:
        return result
    return torch.ops.aten.gelu_(result) if use_gelu else result.relu_()


def add(
    form: Form,
    addend: Tensor | None,
    left: Tensor,
    right: Tensor,
    *,
    beta: Any = 1,
    alpha: Any = 1,
    out: Tensor | None = None,
) -> Any:
    """beta * addend + alpha * left @ right."""
    dtype, left_strides, right_strides = left.dtype, left.stride(), right.stride()
    threads, most = torch.get_num_threads(), panels.ELEMENTS_PER_THREAD
    plan = _plan(form, left.shape, right.shape, left_strides[-1:] == right_strides[:1] == (1,), threads, most)
    if plan is None or not panels.are_ordinary(dtype, left, right, addend):
        return NotImplemented
    shape, sizes, (tile, workers, panel) = plan
    if not alpha or isinstance(alpha, complex) or isinstance(beta, complex):
        return NotImplemented
    if addend is not None and not panels.broadcasts(addend, shape):
        return NotImplemented
    if out is None:
        out = left.new_empty(shape)
    elif out.dtype == dtype and not out.numel() and not _shares_storage(out, left, right, addend):
        out.resize_(shape)
    elif not _can_take(out, shape, addend, left, right):
        return NotImplemented

    scratch = left.new_empty(workers * 3 * panel, dtype=torch.float32)
    result = out.data_ptr(), out.stride()
    gate_module().multiply(
        (shim_code(dtype), sizes, tile, form is SUMMED),
        result,
        result if addend is None else (addend.data_ptr(), addend.expand(shape).stride()),
        (left.data_ptr(), left_strides),
        (right.data_ptr(), right_strides),
        (beta, alpha),
        (scratch.data_ptr(), workers, panel),
        torch_isa.uses_avx2(),
    )
    return out


@functools.lru_cache(maxsize=256)
def _plan(
    form: Form, left: torch.Size, right: torch.Size, is_dotted: bool, threads: int, most: int
) -> tuple[tuple[int, ...], Sizes, Tiling] | None:
    """The result's shape and how to compute it. None if the shapes do not fit, or if torch is faster."""
    if not len(left) == len(right) == form.operand_rank or 0 in (*left, *right):
        return None
    (*batch, rows, depth), (*right_batch, right_depth, columns) = left, right
    if batch != right_batch or depth != right_depth:
        return None
    if form is PLAIN and is_dotted and min(rows, columns) <= _MOST_DOTTED and depth > 1:
        return None
    sizes = Sizes(math.prod(batch), rows, columns, depth)
    return (*batch, rows, columns)[-form.result_rank :], sizes, tiling(sizes, form is SUMMED, threads, most)


def _can_take(out: Tensor, shape: tuple[int, ...], addend: Tensor | None, left: Tensor, right: Tensor) -> bool:
    """Whether the result can be written a panel at a time, while the operands are still being read."""
    if out.shape != shape or not panels.are_ordinary(left.dtype, out):
        return False
    if any(stride == 0 and size > 1 for size, stride in zip(shape, out.stride(), strict=True)):
        return False
    read = (left, right) if addend is None or addend.is_set_to(out) else (left, right, addend)
    start, end = _extent(out)
    return all(its_end <= start or end <= its_start for its_start, its_end in map(_extent, read))


def _shares_storage(out: Tensor, *others: Tensor | None) -> bool:
    start = out.untyped_storage().data_ptr()
    return any(other is not None and other.untyped_storage().data_ptr() == start for other in others)


def _extent(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.data_ptr()
    return start, start + (last + 1) * tensor.itemsize
