"""What timm's rules share. A group from an older timm lacks the later keys, whose absence means "off"."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._program.written import Written
from .._state.settings import Group

_LEAST_SHARE = 1e-3


class Timms(Written):
    def hyperparameters(self, optimizer: torch.optim.Optimizer, group: Group) -> Group:
        if group.get("corrected_weight_decay") and "max_lr_snapshot" not in group:
            return group | {"max_lr_snapshot": optimizer.defaults["lr"]}
        return group


def cautious(direction: Tensor, grad: Tensor) -> Tensor:
    """Keeps the elements that agree with the gradient, and scales them up for the others (Liang et al., 2024)."""
    agrees = torch.where(direction * grad > 0, torch.ones_like(grad), 0.0)
    return direction * agrees * agrees.mean().clamp(min=_LEAST_SHARE).reciprocal()


def decayed(weight: Tensor, group: Mapping[str, Any]) -> Tensor:
    """By decoupled weight decay. The corrected kind follows the square of the rate (Defazio, 2025)."""
    rate = group["lr"]
    if group.get("corrected_weight_decay"):
        rate = rate * rate / group["max_lr_snapshot"]
    return torch.mul(weight, 1 - rate * group["weight_decay"])


def unless_zero(ratio: Tensor, weight_norm: Tensor, step_norm: Tensor) -> Tensor:
    """A trust ratio is 1 where either norm is 0, or a weight that starts at 0 could never move."""
    return torch.where((weight_norm > 0) & (step_norm > 0), ratio, 1.0)
