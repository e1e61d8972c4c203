"""Adafactor."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._rules import adafactor
from .base import NativeOptimizer


class Adafactor(NativeOptimizer, torch.optim.Adafactor):
    """Adafactor (Shazeer and Stern, 2018), as `torch.optim.Adafactor`, with the options of `AdamW`.

    With gradient g at step t, where rms is the root of the mean square::

        beta2 = 1 - t**beta2_decay
        r = beta2 * r + (1 - beta2) * mean(g * g, dim=-1)
        c = beta2 * c + (1 - beta2) * mean(g * g, dim=-2)
        u = g / sqrt(max(outer(r, c) / max(mean(r), eps1), eps1**2))
        w = w * (1 - lr * weight_decay) - max(eps2, rms(w)) * min(lr, t**-0.5) * u / max(1, rms(u) / d)

    A vector keeps its whole second moment, in `state_dtype`. r and c are small, and have at least 32 bits.

    Example:
        >>> import goptim, torch
        >>> weight = torch.ones(2, 2, requires_grad=True)
        >>> optimizer = goptim.Adafactor([weight], lr=0.1)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()[0]
        tensor([0.9000, 0.9000])
    """

    _family = adafactor.Adafactor()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        self._construct(torch.optim.Adafactor, locals())
