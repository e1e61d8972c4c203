"""Matrix products in float32. Whatever is invalid or odd is left to torch, which has the errors for it."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import panels
from .panels import Place, part, widened

_MOST_DOTTED = 2  # rows or columns, up to which torch's own dot products beat widening the other operand


class Form(NamedTuple):
    operand_rank: int
    result_rank: int
    accumulate: Callable[..., Tensor]
    shared: tuple[int, ...]  # the dimensions of the left operand that the right one has too


PLAIN = Form(2, 2, Tensor.addmm_, (1,))
BATCHED = Form(3, 3, Tensor.baddbmm_, (0, 2))
SUMMED = Form(3, 2, Tensor.addbmm_, (0, 2))


def multiply(form: Form, left: Tensor, right: Tensor, *, out: Tensor | None = None) -> Any:
    return add(form, None, left, right, beta=0, out=out)


def add_in_place(form: Form, addend: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Any:
    return add(form, addend, left, right, out=addend, **factors)


def add_and_activate(addend: Tensor, left: Tensor, right: Tensor, *, use_gelu: bool = False, **options: Any) -> Any:
    return add(PLAIN, addend, left, right, activate=torch.nn.functional.gelu if use_gelu else torch.relu_, **options)


def add(
    form: Form,
    addend: Tensor | None,
    left: Tensor,
    right: Tensor,
    *,
    beta: Any = 1,
    alpha: Any = 1,
    out: Tensor | None = None,
    activate: Callable[[Tensor], Tensor] | None = None,
) -> Any:
    """beta * addend + alpha * left @ right."""
    shape = _result_shape(form, left, right)
    if shape is None or not panels.are_ordinary(left.dtype, left, right, addend):
        return NotImplemented
    if not alpha or isinstance(alpha, complex) or isinstance(beta, complex):
        return NotImplemented
    if addend is not None and not panels.broadcasts(addend, shape):
        return NotImplemented
    if out is None:
        out = left.new_empty(shape)
    elif out.dtype == left.dtype and not out.numel() and not _shares_storage(out, left, right, addend):
        out.resize_(shape)
    elif not _can_take(out, shape, addend, left, right):
        return NotImplemented

    addend = addend.expand(shape) if addend is not None and beta else None  # or its NaNs would count
    for place, terms in _tiles(form, left.shape, shape[-1], panels.ELEMENTS):
        target = part(out, place)
        total = torch.empty(target.shape, dtype=torch.float32, device="cpu")
        if addend is not None:
            total.copy_(part(addend, place))
        factor = beta
        for left_place, right_place in terms:
            wide = widened(part(left, left_place)), widened(part(right, right_place))
            form.accumulate(total, *wide, beta=factor, alpha=alpha)
            factor = 1
            del wide  # so that the next panels take its memory, which is still in the cache
        target.copy_(total if activate is None else activate(total))
        del total
    return out


def _result_shape(form: Form, left: Tensor, right: Tensor) -> tuple[int, ...] | None:
    """None if the shapes do not fit, or if torch is faster."""
    if not left.dim() == right.dim() == form.operand_rank:
        return None
    (*batch, rows, depth), (*right_batch, right_depth, columns) = left.shape, right.shape
    if batch != right_batch or depth != right_depth:
        return None
    if form is PLAIN and min(rows, columns) <= _MOST_DOTTED and left.stride(1) == right.stride(0) == 1 < depth:
        return None
    return (*batch, rows, columns)[-form.result_rank :]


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


Terms = Iterable[tuple[Place, Place]]


def _tiles(form: Form, left_shape: torch.Size, columns: int, most: int) -> Iterator[tuple[Place, Terms]]:
    """Each panel of the result, with the pairs of panels whose products add up to it."""
    *batch, rows, depth = left_shape
    height, width, thickness = _tile_shape(rows, columns, depth, most)
    items = most // max(height * width, height * thickness, thickness * width, 1)
    if (height, width, thickness) == (rows, columns, depth) and all(size <= items for size in batch):
        yield None, ((None, None),)
        return
    groups = [(cut,) for cut in panels.cuts(batch[0], items)] if batch else [()]
    layers = panels.cuts(depth, thickness)
    for kept in groups if form is BATCHED else [()]:
        summed = groups if form is SUMMED else [kept]
        for down in panels.cuts(rows, height):
            for across in panels.cuts(columns, width):
                terms = (((*group, down, layer), (*group, layer, across)) for group in summed for layer in layers)
                yield (*kept, down, across), terms


@functools.lru_cache(maxsize=256)
def _tile_shape(rows: int, columns: int, depth: int, most: int) -> tuple[int, ...]:
    """Halves the longest side until every face fits a panel. A cube has the most arithmetic for what it widens."""
    sides = [rows, columns, depth]
    while (longest := max(sides)) * sorted(sides)[1] > most:
        sides[sides.index(longest)] = -(-longest // 2)
    return tuple(sides)
