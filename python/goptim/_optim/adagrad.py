"""Adagrad."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._rules import torchs
from .._runtime.rules import COUNTER
from .._state import slots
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

    _family = torchs.Adagrad()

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
        **options: Any,
    ) -> None:
        # Torch's constructor would make each sum in its weight's dtype, so it checks the options with no weights.
        self._construct(torch.optim.Adagrad, locals(), params=[{"params": []}])
        torch.optim.Optimizer.__init__(self, params, self.defaults)
        for param, settings in self._groups().each():
            self._warn_of_hazards(param, settings)
            self.state[param] = slots.conformed({}, param, settings)

    def share_memory(self) -> None:
        """Moves the state to shared memory. As in torch, each process counts its own steps."""
        for state in self.state.values():
            for key in state.keys() - {COUNTER}:
                state[key].share_memory_()
