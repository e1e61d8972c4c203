"""Rprop."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._rules import torchs
from .base import NativeOptimizer


class Rprop(NativeOptimizer, torch.optim.Rprop):
    """Resilient backpropagation (Riedmiller and Braun, 1993), as `torch.optim.Rprop`.

    With gradient g, starting from size = lr::

        if g * previous > 0:
            size = size * etas[1]
        elif g * previous < 0:
            size = size * etas[0]
            g = 0
        size = clamp(size, *step_sizes)
        w = w - size * sign(g)
        previous = g

    It takes torch's arguments, and the further options of `AdamW` except `bias_correction` and `lazy`.

    Example:
        >>> import goptim, torch
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = goptim.Rprop([weight], lr=0.1)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 0.9000])
    """

    _family = torchs.Rprop()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        self._construct(torch.optim.Rprop, locals())
