"""Adafactor, as torch has it."""

import dataclasses
import itertools
from typing import Any

import torch
from torch import Tensor

from .._runtime.library import Row
from .._runtime.rules import RULES
from .._runtime.torch_private import torch_adafactor
from .._state.settings import Family, Run, Settings, TorchBatch


class Adafactor(Family):
    name = "Adafactor"
    lacks = ("bias_correction", "offload", "lazy")
    pairs = (("eps", "eps1", "eps2"),)
    examples: tuple[dict[str, Any], ...] = (
        {"eps": (1e-6, 1e-3)},
        {"eps": (1e-3, 2.0), "d": 1.5, "beta2_decay": -0.5, "maximize": True},
    )

    def for_param(self, settings: Settings, param: Tensor) -> Settings:
        group = settings.group
        eps1, eps2 = group["eps"]
        if eps1 is None:
            group = {**group, "eps": (torch.finfo(param.dtype).eps if param.is_floating_point() else 0.0, eps2)}
        rule = RULES["adafactor" if param.dim() > 1 else "adafactor_vector"]
        return dataclasses.replace(settings, rule=rule, group=group)

    def split(self, settings: Settings, rows: list[Row]) -> list[Run]:
        kinds = [(kind, list(run)) for kind, run in itertools.groupby(rows, _kind)]
        by_kind = {kind: self.for_param(settings, alike[0].weight) for kind, alike in dict(kinds).items()}
        return [(by_kind[kind], alike) for kind, alike in kinds]

    def refusal(self, param: Tensor) -> str | None:
        return "Adafactor does not support complex parameters" if param.is_complex() else None

    def torch_step(self, batch: TorchBatch) -> None:
        absent: list[Any] = [None] * len(batch.params)
        columns = (batch.state.get(key, absent) for key in ("row_var", "col_var", "variance", "step"))
        eps1, eps2 = batch.group["eps"]
        keywords = batch.keywords("lr", "beta2_decay", "d", "weight_decay") | {"eps1": eps1, "eps2": eps2}
        torch_adafactor(batch.params, batch.grads, *columns, **keywords)  # type: ignore[arg-type]


def _kind(row: Row) -> tuple[bool, torch.dtype]:
    return row.weight.dim() > 1, row.weight.dtype
