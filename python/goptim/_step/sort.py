"""Sorts a step's rows by the way that each takes. The step, `functional`, `patch` and `explain` all use its answer.

The library tells the rows that are ready as they stand, and which of them are of one kind. `route` then decides for
one row of each kind, and for each odd row. Nothing is changed.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from .._runtime import library
from .._runtime.library import DESCRIBED, HERE, ODD, Row
from .._runtime.tensors import is_dtensor
from .._runtime.torch_private import has_storage, is_tracing
from .._state import formats
from .._state.settings import Run, Settings, Sparse
from . import shards, sparse
from .offload import chunks
from .route import Route, Way, Work, route

_KERNEL = Route(Way.KERNEL)


@dataclass(slots=True)
class Lot:
    """Consecutive rows that take one way."""

    route: Route
    settings: Settings
    rows: list[Row]
    plain: list[Row] | None  # the same rows as plain tensors, unless they need preparing
    kind: int = ODD


def sort(runs: Iterable[Run]) -> list[Lot]:
    lots, tracing = [], is_tracing()
    for settings, rows in runs:
        if not rows:
            continue
        # The library must not look at tensors that are being traced, or that have no storage, as on XLA.
        unreadable = tracing or not has_storage(rows[0].weight)
        by_torch = settings.unrecorded() or (settings.needs_torch() and rows[0].weight.is_cpu)
        if unreadable or by_torch or settings.rule.partial:
            lots += _odd(settings, rows)
            continue
        spans = library.sort(rows, formats.expected(settings), _described, settings)
        if spans or settings.family.dense_error:
            lots += _by_kind(settings, rows, spans or [(HERE, rows)])
        else:
            lots.append(Lot(_KERNEL, settings, rows, rows, HERE))
    return lots


def as_odd(lots: Iterable[Lot]) -> list[Lot]:
    """The same rows, each to be prepared."""
    return [odd for lot in lots for odd in _odd(lot.settings, lot.rows)]


def _described(row: Row, settings: Settings) -> Row | None:
    if is_dtensor(row.weight):
        return shards.local_row(row, settings)
    return sparse.split_row(row) if row.grad.is_sparse and settings.sparse() is Sparse.ROWS else None


def _odd(settings: Settings, rows: list[Row]) -> list[Lot]:
    return [Lot(route(Work.of(row, settings)), settings, [row], None) for row in rows]


def _by_kind(settings: Settings, rows: list[Row], spans: list[tuple[int, list[Row]]]) -> list[Lot]:
    routes = {}
    if not settings.needs_torch():
        routes[HERE | DESCRIBED] = _KERNEL
        if not settings.family.dense_error:
            routes[HERE] = _KERNEL
    lots, start = [], 0
    for kind, plain in spans:
        given = rows[start : start + len(plain)]
        start += len(plain)
        if kind != ODD and kind not in routes:
            routes[kind] = route(Work.of(given[0], settings))
        if kind != ODD and _needs_no_preparing(routes[kind].way, plain, settings):
            lots.append(Lot(routes[kind], settings, given, plain, kind))
        else:
            lots += _odd(settings, given)
    return lots


def _needs_no_preparing(way: Way, plain: list[Row], settings: Settings) -> bool:
    if way is Way.TORCH:
        batches = settings.rule.element_wise and not settings.group.get("differentiable")
        return batches and not plain[0].weight.is_cpu
    if way is Way.OFFLOAD:
        return not any(chunks.keys_to_flatten(row.weight, row.grad, row.state or {}, settings) for row in plain)
    return way is Way.KERNEL
