"""LAMB, as timm has it."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from .._program.slots import Slot
from .._state.options import Options, checked
from .timms import Timms, cautious, decayed, unless_zero


class Lamb(Timms):
    name = "Lamb"
    slots = MappingProxyType({"exp_avg": Slot(), "exp_avg_sq": Slot(squared=True)})
    counter = "group"
    option_keys = Timms.option_keys - {"max_grad_norm"}
    clips_to_the_limit = True

    def options(self, optimizer: torch.optim.Optimizer, options: Options) -> Options:
        """The limit is that of the defaults. The groups have copies, which nothing reads."""
        limit = optimizer.defaults["max_grad_norm"]
        if limit is not None and not limit > 0:
            raise ValueError(f"Invalid max_grad_norm: {limit}. It must be above 0, or None for no clipping")
        return options._replace(max_grad_norm=checked("max_grad_norm", limit))

    @staticmethod
    def update(weight: Tensor, grad: Tensor, state: dict[str, Tensor], group: Mapping[str, Any], step: int) -> Tensor:
        (beta1, beta2), decay = group["betas"], group["weight_decay"]
        mean = state["exp_avg"] = beta1 * state["exp_avg"] + (1 - beta1 if group["grad_averaging"] else 1) * grad
        squares = state["exp_avg_sq"] = beta2 * state["exp_avg_sq"] + (1 - beta2) * grad * grad
        if group["bias_correction"]:
            mean, squares = mean / (1 - beta1**step), squares / (1 - beta2**step)
        direction = mean / (squares.sqrt() + group["eps"])
        if group.get("caution"):
            direction = cautious(direction, grad)
        if decay and group.get("decoupled_decay"):
            weight = decayed(weight, group)
        elif decay:
            direction = direction + decay * weight
        rate = group["lr"]
        if decay or group["always_adapt"]:
            weight_norm, direction_norm = weight.norm(), direction.norm()
            trust = unless_zero(weight_norm / direction_norm, weight_norm, direction_norm)
            rate = rate * (trust.clamp(max=1.0) if group["trust_clip"] else trust)
        moved: Tensor = weight - rate * direction
        return moved
