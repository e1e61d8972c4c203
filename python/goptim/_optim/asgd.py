"""ASGD."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._rules import torchs
from .base import NativeOptimizer


class ASGD(NativeOptimizer, torch.optim.ASGD):
    """Averaged SGD (Polyak and Juditsky, 1992), as `torch.optim.ASGD`. The average is the state's `ax`.

    With gradient g at step t, starting from eta = lr and mu = 1::

        w = w * (1 - lambd * eta) - eta * (g + weight_decay * w)
        ax = ax + mu * (w - ax)
        eta = lr / (1 + lambd * lr * t) ** alpha
        mu = 1 / max(1, t - t0)

    It takes torch's arguments, and the further options of `AdamW` except `bias_correction` and `lazy`.

    Example:
        >>> import goptim, torch
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = goptim.ASGD([weight], lr=0.1)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 0.9000])
    """

    _family = torchs.ASGD()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **options: Any,
    ) -> None:
        self._construct(torch.optim.ASGD, locals())
