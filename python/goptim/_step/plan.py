"""Sorts the rows of a step by the way that each takes, checks all of them, and then writes."""

import contextlib
import math
from collections.abc import Callable, MutableMapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime import library, memory, metal, signals
from .._runtime.library import Norm, Row
from .._runtime.tensors import PLAIN_TYPES, is_dtensor, local, refuse_tracing
from .._runtime.torch_private import increment_versions, is_tracing
from .._state import formats, slots
from .._state.checkpoints import blamed
from .._state.floats import State
from .._state.settings import Settings, Sparse
from . import clip, route, shards, sparse, staged, torch_path
from .offload import step as offload
from .route import Way, Work
from .scaler import Scaler


class Run(NamedTuple):
    """Parameters that share their settings, each with its gradient and its state as they stand."""

    settings: Settings
    rows: list[Row]


class Caller(NamedTuple):
    """What a step needs from an optimizer, or from `functional`."""

    states: MutableMapping[Tensor, State] | None  # where new state goes. None if the rows' state cannot be replaced
    name_of: Callable[[int], str]  # the parameter at a position, for messages
    on_torch_path: Callable[[int, str], None]  # told before any write: the first such parameter, and why
    differentiable: bool = False
    scaler: Scaler | None = None  # only if every row takes torch's fused kernel
    on_conform: Callable[[Tensor, Settings], None] | None = None  # told before a state may be made or converted


class Plan:
    """A step in which some rows need preparing, or take another way than the kernels."""

    def __init__(self, runs: Sequence[Run], caller: Caller) -> None:
        self._runs = runs
        self._caller = caller
        self._kernel_rows: dict[int, list[Row | None]] = {}  # by run, where they are not the run's own
        self._routed: set[int] = set()  # positions
        self._by_torch: list[Work] = []
        self._staged: list[Work] = []
        self._offloaded: dict[int, Work] = {}  # by position
        self._blamable: list[int] | None = None  # the positions that the library's error counts, if not the kernels'
        # Each state and whether it is new. By identity, so that a parameter listed twice has one.
        self._conformed: dict[int, tuple[State, bool]] = {}
        self._commits: list[tuple[State, State]] = []
        self._stateless: list[Tensor] = []
        self._wholes: list[Tensor] = []  # the weights of which the library sees only a view or a shard
        self._grads: dict[int, Tensor] = {}  # by position, those that were redistributed
        self._sharded = self._on_metal = self.has_written = False
        self._norm: Norm | None = None

    def prepare(self, unready: Sequence[Sequence[int]]) -> None:
        """Prepares these rows of each run, by a short cut where one applies."""
        tracing = is_tracing()
        for number, indexes in enumerate(unready):
            if not indexes:
                continue
            settings = self._runs[number].settings
            if not (tracing or settings.needs_torch()) and settings.sparse() is Sparse.ROWS:
                indexes = self._without_ready_tables(number, indexes)
            if not (tracing or settings.family._dense_error):
                if not settings.needs_torch():
                    indexes = self._without_ready_shards(number, indexes)
                indexes = self._without_ready_on_device(number, indexes)
            self._route(number, indexes)

    def prepare_rest(self) -> None:
        for number, (_, rows) in enumerate(self._runs):
            self._route(number, [index for index, row in enumerate(rows) if row[0] not in self._routed])

    def _rows_to_edit(self, number: int) -> list[Row | None]:
        if number not in self._kernel_rows:
            self._kernel_rows[number] = list(self._runs[number].rows)
        return self._kernel_rows[number]

    def _without_ready_tables(self, number: int, indexes: Sequence[int]) -> Sequence[int]:
        """A sparse gradient of a weight whose state is ready needs no more than taking apart."""
        settings, rows = self._runs[number]
        split = {index: sparse.split_row(rows[index]) for index in indexes}
        ready = {index: row for index, row in split.items() if row is not None}
        if not ready:
            return indexes
        order = list(ready)
        for unready in library.unready(list(ready.values()), formats.expected(settings.rule, settings.state_dtype)):
            del ready[order[unready]]
        if settings.family._counter_is_int:
            ready = sparse.counted_rows(ready, self._commits)
        kernel_rows = self._rows_to_edit(number)
        for index, row in ready.items():
            kernel_rows[index] = row
        return [index for index in indexes if index not in ready]

    def _without_ready_shards(self, number: int, indexes: Sequence[int]) -> Sequence[int]:
        """A DTensor whose shards are ready needs no more than unwrapping."""
        settings, rows = self._runs[number]
        ready = shards.local_rows(rows, [index for index in indexes if rows[index][1].is_cpu], settings)
        if not ready:
            return indexes
        asked = formats.FORMATS[settings.state_dtype or torch.float32]
        orders = {True: list(ready)}
        if asked.needs_kernel:
            orders = {}
            for index in ready:
                orders.setdefault(asked.takes(rows[index][1]), []).append(index)
        for taken, order in orders.items():
            expected = formats.expected_of_shards(settings.rule, settings.state_dtype, taken)
            for unready in library.unready([ready[index] for index in order], expected):
                del ready[order[unready]]
        kernel_rows = self._rows_to_edit(number)
        for index, row in ready.items():
            kernel_rows[index] = row
            self._wholes.append(rows[index][1])
        self._sharded = True
        return [index for index in indexes if index not in ready]

    def _without_ready_on_device(self, number: int, indexes: Sequence[int]) -> Sequence[int]:
        """Takes the rows of an accelerator that need no preparing, for offload or for torch's path."""
        settings, rows = self._runs[number]
        away = [index for index in indexes if not (rows[index][1].is_cpu or rows[index][1].is_mps)]
        if not away:
            return indexes
        plain = [rows[index] for index in away]
        sharded = [row[1] for row in plain if type(row[1]) not in PLAIN_TYPES and is_dtensor(row[1])]
        if sharded and settings.state_dtype != torch.int8:
            unwrapped = shards.local_rows(rows, away, settings)
            plain = [unwrapped.get(index, rows[index]) for index in away]
        works = (offload.ready if settings.offload else torch_path.ready)(plain, settings)
        if works is None:
            return indexes
        settings.check_numbers()
        if settings.offload:
            self._offloaded.update((work.position, work) for work in works)
        else:
            self._take_torchs_path(works, f"the weight is on {works[0].param.device.type}")
            self._routed.update(work.position for work in works)
        kernel_rows = self._rows_to_edit(number)
        for index in away:
            kernel_rows[index] = None
        self._wholes += sharded
        self._sharded |= bool(sharded)
        return [index for index in indexes if kernel_rows[index] is not None]

    def _take_torchs_path(self, works: list[Work], reason: str) -> None:
        if not self._by_torch:
            self._caller.on_torch_path(works[0].position, reason)
        self._by_torch += works

    def _route(self, number: int, indexes: Sequence[int]) -> None:
        if not indexes:
            return
        settings, rows = self._runs[number]
        settings.check_numbers()
        kernel_rows = self._rows_to_edit(number)
        with torch.set_grad_enabled(self._caller.differentiable):
            for index in indexes:
                position, param, grad, state = rows[index][:4]
                self._routed.add(position)
                work = Work(position, param, grad, {} if state is None else state, settings)
                try:
                    kernel_rows[index] = self._prepare(work, stored=state)
                except RuntimeError as error:
                    sparse.raise_in_torchs_words(str(error), settings)
                    raise blamed(error, self._caller.name_of(position)) from None

    def _prepare(self, work: Work, stored: State | None) -> Row | None:
        """Returns the parameter's row if it takes a kernel."""
        way, reason = route.route(work)
        if way is Way.REFUSED:
            raise RuntimeError(reason)
        if way is not Way.TORCH:
            refuse_tracing("goptim's step")
        self._conform(work, stored)
        slots.widen_full_counter(work.state)
        if is_dtensor(work.grad):
            self._sharded = True
            work.grad = self._grads[work.position] = shards.placed_like(work.param, work.grad)
        if way is Way.TORCH:
            torch_path.check(work)
            work.alike = torch_path.is_alike(work)
            self._take_torchs_path([work], reason)
            return None
        if work.fresh and memory.is_read_only(local(work.param)):
            raise RuntimeError("the weight is in read-only memory: clone it, or map its file for writing")
        self._on_metal |= work.param.is_mps
        self._wholes.append(work.param)
        if way is Way.OFFLOAD:
            self._offloaded[work.position] = offload.prepared(work)
            return None
        if work.settings.rule.partial:
            self._staged.append(work)
            return None
        return route.row(work)

    def _conform(self, work: Work, stored: State | None) -> None:
        identity = id(work.param if stored is None else stored)
        if identity not in self._conformed:
            if self._caller.on_conform is not None:
                self._caller.on_conform(work.param, work.settings)
            fresh = slots.is_new(work.state, work.settings)
            state = sparse.conformed(work.state, work.param, work.grad, work.settings)
            self._conformed[identity] = state, fresh
            states = self._caller.states
            if stored is None and state and states is not None:
                self._stateless.append(work.param)
                stored = states[work.param] = {}
            if stored is not None:
                self._commits.append((stored, state))
        work.state, work.fresh = self._conformed[identity]
        if work.settings.family._counter_is_int:
            work.state = sparse.counted(work.state)

    def drop_empty_states(self) -> None:
        states = self._caller.states
        for param in self._stateless:
            if states is not None and not states.get(param):
                states.pop(param, None)

    def _sections(self) -> list[library.Section]:
        sections = []
        for number, (settings, rows) in enumerate(self._runs):
            if number in self._kernel_rows:
                rows = list(filter(None, self._kernel_rows[number]))
            if rows:
                sections.append(settings.section(rows))
        return sections

    def position_of(self, index: int) -> int:
        return (self._blamable or [row[0] for section in self._sections() for row in section.rows])[index]

    def write(self, grad_scale: float, seed: int, max_norm: float | None) -> Norm | None:
        sections = self._sections()
        offloaded = [self._offloaded[position] for position in sorted(self._offloaded)]
        if offloaded:
            self._check(offload.check, offloaded, grad_scale)
        if self._staged:
            self._check(staged.check, self._staged, grad_scale)
        if self._on_metal:
            metal.synchronize()
        clip_in_call, others = 0.0, clip.NO_SQUARES
        if max_norm is not None and sections and not (self._sharded or offloaded):
            clip_in_call = max_norm
            if self._by_torch:
                others = clip.sum_squares([work.grad for work in self._by_torch])
        elif max_norm is not None:
            # Once only, since ranks must make the same number of collective calls.
            self._norm = self._norm or clip.norm(self._all_grads(), grad_scale)
            if not math.isfinite(self._norm.value):
                return self._norm
            grad_scale = clip.scale(grad_scale, self._norm, max_norm)
            if self._on_metal:
                metal.synchronize()

        with signals.held() if self._by_torch or offloaded or self._staged else _NOTHING_HELD:
            norm = self._write_kernels(sections, grad_scale, seed, clip_in_call, others.total)
            self.has_written = True
            if norm is not None:
                self._norm = Norm(norm.value, norm.wide or others.wide)
                if not math.isfinite(norm.value):
                    return self._norm
                grad_scale = clip.scale(grad_scale, norm, clip_in_call)
            if offloaded:
                offload.step(offloaded, grad_scale, seed)
            if self._staged:
                staged.step(self._staged, grad_scale, seed)
            if self._by_torch:
                with torch.set_grad_enabled(self._caller.differentiable):
                    torch_path.step(self._by_torch, grad_scale, self._caller.scaler)
        return self._norm

    def _check(self, check: Callable[[list[Work], float], None], works: list[Work], grad_scale: float) -> None:
        """Has the library check works that will step in calls of their own."""
        self._blamable = [work.position for work in works]
        check(works, grad_scale)
        self._blamable = None

    def _write_kernels(
        self, sections: list[library.Section], grad_scale: float, seed: int, max_norm: float, other_squares: float
    ) -> Norm | None:
        if sections:
            return library.step(
                sections,
                grad_scale,
                seed,
                max_norm=max_norm,
                other_squares=other_squares,
                commits=self._commits,
                written=self._wholes,
            )
        for stored, state in self._commits:
            stored.clear()
            stored.update(state)
        increment_versions(self._wholes)
        return None

    def _all_grads(self) -> list[Tensor]:
        return [self._grads.get(row[0], row[2]) for run in self._runs for row in run.rows]


_NOTHING_HELD = contextlib.nullcontext()
