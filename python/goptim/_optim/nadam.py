"""NAdam."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._rules import torchs
from .base import NativeOptimizer


class NAdam(NativeOptimizer, torch.optim.NAdam):
    """Adam with Nesterov's momentum (Dozat, 2016), as `torch.optim.NAdam`.

    With gradient g at step t, and weight decay and the moments m and v as in `Adam`::

        mu[t] = beta1 * (1 - 0.96 ** (t * momentum_decay) / 2)
        P[t] = mu[1] * ... * mu[t]
        ahead = mu[t + 1] * m / (1 - P[t + 1]) + (1 - mu[t]) * g / (1 - P[t])
        w = w - lr * ahead / (sqrt(v / (1 - beta2**t)) + eps)

    It takes torch's arguments, and the further options of `AdamW` except `bias_correction`.

    Example:
        >>> import goptim, torch
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = goptim.NAdam([weight], lr=0.1)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.8944, 0.8944])
    """

    _family = torchs.NAdam()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        self._construct(torch.optim.NAdam, locals())
