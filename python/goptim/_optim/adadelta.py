"""Adadelta."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._rules import torchs
from .base import NativeOptimizer


class Adadelta(NativeOptimizer, torch.optim.Adadelta):
    """Adadelta (Zeiler, 2012), as `torch.optim.Adadelta`.

    With gradient g::

        g = g + weight_decay * w
        v = rho * v + (1 - rho) * g * g
        delta = sqrt(u + eps) / sqrt(v + eps) * g
        u = rho * u + (1 - rho) * delta * delta
        w = w - lr * delta

    It takes torch's arguments, and the further options of `AdamW` except `bias_correction` and `lazy`.

    Example:
        >>> import goptim, torch
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = goptim.Adadelta([weight])
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9968, 0.9968])
    """

    _family = torchs.Adadelta()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        self._construct(torch.optim.Adadelta, locals())
