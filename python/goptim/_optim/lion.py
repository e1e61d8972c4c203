"""Lion."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._rules import lion
from .base import NativeOptimizer


class Lion(NativeOptimizer):
    """Evolved sign momentum (Chen et al., 2023), as `lion_pytorch.Lion`, with the options of `AdamW`.

    With gradient g::

        w = w * (1 - lr * weight_decay) - lr * sign(beta1 * m + (1 - beta1) * g)
        m = beta2 * m + (1 - beta2) * g

    Its state gains a `step` if it is asked for noise: by a `rounding` other than "auto" or "nearest", or by int8.

    Args:
        use_triton: chooses lion-pytorch's implementation, not its result, so it changes nothing here.
        decoupled_weight_decay: divides `weight_decay` by the `lr` that the constructor was given.

    Example:
        >>> import goptim, torch
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = goptim.Lion([weight], lr=0.1)
        >>> (weight * torch.tensor([5.0, -0.01])).sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 1.1000])
    """

    _family = lion.Lion()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        use_triton: bool = False,
        decoupled_weight_decay: bool = False,
        **options: Any,
    ) -> None:
        # The type of error is lion-pytorch's.
        if not lr > 0:
            raise AssertionError(f"Invalid learning rate: {lr}. It must be above 0")
        if not all(0 <= beta <= 1 for beta in betas):
            raise AssertionError(f"Invalid betas: {betas}. Each must be in [0, 1]")
        self._set_options(options)
        self._decay_divisor = float(lr) if decoupled_weight_decay else None
        super().__init__(params, dict(lr=lr, betas=betas, weight_decay=weight_decay))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_decay_divisor": self._decay_divisor}
