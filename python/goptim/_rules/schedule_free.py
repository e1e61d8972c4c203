"""Schedule-free AdamW, and the step that switches its weights between their two forms."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from .._runtime.library import Row
from .._runtime.rules import COMPENSATION, RULES, Rule
from .._runtime.tensors import as_real
from .._runtime.torch_private import foreach
from .._state.options import Options
from .._state.settings import Family, Run, Settings, TorchBatch


class Progress(NamedTuple):
    """The keys of a group that each iteration moves on."""

    k: int
    weight_sum: float
    lr_max: float
    scheduled_lr: float


def _next_iteration(group: Mapping[str, Any]) -> tuple[Progress, float]:
    """Where the group stands after its next iteration, and the share of that iteration's z in the average."""
    count, lr = group["k"] + 1, float(group["lr"])
    if group["k"] < group["warmup_steps"]:
        lr *= count / group["warmup_steps"]
    lr_max = max(lr, float(group["lr_max"]))
    weight = count ** group["r"] * abs(lr_max) ** group["weight_lr_power"]
    weight_sum = float(group["weight_sum"]) + weight
    return Progress(count, weight_sum, lr_max, lr), weight / weight_sum if weight_sum else 0.0


class AdamWScheduleFree(Family):
    name = "AdamWScheduleFree"
    lacks = ("bias_correction", "lazy")
    examples = ({}, {"weight_decay": 0.125, "warmup_steps": 3, "r": 0.5, "weight_lr_power": 1.5})
    progress_keys = Progress._fields

    def progress(self, group: Mapping[str, Any]) -> dict[str, Any]:
        return _next_iteration(group)[0]._asdict()

    def rule(self, group: Mapping[str, Any]) -> Rule:
        return RULES["adamw_schedule_free"]

    def torch_step(self, batch: TorchBatch) -> None:
        group = batch.group
        beta1, beta2 = map(float, group["betas"])
        progress, share = _next_iteration(group)
        rate = progress.scheduled_lr
        columns = batch.params, batch.grads, batch.state["z"], batch.state["exp_avg_sq"]
        weights, grads, zs, mean_squares = (list(map(as_real, column)) for column in columns)
        foreach.mul_(mean_squares, beta2)
        foreach.addcmul_(mean_squares, grads, grads, value=1 - beta2)
        directions = foreach.div(mean_squares, 1 - beta2**progress.k)
        foreach.sqrt_(directions)
        foreach.add_(directions, group["eps"])
        directions = foreach.div(grads, directions)
        if group["weight_decay"]:
            foreach.add_(directions, weights, alpha=group["weight_decay"])
        foreach.lerp_(weights, zs, share)
        foreach.sub_(weights, directions, alpha=rate * (1 - beta1 * (1 - share)))
        foreach.sub_(zs, directions, alpha=rate)


class Switch(Family):
    """The step that `train()` and `eval()` take, in which the weight stands in for the gradient that it ignores."""

    def run(self, position: int, param: Tensor, state: dict[str, Any], beta1: float, train: bool) -> Run:
        if beta1 == 0:
            raise ValueError("with betas[0] = 0 a weight holds z alone, so there is no average to evaluate")
        group = {"toward_z": 1 - float(beta1) if train else 1 - 1 / float(beta1)}
        options = Options(rounding="compensated" if COMPENSATION in state else "nearest", offload=state["z"].is_cpu)
        settings = Settings(self, RULES["schedule_free_switch"], group, options)
        moved = {key: state[key] for key in ("z", COMPENSATION) if key in state}
        if not settings.offloads(param):
            moved["z"] = moved["z"].to(param.device)  # the model may have moved since its last step
        return settings, [Row(position, param, param.detach(), moved)]

    def torch_step(self, batch: TorchBatch) -> None:
        for weight, z in zip(batch.params, batch.state["z"], strict=True):
            as_real(weight).lerp_(as_real(z), batch.group["toward_z"])
