"""Adafactor."""

import itertools
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._runtime.rules import RULES, Rule
from .._runtime.torch_private import torch_adafactor
from .._state.settings import Settings, TorchBatch
from .._step.step import Run
from .base import NativeOptimizer, Selection


class Adafactor(NativeOptimizer, torch.optim.Adafactor):
    """Adafactor (Shazeer and Stern, 2018), as `torch.optim.Adafactor`, with the options of `AdamW`.

    With gradient g at step t, where rms is the root of the mean square::

        beta2 = 1 - t**beta2_decay
        r = beta2 * r + (1 - beta2) * mean(g * g, dim=-1)
        c = beta2 * c + (1 - beta2) * mean(g * g, dim=-2)
        u = g / sqrt(max(outer(r, c) / max(mean(r), eps1), eps1**2))
        w = w * (1 - lr * weight_decay) - max(eps2, rms(w)) * min(lr, t**-0.5) * u / max(1, rms(u) / d)

    A vector keeps its whole second moment, in `state_dtype`. r and c are small, and have at least 32 bits.

    Example:
        >>> import goptim, torch
        >>> weight = torch.ones(2, 2, requires_grad=True)
        >>> optimizer = goptim.Adafactor([weight], lr=0.1)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()[0]
        tensor([0.9000, 0.9000])
    """

    _sparse_error = "Adafactor does not support sparse gradients"
    _pairs: ClassVar[Mapping[str, tuple[str, str]]] = {"eps": ("eps1", "eps2")}
    _examples = ({"eps": (1e-6, 1e-3)}, {"eps": (1e-3, 2.0), "d": 1.5, "beta2_decay": -0.5, "maximize": True})

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        state_dtype: torch.dtype | None = None,
        max_grad_norm: float | None = None,
        rounding: str = "nearest",
        seed: int = 0,
    ) -> None:
        self._set_options(state_dtype, max_grad_norm, rounding, seed)
        torch.optim.Adafactor.__init__(
            self, params, lr, beta2_decay, eps, d, weight_decay, foreach=foreach, maximize=maximize
        )

    @staticmethod
    def _rule(group: Mapping[str, Any]) -> Rule:
        return RULES["adafactor"]

    @staticmethod
    def _for_param(settings: Settings, param: Tensor) -> Settings:
        group = settings.group
        eps1, eps2 = group["eps"]
        if eps1 is None:
            group = {**group, "eps": (torch.finfo(param.dtype).eps if param.is_floating_point() else 0.0, eps2)}
        return settings._replace(rule=RULES["adafactor" if param.dim() > 1 else "adafactor_vector"], group=group)

    def _runs(self, selection: Selection) -> list[Run]:
        runs = []
        for settings, rows in super()._runs(selection):
            for _, members in itertools.groupby(rows, lambda row: (row[1].dim() > 1, row[1].dtype)):
                alike = list(members)
                runs.append(Run(self._for_param(settings, alike[0][1]), alike))
        return runs

    @staticmethod
    def _refusal(param: Tensor) -> str | None:
        return "Adafactor does not support complex parameters" if param.is_complex() else None

    @staticmethod
    def _torch_step(batch: TorchBatch) -> None:
        absent = [None] * len(batch.params)
        state: dict[str, Any] = dict(row_var=absent, col_var=absent, variance=absent) | batch.state
        eps1, eps2 = batch.group["eps"]
        torch_adafactor(
            batch.params,
            batch.grads,
            state["row_var"],
            state["col_var"],
            state["variance"],
            state["step"],
            eps1=eps1,
            eps2=eps2,
            **batch.keywords("lr", "beta2_decay", "d", "weight_decay"),
        )
