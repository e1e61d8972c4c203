"""Checks the recursion of LBFGS against torch's operators in float64."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from ... import random
from ..._runtime import recursion
from .compare import Check, MismatchError, require_rounding, widened

_WEIGHTS, _ENTRIES, _SCALE = 5003, 5, 0.75
_SLACK = {torch.float32: 1e-5, torch.float64: 1e-12}


def checks(device: str) -> Iterator[tuple[str, Check]]:
    for dtype in _SLACK if device == "cpu" else ():
        yield f"LBFGS {dtype}", functools.partial(_check, dtype)


def _check(dtype: torch.dtype, compare: bool) -> list[Tensor]:
    grad, *steps = random.uniform((1 + _ENTRIES, _WEIGHTS), seed=1).sub(0.5).to(dtype)
    changes = [step * (1 + torch.arange(_WEIGHTS) % 3) for step in steps]
    history = recursion.History(steps, changes, [torch.tensor(6 / _WEIGHTS, dtype=dtype)] * _ENTRIES)
    direction = grad.clone()
    if reason := recursion.by_kernel(direction, grad.new_empty(_ENTRIES), history, _SCALE):
        raise MismatchError(f"no kernel took it: {reason}")
    if compare:
        want = widened(grad)
        recursion.by_torch(want, recursion.History(*([widened(entry) for entry in part] for part in history)), _SCALE)
        require_rounding("the direction", widened(direction), want, dtype, slack=_SLACK[dtype])
    return [direction]
