"""Muon."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from .._rules import muon
from .base import NativeOptimizer


class Muon(NativeOptimizer, torch.optim.Muon):
    """Momentum, orthogonalised by Newton-Schulz (Jordan et al., 2024), as `torch.optim.Muon`.

    It has the options of `AdamW`, and takes only matrices. With gradient g::

        b = momentum * b + (1 - momentum) * g
        x = momentum * b + (1 - momentum) * g if nesterov else b
        x = x / max(norm(x), eps)
        x = a1 * x + (a2 * s + a3 * s @ s) @ x, with s = x @ x.T    # ns_steps times, with ns_coefficients
        w = w * (1 - lr * weight_decay) - adjusted_lr * x

    The products are torch's, so their last bits depend on the machine. Torch makes them in bfloat16. On a CPU with
    no bfloat16 instructions goptim makes them in float32, which is faster there and more exact.

    Example:
        >>> import goptim, torch
        >>> weight = torch.zeros(2, 2, requires_grad=True)
        >>> optimizer = goptim.Muon([weight], lr=0.1)
        >>> weight.diagonal().sum().backward()
        >>> optimizer.step()
        >>> weight.detach().round(decimals=1).abs()
        tensor([[0.1000, 0.0000],
                [0.0000, 0.1000]])
    """

    _family = muon.Muon()

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        **options: Any,
    ) -> None:
        self._construct(torch.optim.Muon, locals())
