"""Gradient descent, with or without momentum."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._rules import torchs
from .base import NativeOptimizer


class SGD(NativeOptimizer, torch.optim.SGD):
    """Gradient descent with momentum (Sutskever et al., 2013), as `torch.optim.SGD`, with the options of `AdamW`.

    With gradient g::

        g = g + weight_decay * w
        b = momentum * b + (1 - dampening) * g    # the first step sets b = g
        w = w - lr * (g + momentum * b if nesterov else b)

    With no momentum it keeps no b, and `w = w - lr * g`.
    Its state gains a `step` if it is asked for noise: by a `rounding` other than "auto" or "nearest", or by int8.

    Example:
        >>> import goptim, torch
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = goptim.SGD([weight], lr=0.1, momentum=0.9)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.7100, 0.7100])
    """

    _family = torchs.SGD()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Any,
    ) -> None:
        self._construct(torch.optim.SGD, locals())
