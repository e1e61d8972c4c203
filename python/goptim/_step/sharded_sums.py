"""Programs that take sums over a sharded weight.

Each rank's kernels measure its shards, and the ranks exchange their totals, until every sum is known. What is left of
the program is then element-wise, and steps the shards as any other does.
"""

import dataclasses
import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from .._runtime import library
from .._runtime import programs_gen as codes
from .._runtime.library import HOLD, Refusal, Row, Section
from .._runtime.programs import Program
from .._runtime.rules import REPORT_FIELDS
from . import route
from .route import Work
from .stepper import Call, Stepper


class ShardedSums(Stepper):
    def check(self, call: Call) -> Refusal | None:
        sections = []
        for work in self._works:
            program = _program_of(work)
            sections.append(_section(work, program.knowing(dict.fromkeys(program.sums, 0.0)), route.row(work)))
        return library.check(sections, call.grad_scale)

    def write(self, call: Call) -> None:
        shards = [_Shard(work) for work in self._works]
        while waiting := [shard for shard in shards if shard.program.sums]:
            library.step_or_raise([section for shard in waiting for section in shard.measuring()], call.grad_scale)
            _exchange(waiting)
        sections = [_section(shard.work, shard.program, shard.row) for shard in shards]
        library.step_or_raise(sections, call.grad_scale, call.seed)


def _program_of(work: Work) -> Program:
    assert work.settings.program is not None
    return work.settings.program


def _section(work: Work, program: Program, row: Row) -> Section:
    return dataclasses.replace(work.settings, program=program).section([row])


class _Shard:
    def __init__(self, work: Work) -> None:
        self.work, self.row, self.program = work, route.row(work), _program_of(work)

    def measuring(self) -> list[Section]:
        """They leave in `totals` this rank's part of the next sums."""
        self._sums = self.program.first_sums()
        self.totals = torch.zeros(len(self._sums), dtype=torch.float64, device="cpu")
        sections = []
        for start in range(0, len(self._sums), len(REPORT_FIELDS)):
            sums = self._sums[start : start + len(REPORT_FIELDS)]
            fields = REPORT_FIELDS[: len(sums)]
            reports = {key: route.operand(self.totals[index]) for index, (key, _) in enumerate(fields, start)}
            row = self.row._replace(state=(self.row.state or {}) | reports, first=0, flags=HOLD)
            section = _section(self.work, self.program.reporting(sums), row)
            sections.append(section._replace(fields=section.fields + fields))
        return sections

    def learn(self, parts: Tensor) -> None:
        """Takes the `totals` of every shard, as rows."""
        param = self.work.param
        elements = param.numel() * (2 if param.is_complex() else 1)
        values = {}
        for index, column in zip(self._sums, parts.unbind(1), strict=True):
            op = self.program.instructions[index][0]
            total = float({codes.GREATEST: column.max, codes.LEAST: column.min}.get(op, column.sum)())
            values[index] = (
                total / max(elements, 1) if op == codes.MEAN else math.sqrt(total) if op == codes.NORM else total
            )
        self.program = self.program.knowing(values)


def _exchange(shards: list[_Shard]) -> None:
    """Gathers rather than reduces, so that every rank adds in one order, and a NaN reaches a maximum."""
    from torch.distributed.tensor import DTensor, Shard

    alike: defaultdict[tuple[Any, ...], list[_Shard]] = defaultdict(list)
    for shard in shards:
        param: Any = shard.work.param
        cuts = tuple(placement if placement.is_replicate() else Shard(0) for placement in param.placements)
        alike[param.device_mesh, cuts].append(shard)
    for (mesh, cuts), members in alike.items():
        ours = torch.cat([shard.totals for shard in members]).unsqueeze(0)
        parts = DTensor.from_local(ours, mesh, cuts).full_tensor().cpu()
        for shard, columns in zip(members, parts.split([len(shard.totals) for shard in members], 1), strict=True):
            shard.learn(columns)
