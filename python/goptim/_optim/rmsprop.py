"""RMSprop."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._rules import torchs
from .base import NativeOptimizer


class RMSprop(NativeOptimizer, torch.optim.RMSprop):
    """RMSprop (Tieleman and Hinton, 2012; centered by Graves, 2013), as `torch.optim.RMSprop`.

    With gradient g::

        g = g + weight_decay * w
        v = alpha * v + (1 - alpha) * g * g
        m = alpha * m + (1 - alpha) * g  # 0 unless centered
        b = momentum * b + g / (sqrt(v - m * m) + eps)
        w = w - lr * b

    It takes torch's arguments, and the further options of `AdamW` except `bias_correction`. When centered, v and m
    are never narrower than float32, since their difference would turn negative.

    Example:
        >>> import goptim, torch
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = goptim.RMSprop([weight], lr=0.01)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 0.9000])
    """

    _family = torchs.RMSprop()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        self._construct(torch.optim.RMSprop, locals())
