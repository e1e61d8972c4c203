"""The two-loop recursion of L-BFGS, in the library and in torch's operators."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import loader


class History(NamedTuple):
    """Oldest first."""

    steps: list[Tensor]  # of the weights
    changes: list[Tensor]  # of the gradient
    rhos: list[Tensor]  # one over the dot product of the two


def by_kernel(direction: Tensor, alphas: Tensor, history: History, scale: float | Tensor) -> str:
    """Multiplies `direction` by the estimated inverse Hessian, or else says why not."""
    if not direction.is_cpu:
        return f"the weights are on {direction.device.type}"
    reason = loader.obstacle()
    if reason:
        return reason
    library = loader.loaded()
    tensors = (direction, alphas, *history.steps, *history.changes, *history.rhos)
    refusal: str = library.native.two_loops(tensors, float(scale), (library.parallel, torch.get_num_threads()))
    return refusal


def by_torch(direction: Tensor, history: History, scale: float | Tensor) -> Sequence[Tensor]:
    """Returns the alphas."""
    entries, alphas = list(zip(*history, strict=True)), []
    for step, change, rho in reversed(entries):
        alphas.append(rho * step.dot(direction))
        direction.sub_(change, alpha=alphas[-1].item())
    alphas.reverse()
    direction.mul_(scale)
    for (step, change, rho), alpha in zip(entries, alphas, strict=True):
        direction.add_(step, alpha=(alpha - rho * change.dot(direction)).item())
    return alphas
