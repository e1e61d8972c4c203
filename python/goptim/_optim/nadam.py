"""NAdam."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.nadam import nadam
from torch.optim.optimizer import ParamsT

from .._runtime.rules import RULES, Rule
from .._state.settings import TorchBatch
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

    _sparse_error = "NAdam does not support sparse gradients"
    _examples = (
        {},
        {"weight_decay": 0.125, "momentum_decay": 0.5, "maximize": True},
        {"weight_decay": 0.125, "decoupled_weight_decay": True},
    )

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
        state_dtype: torch.dtype | None = None,
        max_grad_norm: float | None = None,
        rounding: str = "nearest",
        seed: int = 0,
        offload: bool = False,
        lazy: bool = False,
    ) -> None:
        self._set_options(state_dtype, max_grad_norm, rounding, seed, offload=offload, lazy=lazy)
        flags: dict[str, Any] = dict(
            foreach=foreach, maximize=maximize, capturable=capturable, differentiable=differentiable
        )
        torch.optim.NAdam.__init__(
            self, params, lr, betas, eps, weight_decay, momentum_decay, decoupled_weight_decay, **flags
        )

    @staticmethod
    def _rule(group: Mapping[str, Any]) -> Rule:
        return RULES["nadam"]

    @staticmethod
    def _torch_step(batch: TorchBatch) -> None:
        state = batch.state
        beta1, beta2 = batch.group["betas"]
        flags = ("decoupled_weight_decay", "capturable", "differentiable")
        nadam(
            batch.params,
            batch.grads,
            state["exp_avg"],
            state["exp_avg_sq"],
            state["mu_product"],
            state["step"],
            beta1=beta1,
            beta2=beta2,
            has_complex=batch.has_complex(),
            **batch.keywords("lr", "eps", "weight_decay", "momentum_decay", *flags),
        )
