"""Adafactor, as the transformers package has it."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._runtime.rules import RULES, Rule
from .._state.settings import Settings, TorchBatch
from .adafactor import Adafactor


class TransformersAdafactor(Adafactor):
    name = "TransformersAdafactor"
    sparse_error = "Adafactor does not support sparse gradients."
    counter_is_int = True
    examples = (
        {"lr": 0.0625, "relative_step": False, "scale_parameter": False},
        {"lr": None, "beta1": 0.8, "eps": (0.1, 2.0), "clip_threshold": 0.7, "decay_rate": -0.5},
        {"lr": None, "warmup_init": True},
    )

    def rule(self, group: Mapping[str, Any]) -> Rule:
        return _rule(group, factored=True)

    def values(self, group: Mapping[str, Any]) -> dict[str, Any]:
        values = super().values(group)
        if group["relative_step"]:
            values["lr"] = 0.0  # the group's is None, or what a schedule wrote there for the log
        return values

    def for_param(self, settings: Settings, param: Tensor) -> Settings:
        return dataclasses.replace(settings, rule=_rule(settings.group, factored=param.dim() > 1))

    def torch_step(self, batch: TorchBatch) -> None:
        group = batch.group
        for index, (weight, grad) in enumerate(zip(batch.params, batch.grads, strict=True)):
            state = {key: column[index] for key, column in batch.state.items()}
            step, weight_rms = int(state["step"].add_(1)), _rms(weight)
            state["RMS"].copy_(weight_rms)
            size = step_size(group, step, weight_rms)
            move = grad * _inverse_root(state, grad.square().add_(group["eps"][0]), step ** group["decay_rate"])
            move *= size / (_rms(move) / group["clip_threshold"]).clamp_(min=1)
            if group["beta1"] is not None:
                move = state["exp_avg"].lerp_(move, 1 - group["beta1"])
            weight.mul_(1 - group["weight_decay"] * size).sub_(move)


def step_size(group: Mapping[str, Any], step: int, weight_rms: Tensor) -> float | Tensor:
    """It leaves `weight_rms` on its device, so that the host need not wait for it."""
    rate: float | Tensor = group["lr"]
    if group["relative_step"]:
        rate = min(1e-6 * step if group["warmup_init"] else 1e-2, 1 / math.sqrt(step))
    smallest = group["eps"][1]
    return torch.where(weight_rms > smallest, weight_rms, smallest) * rate if group["scale_parameter"] else rate


def _rule(group: Mapping[str, Any], *, factored: bool) -> Rule:
    return RULES["transformers_adafactor" + "_vector" * (not factored) + "_momentum" * (group["beta1"] is not None)]


def _rms(values: Tensor) -> Tensor:
    return values.square().mean().sqrt()


def _inverse_root(state: dict[str, Tensor], squares: Tensor, gain: float) -> Tensor:
    """Of the second moment, which it first advances."""

    def advanced(key: str, terms: Tensor) -> Tensor:
        return state[key].mul_(1 - gain).add_(terms, alpha=gain)

    if squares.dim() < 2:
        return advanced("exp_avg_sq", squares).rsqrt()
    rows, columns = advanced("exp_avg_sq_row", squares.mean(-1)), advanced("exp_avg_sq_col", squares.mean(-2))
    return (rows / rows.mean(-1, keepdim=True)).rsqrt()[..., :, None] * columns.rsqrt()[..., None, :]
