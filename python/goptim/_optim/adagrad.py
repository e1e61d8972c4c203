"""Adagrad."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.adagrad import adagrad
from torch.optim.optimizer import ParamsT

from .._runtime.rules import COUNTER, RULES, Rule
from .._state import slots
from .._state.settings import Group, Settings, Sparse, TorchBatch
from .base import NativeOptimizer


class Adagrad(NativeOptimizer, torch.optim.Adagrad):
    """Adagrad (Duchi, Hazan and Singer, 2011), as `torch.optim.Adagrad`.

    With gradient g at step t::

        g = g + weight_decay * w
        sum = sum + g * g
        w = w - lr / (1 + (t - 1) * lr_decay) * g / (sqrt(sum) + eps)

    As in torch, the constructor makes the state.

    It takes torch's arguments, and the further options of `AdamW` except `bias_correction`.

    Example:
        >>> import goptim, torch
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = goptim.Adagrad([weight], lr=0.1)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 0.9000])
    """

    _sparse_error = "weight_decay option is not compatible with sparse gradients"
    _examples = ({}, {"lr_decay": 0.25, "initial_accumulator_value": 0.5, "weight_decay": 0.125, "maximize": True})

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        state_dtype: torch.dtype | None = None,
        max_grad_norm: float | None = None,
        rounding: str = "nearest",
        seed: int = 0,
        offload: bool = False,
        lazy: bool = False,
    ) -> None:
        self._set_options(state_dtype, max_grad_norm, rounding, seed, offload=offload, lazy=lazy)
        flags: dict[str, Any] = dict(foreach=foreach, maximize=maximize, differentiable=differentiable, fused=fused)
        # Torch's constructor would make each sum in its weight's dtype, so it checks the options with no weights.
        numbers = (lr, lr_decay, weight_decay, initial_accumulator_value, eps)
        torch.optim.Adagrad.__init__(self, [{"params": []}], *numbers, **flags)
        torch.optim.Optimizer.__init__(self, params, self.defaults)
        for _, _, param, settings in self._named():
            self._warn_of_hazards(param, settings)
            self.state[param] = slots.conformed({}, param, settings)

    def share_memory(self) -> None:
        """Moves the state to shared memory. As in torch, each process counts its own steps."""
        for state in self.state.values():
            for key in state.keys() - {COUNTER}:
                state[key].share_memory_()

    def _settings(self, group: Group) -> Settings:
        # Torch starts every sum from the constructor's value, whatever its group says.
        start = self.defaults["initial_accumulator_value"]
        if group.get("initial_accumulator_value") != start:
            group = group | {"initial_accumulator_value": start}
        return super()._settings(group)

    @staticmethod
    def _rule(group: Mapping[str, Any]) -> Rule:
        return RULES["adagrad"]

    @staticmethod
    def _sparse(group: Mapping[str, Any]) -> Sparse:
        return Sparse.REFUSED if group["weight_decay"] != 0 else Sparse.ROWS

    @staticmethod
    def _torch_step(batch: TorchBatch) -> None:
        state = batch.state
        adagrad(
            batch.params,
            batch.grads,
            state["sum"],
            state["step"],
            fused=batch.fused,
            has_complex=batch.has_complex(),
            **batch.keywords("lr", "lr_decay", "weight_decay", "eps", "differentiable"),
        )
