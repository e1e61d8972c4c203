"""TensorFlow's RMSprop, as timm has it."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .._program.slots import Slot
from .timms import Timms, cautious, decayed

_UNCENTERED = {"square_avg": Slot(start=1.0, squared=True)}
# The variance is the difference of these two, which would turn negative if they were rounded any further.
_CENTERED = {"square_avg": Slot(start=1.0, squared=True, wide=True), "grad_avg": Slot(wide=True)}
_MOMENTUM = {"momentum_buffer": Slot()}


class RMSpropTF(Timms):
    name = "RMSpropTF"

    @staticmethod
    def slots(group: Mapping[str, Any]) -> dict[str, Slot]:
        return (_CENTERED if group["centered"] else _UNCENTERED) | (_MOMENTUM if group["momentum"] > 0 else {})

    @staticmethod
    def update(weight: Tensor, grad: Tensor, state: dict[str, Tensor], group: Mapping[str, Any], step: int) -> Tensor:
        rate, alpha = group["lr"], group["alpha"]
        if group["weight_decay"] and group["decoupled_decay"]:
            weight = decayed(weight, group)
        elif group["weight_decay"]:
            grad = grad + group["weight_decay"] * weight
        variance = state["square_avg"] = alpha * state["square_avg"] + (1 - alpha) * grad * grad
        if group["centered"]:
            mean = state["grad_avg"] = alpha * state["grad_avg"] + (1 - alpha) * grad
            variance = variance - mean * mean
        direction = grad / (variance + group["eps"]).sqrt()
        if group["momentum"] > 0:
            if group["lr_in_momentum"]:
                direction, rate = rate * direction, 1
            direction = state["momentum_buffer"] = group["momentum"] * state["momentum_buffer"] + direction
            if group.get("caution"):
                direction = cautious(direction, grad)
        moved: Tensor = weight - rate * direction
        return moved
