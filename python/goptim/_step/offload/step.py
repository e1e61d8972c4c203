"""The offloaded part of one step: which rows are ready, their check, and the kernels' calls on each chunk."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime import library
from ..._runtime.library import Row, Section
from ..._runtime.rules import COMPENSATION
from ..._runtime.tensors import FLOAT_DTYPES, as_real, is_expanded, local, materialised, outgrows_storage
from ..._runtime.torch_private import is_lazy_zero
from ..._state import formats, int8
from ..._state.compensation import as_residuals
from ..._state.floats import State
from ..._state.settings import Settings
from .. import shards
from ..route import Work
from . import chunks, pipeline, ring
from .chunks import Chunk, Pair, Piece


def ready(rows: list[Row], settings: Settings) -> list[Work] | None:
    """The works of these rows, if none needs preparing. `check` still finds whatever else is wrong with them."""
    if settings.needs_torch() or not all(_is_plain(row, settings) for row in rows):
        return None
    # The library judges the state by a weight's size, and wants that weight on the CPU.
    one = torch.empty((), device="cpu")
    stand_ins = [one.expand(row[1].shape) for row in rows]
    on_host = [Row(row[0], stand_in, stand_in, row[3]) for row, stand_in in zip(rows, stand_ins, strict=True)]
    if library.unready(on_host, formats.expected(settings.rule, settings.state_dtype)):
        return None
    whole = (Row(*row) for row in rows)
    return [Work(row.position, row.weight, row.grad, row.state or {}, settings, first=row.first) for row in whole]


def _is_plain(row: Row, settings: Settings) -> bool:
    _, weight, grad, state = row[:4]
    link = ring.shared.link
    if not (link.reaches(weight) and link.reaches(grad) and weight.device == grad.device):
        return False
    if weight.dtype not in FLOAT_DTYPES or grad.layout != torch.strided or weight.is_neg() or grad.is_neg():
        return False
    return not is_lazy_zero(grad) and not _keys_to_flatten(Pair(weight, grad), state or {}, settings)


def prepared(work: Work) -> Work:
    """A work whose state is conformed, reduced to plain real tensors."""
    pair = Pair(as_real(local(work.param).detach()), as_real(materialised(local(work.grad))))
    for key in _keys_to_flatten(pair, work.state, work.settings):
        work.state[key] = work.state[key].contiguous()
    keys = [key for key, _ in work.settings.rule.fields if key in work.state]
    held = shards.with_flat_scales(work.state, work.settings.rule)
    state = {key: as_residuals(as_real(local(held[key]))) for key in keys}
    first = shards.first_index(work.param)
    return Work(work.position, pair.weight, pair.grad, state, work.settings, work.fresh, first=first)


def _keys_to_flatten(pair: Pair, state: State, settings: Settings) -> list[str]:
    """The state of a tensor that is cut must be in row-major order, as its pieces are. Faulty state is for `check`."""
    if pair.weight.numel() <= chunks.piece_elements(pair, ring.shared):
        return []
    tensors = {key: state.get(key) for key in (*settings.rule.slot_names, COMPENSATION)}
    strided = {key: local(one) for key, one in tensors.items() if isinstance(one, Tensor)}
    return [
        key for key, one in strided.items() if not (one.is_contiguous() or is_expanded(one) or outgrows_storage(one))
    ]


def _sections(rows: Sequence[tuple[Settings, Row]]) -> list[Section]:
    runs = (list(run) for _, run in itertools.groupby(rows, lambda entry: id(entry[0])))
    return [run[0][0].section([row for _, row in run]) for run in runs]


def _operands(state: State, settings: Settings) -> dict[str, Any]:
    return {key: library.cpu_operand(state[key]) for key, _ in settings.rule.fields if key in state}


def check(works: Sequence[Work], grad_scale: float) -> None:
    """Raises what a step of the same tensors on the CPU would. A `TensorError`'s index counts these works."""
    if ring.shared.link.is_capturing(works[0].param.device):
        raise RuntimeError("offload=True steps on the CPU, so a graph cannot capture it")
    rows = []
    for work in works:
        # A check reads no weight and no gradient, so the library may take the device's for the CPU's.
        weight, grad = library.describe(work.param, library.CPU), library.describe(work.grad, library.CPU)
        state = _operands(work.state, work.settings)
        rows.append((work.settings, Row(work.position, weight, grad, state, work.first, library.FRESH * work.fresh)))
    library.check(_sections(rows), grad_scale)


def step(works: Sequence[Work], grad_scale: float, seed: int) -> None:
    """Steps works that `check` has passed."""
    shared = ring.shared
    with shared.lock, torch.no_grad():
        for wave in chunks.plan([Pair(work.param, work.grad) for work in works], shared):
            # All made beforehand, since the device is probably still busy with the backward pass.
            sections = {id(chunk): _chunk_sections(chunk, works) for chunk in wave}
            pipeline.stream(wave, shared, functools.partial(_step_chunk, sections, grad_scale, seed))


def _step_chunk(sections: dict[int, list[Section]], grad_scale: float, seed: int, chunk: Chunk) -> None:
    library.step(sections[id(chunk)], grad_scale, seed)


def _chunk_sections(chunk: Chunk, works: Sequence[Work]) -> list[Section]:
    return _sections([(works[piece.pair].settings, _row(piece, works[piece.pair])) for piece in chunk.pieces])


def _row(piece: Piece, work: Work) -> Row:
    elements = work.param.numel()
    state = work.state if piece.stop - piece.first == elements else _state_of(piece, work)
    flags = library.FRESH * work.fresh | library.HOLD * (piece.stop < elements)
    weight, grad = library.cpu_operand(piece.weight), library.cpu_operand(piece.grad)
    return Row(work.position, weight, grad, _operands(state, work.settings), work.first + piece.first, flags)


def _state_of(piece: Piece, work: Work) -> State:
    state, span = dict(work.state), slice(piece.first, piece.stop)
    for slot in work.settings.rule.slots:
        stored = state[slot.name]
        if stored.dtype == torch.int8:
            state[slot.name] = stored.view(-1, 1)[span]
            state[slot.scale_key] = state[slot.scale_key][int8.blocks(piece.first) : int8.blocks(piece.stop)]
        else:
            state[slot.name] = stored.view(-1)[span]
    if COMPENSATION in state:
        state[COMPENSATION] = state[COMPENSATION].view(-1)[span]
    return state
