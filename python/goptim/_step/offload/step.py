"""The offloaded part of one step: its check, and the kernels' calls on each chunk."""

import functools
import itertools
import os
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from ..._runtime import library
from ..._runtime.library import Refusal, Row, Section
from ..._runtime.tensors import as_real, local, materialised
from ..._state import formats
from ..._state.floats import State
from ..._state.settings import Settings
from .. import shards
from ..route import Work
from ..stepper import Call, Stepper
from . import chunks, pipeline, ring
from .chunks import Chunk, Pair, Piece


class Offload(Stepper):
    def _take(self, work: Work) -> None:
        """Reduces it to plain real tensors."""
        settings, first = work.settings, shards.first_index(work.param)
        weight, grad = as_real(local(work.param).detach()), as_real(materialised(local(work.grad)))
        for key in chunks.keys_to_flatten(weight, grad, work.state, settings):
            work.state[key] = work.state[key].contiguous()
        held = formats.shards(work.state, settings)
        state = {key: as_real(local(held[key])) for key, _ in settings.fields() if key in held}
        self._works.append(Work(work.position, weight, grad, state, settings, first=first, fresh=work.fresh))

    def check(self, call: Call) -> Refusal | None:
        """Refuses what a step of the same tensors on the CPU would."""
        if any(map(ring.shared.link.is_capturing, {work.param.device for work in self._works})):
            return Refusal("offload=True steps on the CPU, so a graph cannot capture it")
        if torch.get_num_threads() == 1:
            _warn_of_launchers_thread()
        rows = []
        for work in self._works:
            # A check reads no weight and no gradient, so the library may take the device's for the CPU's.
            weight, grad = library.describe(work.param, library.CPU), library.describe(work.grad, library.CPU)
            state, flags = _operands(work.state, work.settings), library.FRESH * work.fresh
            rows.append((work.settings, Row(work.position, weight, grad, state, work.first, flags)))
        return library.check(_sections(rows), call.grad_scale)

    def write(self, call: Call) -> None:
        shared, works = ring.shared, self._works
        with shared.lock, torch.no_grad(), shared.link.as_current(works[0].param.device):
            for wave in chunks.plan([Pair(work.param, work.grad) for work in works], shared):
                # All made beforehand, since the device is probably still busy with the backward pass.
                sections = {id(chunk): _chunk_sections(chunk, works) for chunk in wave}
                pipeline.stream(wave, shared, functools.partial(_step_chunk, sections, call))


@functools.cache
def _warn_of_launchers_thread() -> None:
    launched = not os.environ.keys().isdisjoint(("LOCAL_RANK", "TORCHELASTIC_RUN_ID"))
    if launched and (os.cpu_count() or 1) > 1:
        warnings.warn(
            "an offloaded step runs on one CPU thread, which is all that torchrun gives a process by default: "
            "set OMP_NUM_THREADS to the number of cores divided by the number of processes",
            stacklevel=2,
        )


def _sections(rows: Sequence[tuple[Settings, Row]]) -> list[Section]:
    runs = (list(run) for _, run in itertools.groupby(rows, lambda entry: id(entry[0])))
    return [run[0][0].section([row for _, row in run]) for run in runs]


def _operands(state: State, settings: Settings) -> dict[str, Any]:
    return {key: library.cpu_operand(state[key]) for key, _ in settings.fields() if key in state}


def _step_chunk(sections: dict[int, list[Section]], call: Call, chunk: Chunk) -> None:
    library.step_or_raise(sections[id(chunk)], call.grad_scale, call.seed)


def _chunk_sections(chunk: Chunk, works: Sequence[Work]) -> list[Section]:
    return _sections([(works[piece.pair].settings, _row(piece, works[piece.pair])) for piece in chunk.pieces])


def _row(piece: Piece, work: Work) -> Row:
    elements = work.param.numel()
    whole = piece.stop - piece.first == elements
    state = work.state if whole else formats.piece(work.state, work.settings, piece.first, piece.stop)
    flags = library.FRESH * work.fresh | library.HOLD * (piece.stop < elements)
    weight, grad = library.cpu_operand(piece.weight), library.cpu_operand(piece.grad)
    return Row(work.position, weight, grad, _operands(state, work.settings), work.first + piece.first, flags)
