"""LARS and LARC, as timm has them."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .._program.slots import Slot
from .timms import Timms, unless_zero

_MOMENTUM = {"momentum_buffer": Slot(start=None)}


class Lars(Timms):
    name = "Lars"
    counter = None

    @staticmethod
    def slots(group: Mapping[str, Any]) -> dict[str, Slot]:
        return _MOMENTUM if group["momentum"] else {}

    @staticmethod
    def update(weight: Tensor, grad: Tensor, state: dict[str, Tensor], group: Mapping[str, Any], step: None) -> Tensor:
        decay, momentum = group["weight_decay"], group["momentum"]
        if decay or group["always_adapt"]:
            weight_norm, grad_norm = weight.norm(), grad.norm()
            trust = group["trust_coeff"] * weight_norm / (grad_norm + decay * weight_norm + group["eps"])
            trust = unless_zero(trust, weight_norm, grad_norm)
            if group["trust_clip"]:
                trust = (trust / group["lr"]).clamp(max=1.0)
            grad = trust * grad + trust * decay * weight
        if momentum:
            earlier = state.get("momentum_buffer")
            velocity = grad if earlier is None else momentum * earlier + (1 - group["dampening"]) * grad
            state["momentum_buffer"] = velocity
            grad = grad + momentum * velocity if group.get("nesterov") else velocity
        moved: Tensor = weight - group["lr"] * grad
        return moved
