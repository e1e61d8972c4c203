"""Adamax."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamax import adamax
from torch.optim.optimizer import ParamsT

from .._runtime.rules import RULES, Rule
from .._state.settings import TorchBatch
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

    _sparse_error = "Adamax does not support sparse gradients"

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
        state_dtype: torch.dtype | None = None,
        bias_correction: bool = True,
        max_grad_norm: float | None = None,
        rounding: str = "nearest",
        seed: int = 0,
        offload: bool = False,
        lazy: bool = False,
    ) -> None:
        self._set_options(
            state_dtype, max_grad_norm, rounding, seed, bias_correction=bias_correction, offload=offload, lazy=lazy
        )
        flags = dict(maximize=maximize, differentiable=differentiable, capturable=capturable)
        torch.optim.Adamax.__init__(self, params, lr, betas, eps, weight_decay, foreach, **flags)

    @staticmethod
    def _rule(group: Mapping[str, Any]) -> Rule:
        return RULES["adamax"]

    @classmethod
    def _values(cls, group: Mapping[str, Any]) -> dict[str, Any]:
        # Only the C ABI decouples its decay. A group may have the key from another optimizer's checkpoint.
        return super()._values(group) | {"decoupled_weight_decay": False}

    @staticmethod
    def _torch_step(batch: TorchBatch) -> None:
        state = batch.state
        beta1, beta2 = batch.group["betas"]
        adamax(
            batch.params,
            batch.grads,
            state["exp_avg"],
            state["exp_inf"],
            state["step"],
            beta1=beta1,
            beta2=beta2,
            # As in the kernels, a zero gradient with eps=0 leaves the weight alone.
            eps=batch.group["eps"] or torch.finfo(torch.float32).tiny,
            has_complex=batch.has_complex(),
            **batch.keywords("lr", "weight_decay", "capturable", "differentiable"),
        )
