"""Lion."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._runtime.rules import RULES, Rule
from .._runtime.torch_private import foreach
from .._state.settings import Group, Settings, TorchBatch
from .base import NativeOptimizer


class Lion(NativeOptimizer):
    """Evolved sign momentum (Chen et al., 2023), as `lion_pytorch.Lion`, with the options of `AdamW`.

    With gradient g::

        w = w * (1 - lr * weight_decay) - lr * sign(beta1 * m + (1 - beta1) * g)
        m = beta2 * m + (1 - beta2) * g

    Its state gains a `step` if it rounds stochastically.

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

    _sparse_error = "Lion does not support sparse gradients"
    _complex_as_reals = False  # the sign of a complex number is its direction
    _examples = ({}, {"weight_decay": 0.01, "decoupled_weight_decay": True})

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        use_triton: bool = False,
        decoupled_weight_decay: bool = False,
        *,
        state_dtype: torch.dtype | None = None,
        max_grad_norm: float | None = None,
        rounding: str = "nearest",
        seed: int = 0,
        offload: bool = False,
        lazy: bool = False,
    ) -> None:
        # The type of error is lion-pytorch's.
        if not lr > 0:
            raise AssertionError(f"Invalid learning rate: {lr}. It must be above 0")
        if not all(0 <= beta <= 1 for beta in betas):
            raise AssertionError(f"Invalid betas: {betas}. Each must be in [0, 1]")
        self._set_options(state_dtype, max_grad_norm, rounding, seed, offload=offload, lazy=lazy)
        self._decay_divisor = float(lr) if decoupled_weight_decay else None
        super().__init__(params, dict(lr=lr, betas=betas, weight_decay=weight_decay))

    def _settings(self, group: Group) -> Settings:
        if self._decay_divisor is not None:
            group = group | {"weight_decay": group["weight_decay"] / self._decay_divisor}
        return super()._settings(group)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_decay_divisor": self._decay_divisor}

    @staticmethod
    def _rule(group: Mapping[str, Any]) -> Rule:
        return RULES["lion"]

    @staticmethod
    def _torch_step(batch: TorchBatch) -> None:
        lr, averages = float(batch.group["lr"]), batch.state["exp_avg"]
        beta1, beta2 = map(float, batch.group["betas"])
        sign = -1 if batch.group.get("maximize") else 1
        blends = foreach.mul(averages, beta1)
        foreach.add_(blends, batch.grads, alpha=sign * (1 - beta1))
        if batch.has_complex():
            blends = [blend.sgn() for blend in blends]
        else:
            foreach.sign_(blends)
        foreach.mul_(batch.params, 1 - lr * float(batch.group["weight_decay"]))
        foreach.add_(batch.params, blends, alpha=-lr)
        foreach.mul_(averages, beta2)
        foreach.add_(averages, batch.grads, alpha=sign * (1 - beta2))
