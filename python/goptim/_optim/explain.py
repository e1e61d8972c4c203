"""Which kernel each parameter takes."""

import inspect
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import torch

from .._patch import guests
from .._runtime import library
from .._runtime.library import Row
from .._state import formats
from .._step.groups import names
from .._step.route import Way, Work
from .._step.sort import Lot, sort
from . import advice
from .base import NativeOptimizer
from .wrappers import inside_anything

_LONGEST_TABLE = 20
_DESTINATIONS = {"torch": "on torch's code", "refused": "refused"}


class Route(NamedTuple):
    name: str
    backend: str  # an instruction set, "metal", "torch", or "refused" if a step would raise
    reason: str  # why not the usual kernel; otherwise empty


class Routes(list[Route]):
    """A list that prints as a summary, a table and notes."""

    def __init__(self, routes: Iterable[Route] = ()) -> None:
        super().__init__(routes)
        self._notes: dict[str, list[str]] = {}  # the names of the parameters that each is about

    def __repr__(self) -> str:
        notes = [f"Note on {_some(names)}: {note}" for note, names in self._notes.items()]
        return "\n".join([self._summary(), *self._table(), *notes])

    def _summary(self) -> str:
        counts = Counter(record.backend for record in self)
        shares = [
            f"{count} {_DESTINATIONS.get(backend, f'on the {backend} kernel')}" for backend, count in counts.items()
        ]
        total = "1 parameter" if len(self) == 1 else f"{len(self)} parameters"
        return f"{total}: {', '.join(shares)}" if self else total

    def _table(self) -> list[str]:
        rows = [Route(*Route._fields), *(self if len(self) <= _LONGEST_TABLE else self._folded())]
        name_width = max(len(row.name) for row in rows)
        backend_width = max(len(row.backend) for row in rows)
        return [f"{row.name:{name_width}}  {row.backend:{backend_width}}  {row.reason}".rstrip() for row in rows]

    def _folded(self) -> list[Route]:
        """A row for each kind of route."""
        kinds: dict[tuple[str, str], list[str]] = {}
        for record in self:
            kinds.setdefault((record.backend, record.reason), []).append(record.name)
        return [Route(_some(names), backend, reason) for (backend, reason), names in kinds.items()]


def _some(names: list[str]) -> str:
    first = f"parameter {names[0]}" if names[0].isdigit() else names[0]
    return first if len(names) == 1 else f"{first} and {len(names) - 1} more"


def explain(opt: torch.optim.Optimizer) -> Routes:
    """One record per parameter: its name, the back end of its next step, and the reason if that is not a kernel.

    The list prints as a summary, a table that is folded if it is long, and notes on choices that the manual advises
    against. `opt` may be any wrapper that holds a goptim optimizer, or under `patch` one of torch's. A parameter is
    named by its position unless the optimizer was given `model.named_parameters()`.
    """
    routes = Routes()
    for optimizer in inside_anything(opt):
        if not isinstance(optimizer, NativeOptimizer):
            _add_patched(optimizer, routes)
            continue
        named = names(optimizer)
        for lot in sort(optimizer._groups().expected_runs()):
            for row in lot.rows:
                routes.append(Route(named[row.position], *_backend(lot, row)))
                for note in advice.notes(row.weight, lot.settings, lot.route):
                    routes._notes.setdefault(note, []).append(named[row.position])
    return routes


def _add_patched(optimizer: torch.optim.Optimizer, routes: Routes) -> None:
    base, named = guests.patched_class(optimizer), names(optimizer)
    assert base is not None
    reason, lots = guests.obstacle(optimizer, base), []
    if not reason:
        lots = sort(guests.groups(optimizer, base).expected_runs())
        if left := guests.left_to_torch([lot for lot in lots if any(map(_will_step, lot.rows))]):
            reason = f"parameter {named[left[0]]}: {left[1]}"
    if reason:
        routes.extend(Route(name, "torch", reason) for name in named)
        return
    routes.extend(Route(named[row.position], *_backend(lot, row)) for lot in lots for row in lot.rows)
    if inspect.unwrap(type(optimizer).step) is not inspect.unwrap(base.step):
        note = f"{type(optimizer).__name__} has a step of its own. The kernels run only where that calls torch's."
        routes._notes.setdefault(note, []).extend(named)


def _will_step(row: Row) -> bool:
    return bool(row.weight.requires_grad or row.weight.grad is not None)


def _backend(lot: Lot, row: Row) -> tuple[str, str]:
    (way, reason, _), settings = lot.route, lot.settings
    if way in (Way.TORCH, Way.REFUSED):
        return way.name.lower(), reason
    if row.weight.is_mps:
        return "metal", ""
    state_dtype = settings.options.state_dtype
    stored = Work.of(row, settings).written().values() if state_dtype is None else [row.weight]
    if torch.float64 in (state_dtype, *(tensor.dtype.to_real() for tensor in (row.grad, *stored))):
        return "portable", "float64 arithmetic has one kernel for every CPU"
    return library.isa(), formats.chosen(settings).why_not_taken(row.weight)
