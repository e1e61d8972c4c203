"""Adamax."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._rules import torchs
from .base import NativeOptimizer


class Adamax(NativeOptimizer, torch.optim.Adamax):
    """Adam with the infinity norm (Kingma and Ba, 2015), as `torch.optim.Adamax`, with the further options of `AdamW`.

    With gradient g at step t::

        g = g + weight_decay * w
        m = beta1 * m + (1 - beta1) * g
        u = max(beta2 * u, abs(g) + eps)
        w = w - lr * (m / (1 - beta1**t)) / u

    Where u is 0, which takes `eps=0`, the weight stays as it is. Torch makes it NaN.
    """

    _family = torchs.Adamax()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **options: Any,
    ) -> None:
        self._construct(torch.optim.Adamax, locals())
