"""The rules, and the options of a parameter group as one step reads them."""

import math
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

NARROW_DTYPES = (torch.float16, torch.bfloat16)
STATE_DTYPES = (None, torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int8)
ROUNDINGS = ("nearest", "stochastic", "compensated")  # in the order of goptim_rounding


class Rule(NamedTuple):
    code: int  # goptim_rule
    moments: tuple[str, ...]  # keys in the state
    sparse_error: str  # torch's


ADAM = Rule(0, ("exp_avg", "exp_avg_sq"), "Adam does not support sparse gradients, please consider SparseAdam instead")
AMSGRAD = Rule(1, (*ADAM.moments, "max_exp_avg_sq"), ADAM.sparse_error)
ADAMAX = Rule(2, ("exp_avg", "exp_inf"), "Adamax does not support sparse gradients")
ADAMAX_UPDATE = ADAMAX._replace(code=3)


class Settings(NamedTuple):
    rule: Rule
    group: Mapping[str, Any]  # torch's hyperparameters, any of which may be a tensor
    state_dtype: torch.dtype | None = None
    bias_correction: bool = True
    rounding: str = "nearest"
    moments_like_weight: bool = False  # what a state_dtype of None means

    def hyper(self) -> tuple[Any, ...]:
        """The fields of goptim_hyper."""
        group = self.group
        beta1, beta2 = group["betas"]
        return (
            group["lr"],
            beta1,
            beta2,
            group["eps"],
            group["weight_decay"],
            self.rule.code,
            ROUNDINGS.index(self.rounding),
            self.rule in (ADAM, AMSGRAD) and group.get("decoupled_weight_decay"),
            group.get("maximize"),
            self.bias_correction,
        )

    def check_numbers(self) -> None:
        """The library's check of the hyperparameters, for steps that it sees only in part."""
        names = ("lr", "beta1", "beta2", "eps", "weight_decay")
        for name, value in zip(names, self.hyper(), strict=False):
            if not hasattr(value, "__float__"):
                raise TypeError(f"{name} must be a number, not {value!r}")
            if isinstance(value, torch.Tensor) and (value.requires_grad or not value.is_cpu):
                continue  # reading it would wait for the GPU, or break a captured graph
            limit, want = (1, "in [0, 1)") if name.startswith("beta") else (math.inf, "finite and not negative")
            if not 0 <= (abs(value) if name == "lr" else value) < limit:
                raise ValueError(f"{name} is {float(value)}, but must be {'finite' if name == 'lr' else want}")

    def needs_torch(self) -> str | None:
        """The option, if any, that only torch's path offers."""
        if self.group.get("differentiable"):
            return "differentiable=True"
        return "capturable=True" if self.group.get("capturable") else None


def check_options(state_dtype: object, rounding: object) -> None:
    if state_dtype not in STATE_DTYPES:
        raise ValueError(f"Invalid state_dtype: {state_dtype!r}. Use one of {', '.join(map(str, STATE_DTYPES))}")
    if rounding not in ROUNDINGS:
        raise ValueError(f"Invalid rounding: {rounding!r}. Use one of {', '.join(map(repr, ROUNDINGS))}")


def checked_seed(seed: Any) -> int:
    try:
        whole = int(seed) if isinstance(seed, float) and seed.is_integer() else operator.index(seed)
    except TypeError:
        raise ValueError(f"Invalid seed: {seed!r}. It must be an integer") from None
    if not -(2**63) <= whole < 2**64:
        raise ValueError(f"Invalid seed: {seed}. It must fit in 64 bits")
    return whole % 2**64


def checked_max_grad_norm(max_grad_norm: float) -> float:
    if not float(max_grad_norm) > 0:
        raise ValueError(f"Invalid max_grad_norm: {max_grad_norm}. It must be above 0, or None for no clipping")
    return float(max_grad_norm)


def unscaling_factor(div_scale: float | torch.Tensor | None) -> float:
    """What gradients are multiplied by."""
    if div_scale is None or (divisor := float(div_scale)) == -1:
        return 1.0
    if not 0 < divisor < math.inf:
        raise ValueError(f"Invalid div_scale: {divisor}. It must be finite and above 0, or None or -1 for no scaling")
    return 1 / divisor
