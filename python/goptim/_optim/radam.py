"""RAdam."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._rules import torchs
from .base import NativeOptimizer


class RAdam(NativeOptimizer, torch.optim.RAdam):
    """Rectified Adam (Liu et al., 2020), as `torch.optim.RAdam`.

    At step t, with weight decay and the moments m and v as in `Adam`::

        limit = 2 / (1 - beta2) - 1
        rho = limit - 2 * t * beta2**t / (1 - beta2**t)
        r = sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
        scale = r * sqrt(1 - beta2**t) / (sqrt(v) + eps) if rho > 5 else 1
        w = w - lr * scale * m / (1 - beta1**t)

    It takes torch's arguments, and the further options of `AdamW` except `bias_correction`.

    Example:
        >>> import goptim, torch
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = goptim.RAdam([weight], lr=0.1)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 0.9000])
    """

    _family = torchs.RAdam()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        self._construct(torch.optim.RAdam, locals())
