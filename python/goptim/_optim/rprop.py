"""Rprop."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from torch.optim.rprop import rprop

from .._runtime.rules import RULES, Rule
from .._state.settings import TorchBatch
from .base import NativeOptimizer


class Rprop(NativeOptimizer, torch.optim.Rprop):
    """Resilient backpropagation (Riedmiller and Braun, 1993), as `torch.optim.Rprop`.

    With gradient g, starting from size = lr::

        if g * previous > 0:
            size = size * etas[1]
        elif g * previous < 0:
            size = size * etas[0]
            g = 0
        size = clamp(size, *step_sizes)
        w = w - size * sign(g)
        previous = g

    It takes torch's arguments, and the further options of `AdamW` except `bias_correction` and `lazy`.

    Example:
        >>> import goptim, torch
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = goptim.Rprop([weight], lr=0.1)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 0.9000])
    """

    _sparse_error = "Rprop does not support sparse gradients"
    _pairs: ClassVar[Mapping[str, tuple[str, str]]] = {
        "etas": ("eta_minus", "eta_plus"),
        "step_sizes": ("step_size_min", "step_size_max"),
    }
    _examples = ({}, {"etas": (0.25, 1.5), "step_sizes": (0.002, 0.02), "maximize": True})

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        state_dtype: torch.dtype | None = None,
        max_grad_norm: float | None = None,
        rounding: str = "nearest",
        seed: int = 0,
        offload: bool = False,
    ) -> None:
        self._set_options(state_dtype, max_grad_norm, rounding, seed, offload=offload)
        flags: dict[str, Any] = dict(
            foreach=foreach, maximize=maximize, capturable=capturable, differentiable=differentiable
        )
        torch.optim.Rprop.__init__(self, params, lr, etas, step_sizes, **flags)

    @staticmethod
    def _rule(group: Mapping[str, Any]) -> Rule:
        return RULES["rprop"]

    @staticmethod
    def _torch_step(batch: TorchBatch) -> None:
        state = batch.state
        shrink, grow = batch.group["etas"]
        smallest, largest = batch.group["step_sizes"]
        rprop(
            batch.params,
            batch.grads,
            state["prev"],
            state["step_size"],
            state["step"],
            etaminus=shrink,
            etaplus=grow,
            step_size_min=smallest,
            step_size_max=largest,
            has_complex=batch.has_complex(),
            **batch.keywords("capturable", "differentiable"),
        )
