"""SparseAdam."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._runtime.rules import RULES, Rule
from .._state.settings import Sparse, TorchBatch
from .base import NativeOptimizer


class SparseAdam(NativeOptimizer, torch.optim.SparseAdam):
    """Adam on the rows that a sparse gradient names, as `torch.optim.SparseAdam`, with the options of `AdamW`.

    For each such row, with its summed gradient g, at the table's step t::

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g * g
        w = w - lr * sqrt(1 - beta2**t) / (1 - beta1**t) * m / (sqrt(v) + eps)

    It refuses dense gradients. `AdamW(lazy=True)` takes both kinds, and has weight decay.

    Example:
        >>> import goptim, torch
        >>> table = torch.nn.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, sparse=True)
        >>> optimizer = goptim.SparseAdam(table.parameters(), lr=0.1)
        >>> table(torch.tensor([2, 0, 2])).sum().backward()
        >>> optimizer.step()
        >>> table.weight.detach().flatten()
        tensor([0.9000, 1.0000, 0.9000])
    """

    _dense_error = "SparseAdam does not support dense gradients, please consider Adam instead"
    _counter_is_int = True
    _examples = ({}, {"maximize": True})

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        *,
        state_dtype: torch.dtype | None = None,
        max_grad_norm: float | None = None,
        rounding: str = "nearest",
        seed: int = 0,
    ) -> None:
        self._set_options(state_dtype, max_grad_norm, rounding, seed)
        torch.optim.SparseAdam.__init__(self, params, lr, betas, eps, maximize)

    @staticmethod
    def _rule(group: Mapping[str, Any]) -> Rule:
        return RULES["sparse_adam"]

    @staticmethod
    def _sparse(group: Mapping[str, Any]) -> Sparse:
        return Sparse.ROWS

    @staticmethod
    def _torch_step(batch: TorchBatch) -> None:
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
