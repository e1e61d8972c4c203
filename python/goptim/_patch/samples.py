"""Looks at a few weights and gradients around a step, for the summary's advice. It reads only plain CPU tensors."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime.tensors import NARROW_DTYPES, PLAIN_TYPES
from .._runtime.torch_private import has_storage

_MOST_TENSORS = 32
_ELEMENTS = 128  # of each tensor
_ROWS, _COLUMNS = 256, 16  # of each table. So few that torch starts no threads, which could hang after a fork.
_FEWEST_ROWS = 1000  # for a matrix to pass for a table
_MOST_ROWS_USED = 0.25


class Weights(NamedTuple):
    param: Tensor
    positions: Tensor
    values: Tensor


class Tables(NamedTuple):
    """Matrices whose dense gradients are zero in most rows, as an embedding's are."""

    share_of_weights: float
    rows_used: float
    largest: tuple[int, ...]  # its shape


def narrow_weights(params: Iterable[Tensor]) -> list[Weights]:
    """Some elements of some 16-bit weights, before a step."""
    narrow = [param for param in params if param.dtype in NARROW_DTYPES and _is_trained(param) and _is_readable(param)]
    sample = []
    for param in _some(narrow, _MOST_TENSORS):
        positions = torch.linspace(0, param.numel() - 1, _ELEMENTS, dtype=torch.float64, device="cpu").long()
        sample.append(Weights(param, positions, param.detach().take(positions)))
    return sample


def share_unmoved(sample: Iterable[Weights]) -> float | None:
    """After the step: the share of the weights with a gradient that are as they were. None if none had one."""
    unmoved = pushed = 0
    for param, positions, before in sample:
        size = int(positions[-1]) + 1
        if param.grad is not None and all(_is_readable(one) and one.numel() == size for one in (param, param.grad)):
            has_gradient = param.grad.detach().take(positions) != 0
            pushed += size * int(has_gradient.sum())
            unmoved += size * int((has_gradient & (param.detach().take(positions) == before)).sum())
    return unmoved / pushed if pushed else None


def idle_tables(params: Iterable[Tensor]) -> Tables | None:
    grads = [param.grad for param in params if _is_trained(param) and param.grad is not None]
    matrices = [grad for grad in grads if _is_readable(grad) and grad.dim() == 2]
    tall = [grad for grad in matrices if len(grad) >= max(_FEWEST_ROWS, 2 * grad.shape[1])]
    largest = sorted(tall, key=Tensor.numel, reverse=True)[:_MOST_TENSORS]
    idle = [(grad, used) for grad in largest if (used := _rows_used(grad)) <= _MOST_ROWS_USED]
    if not idle:
        return None
    size = sum(grad.numel() for grad, _ in idle)
    used = sum(grad.numel() * used for grad, used in idle) / size
    return Tables(size / sum(map(Tensor.numel, grads)), used, tuple(idle[0][0].shape))


def _rows_used(grad: Tensor) -> float:
    stride = len(grad) // _ROWS
    used = (grad.detach()[stride // 2 :: stride, :_COLUMNS] != 0).any(dim=1)
    return int(used.sum()) / len(used)


def _some(tensors: Sequence[Tensor], most: int) -> Sequence[Tensor]:
    if len(tensors) <= most:
        return tensors
    return [tensors[number * len(tensors) // most] for number in range(most)]


def _is_trained(param: Tensor) -> bool:
    return param.requires_grad and param.is_leaf  # torch warns if another is asked for its gradient


def _is_readable(tensor: Tensor) -> bool:
    if type(tensor) not in PLAIN_TYPES or not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested:
        return False
    if not tensor.numel() or not has_storage(tensor):
        return False
    return tensor.untyped_storage().nbytes() >= tensor.numel() * tensor.element_size()  # FSDP frees it between uses
