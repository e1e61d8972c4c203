"""The strong Wolfe search of LBFGS: torch's, except that a plainly good first trial needs none of its operators."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime.torch_private import strong_wolfe

Evaluate = Callable[[list[Tensor], Any, Tensor], tuple[float, Tensor]]


class Line(NamedTuple):
    """Where a search starts. The fields are in the order of torch's arguments."""

    weights: list[Tensor]
    length: float | Tensor  # the first to try
    direction: Tensor
    loss: float
    grad: Tensor
    slope: Tensor


def search(evaluate: Evaluate, line: Line, most_trials: int) -> tuple[float, Tensor, Any, int]:
    """Returns the loss and the gradient at the length that it chose, that length, and the number of evaluations."""
    torchs = strong_wolfe()
    constants = _constants(torchs)
    if constants is None or most_trials < 1:
        return torchs(evaluate, *line, max_ls=most_trials)
    first = evaluate(line.weights, line.length, line.direction)
    if _plainly_suffices(line, *first, *constants):
        return *first, line.length, 1
    known = [first]
    return torchs(lambda *trial: known.pop() if known else evaluate(*trial), *line, max_ls=most_trials)


@functools.lru_cache(maxsize=1)
def _constants(function: Callable[..., Any]) -> tuple[float, float] | None:
    """Those of the two conditions, or None if the function is not torch's own."""
    if not inspect.isfunction(function) or function.__globals__["__name__"] != "torch.optim.lbfgs":
        return None
    parameters = inspect.signature(function).parameters
    return parameters["c1"].default, parameters["c2"].default


def _plainly_suffices(line: Line, loss: float, grad: Tensor, c1: float, c2: float) -> bool:
    """Whether both conditions hold by more than the rounding of torch's own tests."""
    slope, margin = float(line.slope), 8 * torch.finfo(grad.dtype).eps
    bound = line.loss + c1 * float(line.length) * slope * (1 + margin) - margin * abs(line.loss)
    return loss < bound and abs(float(grad.dot(line.direction))) < -c2 * slope * (1 - margin)
