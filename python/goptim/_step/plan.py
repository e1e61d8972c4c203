"""Prepares the sorted rows of a step, checks all of them, and then writes."""

import dataclasses
import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._runtime import library, memory, signals
from .._runtime.library import DESCRIBED, Commit, Norm, Refusal, Row
from .._runtime.tensors import is_dtensor, local, zeroed
from .._runtime.torch_private import increment_versions
from .._state import slots
from .._state.floats import State, StateError
from .._state.settings import Settings
from . import clip, shards, sparse
from .first_touch import FirstTouch
from .kernels import Kernels
from .offload.step import Offload
from .route import Way, Work
from .sharded_sums import ShardedSums
from .sort import Lot
from .staged import Staged
from .stepper import Call, Stepper
from .torch_path import TorchPath

_STEPPERS: dict[Way, Callable[[], Stepper]] = {
    Way.KERNEL: Kernels,
    Way.OFFLOAD: Offload,
    Way.STAGED: Staged,
    Way.SHARDED_SUMS: ShardedSums,
    Way.TORCH: TorchPath,
}


class Plan:
    def __init__(self, call: Call) -> None:
        self._call = call
        self._steppers: dict[Way, Stepper] = {}
        self._checked: Settings | None = None  # the last whose numbers were checked
        # Each state as the step will leave it, and whether it is new. By identity, since a weight may be listed twice.
        self._states: dict[int, tuple[State, bool]] = {}
        self._commits = list(call.commits)
        self._first_touch = FirstTouch()
        self._stateless: list[Tensor] = []
        self._wholes: list[Tensor] = []  # the weights of which a way sees only a view or a shard

    def add(self, lot: Lot) -> Refusal | None:
        way, settings, plain = lot.route.way, lot.settings, lot.plain
        # The library checks the numbers of the rows that it takes as they stand.
        if (plain is None or way is not Way.KERNEL) and settings is not self._checked:
            if refusal := settings.bad_number():
                return refusal
            self._checked = settings
        if way is Way.REFUSED:
            return sparse.worded(lot.route.reason, lot.rows[0].position, settings)
        if way not in self._steppers:
            if way is Way.TORCH and self._call.on_torch_path:
                self._call.on_torch_path(lot.rows[0].position, lot.route.reason)
            self._steppers[way] = _STEPPERS[way]()
        if plain is None:
            with torch.set_grad_enabled(bool(settings.group.get("differentiable"))):
                return self._prepare(lot)
        if lot.kind & DESCRIBED:
            self._wholes += [row.weight for row in lot.rows]
        if settings.family.counter_is_int:
            plain = [self._counted(row) for row in plain]
        self._steppers[way].add_ready(lot, plain)
        return None

    def _prepare(self, lot: Lot) -> Refusal | None:
        (row,) = lot.rows
        work, way = Work.of(row, lot.settings, exact=bool(lot.route.exact)), lot.route.way
        try:
            work.state, work.fresh = self._conformed(row, lot.settings, way)
        except StateError as error:
            return Refusal(str(error), row.position)
        if lot.settings.family.counter_is_int:
            work.state = sparse.counted(work.state)
        work.grad = shards.placed_like(work.param, work.grad)
        if way is not Way.TORCH:
            if work.fresh and memory.is_read_only(local(work.param)):
                reason = "the weight is in read-only memory: clone it, or map its file for writing"
                return Refusal(reason, row.position)
            self._wholes.append(work.param)
        self._steppers[way].add(work)
        return None

    def _conformed(self, row: Row, settings: Settings, way: Way) -> tuple[State, bool]:
        stored, states = row.state, self._call.states
        identity = id(row.weight if stored is None else stored)
        if identity not in self._states:
            if self._call.on_conform:
                self._call.on_conform(row.weight, settings)
            clear = self._first_touch.for_row() if way is Way.KERNEL else zeroed
            state = sparse.conformed(stored or {}, row.weight, row.grad, settings, clear)
            self._states[identity] = state, slots.is_new(stored or {}, settings)
            if stored is None and state and states is not None:
                self._stateless.append(row.weight)
                stored = states[row.weight] = {}
            if stored is not None:
                self._commits.append(Commit(stored, state, replaces=True))
        return self._states[identity]

    def _counted(self, row: Row) -> Row:
        assert row.state is not None
        if id(row.state) not in self._states:
            self._states[id(row.state)] = dict(row.state), False
            self._commits.append(Commit(row.state, self._states[id(row.state)][0]))
        return row._replace(state=sparse.counted(self._states[id(row.state)][0]))

    def write(self) -> Norm | Refusal | None:
        self._first_touch.clear()
        call, kernels = self._call, self._steppers.get(Way.KERNEL) if len(self._steppers) == 1 else None
        clips_in_python = call.max_norm and (call.clips_to_the_limit or any(map(is_dtensor, self._wholes)))
        if isinstance(kernels, Kernels) and not clips_in_python:
            return kernels.whole_step(call, self._commits, self._wholes)

        steppers = [self._steppers[way] for way in sorted(self._steppers)]
        for stepper in steppers:
            if refusal := stepper.check(call):
                return refusal
        norm = None
        if call.max_norm is not None:
            squares = clip.Squares()
            for stepper in steppers:
                stepper.sum_squares(squares)
            norm = squares.norm(call.grad_scale)
            if not math.isfinite(norm.value):
                return norm
            call = dataclasses.replace(call, grad_scale=call.grad_scale * _clip_factor(norm.value, call.max_norm, call))
        with signals.held():
            for stepper in steppers:
                stepper.attempt(call)
            for target, items, replaces in self._commits:
                if replaces:
                    target.clear()
                target.update(items)
            increment_versions(self._wholes)
            for stepper in steppers:
                stepper.write(call)
        return norm

    def drop_empty_states(self) -> None:
        states = self._call.states
        for param in self._stateless:
            if states is not None and not states.get(param):
                states.pop(param, None)


def _clip_factor(norm: float, limit: float, call: Call) -> float:
    if call.clips_to_the_limit:
        return limit / norm if norm > limit else 1.0
    return library.clip_factor(norm, limit)
