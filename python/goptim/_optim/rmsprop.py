"""RMSprop."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from torch.optim.rmsprop import rmsprop

from .._runtime.rules import RULES, Rule
from .._runtime.tensors import NARROW_DTYPES
from .._state.settings import Group, Settings, TorchBatch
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

    _sparse_error = "RMSprop does not support sparse gradients"
    _examples = (
        {},
        {"momentum": 0.75, "weight_decay": 0.125},
        {"centered": True, "maximize": True},
        {"centered": True, "momentum": 0.75},
    )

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
        *,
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
        torch.optim.RMSprop.__init__(self, params, lr, alpha, eps, weight_decay, momentum, centered, **flags)

    def _settings(self, group: Group) -> Settings:
        settings = super()._settings(group)
        if settings.state_dtype in NARROW_DTYPES and all(slot.wide for slot in settings.rule.slots):
            raise ValueError(
                f"centered RMSprop with no momentum has no state that can take state_dtype={settings.state_dtype}: "
                "its variance needs both means in float32"
            )
        return settings

    @staticmethod
    def _rule(group: Mapping[str, Any]) -> Rule:
        name = "rmsprop_centered" if group.get("centered") else "rmsprop"
        return RULES[f"{name}_momentum" if group.get("momentum") else name]

    @staticmethod
    def _torch_step(batch: TorchBatch) -> None:
        state = batch.state
        rmsprop(
            batch.params,
            batch.grads,
            state["square_avg"],
            state.get("grad_avg", []),
            state.get("momentum_buffer", []),
            state["step"],
            has_complex=batch.has_complex(),
            **batch.keywords(
                "lr", "alpha", "eps", "weight_decay", "momentum", "centered", "capturable", "differentiable"
            ),
        )
