"""SparseAdam."""

import math
from collections.abc import Mapping
from typing import Any

from .._runtime.rules import RULES, Rule
from .._state.settings import Family, Sparse, TorchBatch


class SparseAdam(Family):
    name = "SparseAdam"
    lacks = ("bias_correction", "offload", "lazy")
    dense_error = "SparseAdam does not support dense gradients, please consider Adam instead"
    counter_is_int = True
    examples = ({}, {"maximize": True})

    def rule(self, group: Mapping[str, Any]) -> Rule:
        return RULES["sparse_adam"]

    def sparse(self, group: Mapping[str, Any]) -> Sparse:
        return Sparse.ROWS

    def torch_step(self, batch: TorchBatch) -> None:
        """The tensors hold the rows that step, which torch's own function cannot take."""
        group, state = batch.group, batch.state
        beta1, beta2 = map(float, group["betas"])
        columns = (batch.params, batch.grads, state["exp_avg"], state["exp_avg_sq"], state["step"])
        for weight, grad, exp_avg, exp_avg_sq, counter in zip(*columns, strict=True):
            step = int(counter.add_(1))
            exp_avg.lerp_(-grad if group.get("maximize") else grad, 1 - beta1)
            exp_avg_sq.lerp_(grad.square(), 1 - beta2)
            step_size = float(group["lr"]) * math.sqrt(1 - beta2**step) / (1 - beta1**step)
            weight.addcdiv_(exp_avg, exp_avg_sq.sqrt().add_(group["eps"]), value=-step_size)
