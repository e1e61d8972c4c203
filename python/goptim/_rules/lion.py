"""Lion."""

import torch

from .._runtime.torch_private import foreach
from .._state.settings import Family, Group, TorchBatch


class Lion(Family):
    name = "Lion"
    complex_as_reals = False  # the sign of a complex number is its direction
    examples = ({}, {"weight_decay": 0.01, "decoupled_weight_decay": True})

    def hyperparameters(self, optimizer: torch.optim.Optimizer, group: Group) -> Group:
        divisor = vars(optimizer)["_decay_divisor"]
        return group if divisor is None else group | {"weight_decay": group["weight_decay"] / divisor}

    def torch_step(self, batch: TorchBatch) -> None:
        lr, averages = float(batch.group["lr"]), batch.state["exp_avg"]
        beta1, beta2 = map(float, batch.group["betas"])
        sign = -1 if batch.group.get("maximize") else 1
        blends = foreach.mul(averages, beta1)
        foreach.add_(blends, batch.grads, alpha=sign * (1 - beta1))
        if batch.has_complex():
            blends = [blend.sgn() for blend in blends]
        else:
            foreach.sign_(blends)
        foreach.mul_(batch.params, 1 - lr * float(batch.group["weight_decay"]))
        foreach.add_(batch.params, blends, alpha=-lr)
        foreach.mul_(averages, beta2)
        foreach.add_(averages, batch.grads, alpha=sign * (1 - beta2))
