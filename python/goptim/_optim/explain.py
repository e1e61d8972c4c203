"""Which kernel each parameter takes, and how large its state is."""

import inspect
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from .._lbfgs import iteration as lbfgs
from .._patch import deepspeed_ops, findings, guests
from .._patch import lbfgs as patched_lbfgs
from .._runtime import library, loader, sizes
from .._runtime.library import Row
from .._runtime.tensors import local
from .._state import formats, slots
from .._step.groups import names
from .._step.route import Way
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
        self.state_bytes: list[int] = [0] * len(self)
        """The size of each parameter's state. Before its first step that is foretold, if the rule is one of ours."""
        self._notes: dict[str, list[str]] = {}  # the names of the parameters that each is about

    def __repr__(self) -> str:
        notes = [f"Note on {_some(names)}: {note}" for note, names in self._notes.items()]
        return "\n".join([self._summary(), *self._table(), *notes])

    def _add(self, route: Route, state_bytes: int) -> None:
        self.append(route)
        self.state_bytes.append(state_bytes)

    def _summary(self) -> str:
        counts = Counter(record.backend for record in self)
        shares = [
            f"{count} {_DESTINATIONS.get(backend, f'on the {backend} kernel')}" for backend, count in counts.items()
        ]
        total = "1 parameter" if len(self) == 1 else f"{len(self)} parameters"
        return f"{total} with {sizes.in_words(sum(self.state_bytes))} of state: {', '.join(shares)}" if self else total

    def _table(self) -> list[str]:
        sized = list(zip(self, self.state_bytes, strict=False))
        rows = [("name", "state", "backend", "reason")]
        for (name, backend, reason), size in sized if len(sized) <= _LONGEST_TABLE else _folded(sized):
            rows.append((name, sizes.in_words(size), backend, reason))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return [
            f"{name:{widths[0]}}  {size:>{widths[1]}}  {backend:{widths[2]}}  {reason}".rstrip()
            for name, size, backend, reason in rows
        ]


def _folded(sized: list[tuple[Route, int]]) -> list[tuple[Route, int]]:
    """A row for each kind of route."""
    kinds: dict[tuple[str, str], list[str]] = {}
    totals: Counter[tuple[str, str]] = Counter()
    for (name, backend, reason), size in sized:
        kinds.setdefault((backend, reason), []).append(name)
        totals[backend, reason] += size
    return [(Route(_some(names), *kind), totals[kind]) for kind, names in kinds.items()]


def _some(names: list[str]) -> str:
    first = f"parameter {names[0]}" if names[0].isdigit() else names[0]
    return first if len(names) == 1 else f"{first} and {len(names) - 1} more"


def explain(opt: torch.optim.Optimizer) -> Routes:
    """One record per parameter: its name, the back end of its next step, and the reason if that is not a kernel.

    The list prints as a summary, a table with the sizes of the state that is folded if it is long, and notes on
    choices that the manual advises against. `opt` may be any optimizer, or a wrapper that holds one. A parameter is
    named by its position unless the optimizer was given `model.named_parameters()`.
    """
    routes = Routes()
    for optimizer in inside_anything(opt):
        if isinstance(optimizer, NativeOptimizer):
            _add_own(optimizer, routes)
        elif isinstance(optimizer, torch.optim.LBFGS):
            _add_whole(optimizer, *_lbfgs_backend(optimizer), routes)
        elif base := guests.patched_class(optimizer):
            _add_patched(optimizer, base, routes)
        else:
            _add_other(optimizer, routes)
    return routes


def _add_own(optimizer: NativeOptimizer, routes: Routes) -> None:
    named = names(optimizer)
    for lot in sort(optimizer._groups().expected_runs()):
        for row in lot.rows:
            routes._add(Route(named[row.position], *_backend(lot, row)), _state_bytes(lot, row))
            for note in advice.notes(row.weight, lot.settings, lot.route):
                routes._notes.setdefault(note, []).append(named[row.position])


def _add_patched(optimizer: Optimizer, base: type[Optimizer], routes: Routes) -> None:
    named, host = names(optimizer), guests.PATCHED[base]
    if reason := guests.obstacle(optimizer, host, findings.subject_of(optimizer)) or loader.obstacle():
        _add_whole(optimizer, "torch", reason, routes)
        return
    lots = sort(guests.groups(optimizer, host).expected_runs())
    left = guests.left_to_torch([lot for lot in lots if any(map(_is_trained, lot.rows))])
    for lot in lots:
        for row in lot.rows:
            backend = ("torch", f"parameter {named[left[0]]}: {left[1]}") if left else _backend(lot, row)
            routes._add(Route(named[row.position], *backend), _state_bytes(lot, row))
    if not left and inspect.unwrap(type(optimizer).step) is not inspect.unwrap(base.step):
        note = f"{type(optimizer).__name__} has a step of its own. The kernels run only where that calls torch's."
        routes._notes.setdefault(note, []).extend(named)


def _lbfgs_backend(optimizer: torch.optim.LBFGS) -> tuple[str, str]:
    params, is_own = list(findings.params_of(optimizer)), findings.is_goptims(type(optimizer))
    if is_own and (fault := lbfgs.fault(optimizer)):
        return "refused", fault
    if reason := lbfgs.obstacle(params) if is_own else patched_lbfgs.obstacle(optimizer):
        return "torch", reason
    return library.isa(), ""


def _add_other(optimizer: Optimizer, routes: Routes) -> None:
    if any(isinstance(value, deepspeed_ops.Op) for value in vars(optimizer).values()):
        obstacle = loader.obstacle()
        _add_whole(optimizer, "torch" if obstacle else library.isa(), obstacle or "", routes)
        return
    bases = {base.__name__ for base in type(optimizer).__mro__ if base.__module__.startswith("torch.optim")}
    if not guests.PATCHED and any(family.name in bases for family in guests.FAMILIES):
        reason = "goptim.patch() is not on"
    else:
        reason = f"goptim does not patch {findings.name_of(type(optimizer))}"
    _add_whole(optimizer, "torch", reason, routes)
    if (replacement := findings.replacement_for(optimizer)) and names(optimizer):
        routes._notes.setdefault(f"the optimizer is left alone. {replacement}", []).extend(names(optimizer))


def _add_whole(optimizer: Optimizer, backend: str, reason: str, routes: Routes) -> None:
    """All of its parameters go one way, and only the optimizer knows what state it will make."""
    for name, param in zip(names(optimizer), findings.params_of(optimizer), strict=True):
        routes._add(Route(name, backend, reason), sizes.bytes_of(optimizer.state.get(param)))


def _is_trained(row: Row) -> bool:
    return row.weight.requires_grad or row.grad is not row.weight


def _state_bytes(lot: Lot, row: Row) -> int:
    if row.state or not _is_trained(row) or lot.route.way is Way.REFUSED:
        return sizes.bytes_of(row.state)
    weight = local(row.weight)
    model = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
    return sizes.bytes_of(slots.conformed({}, model, lot.settings))


def _backend(lot: Lot, row: Row) -> tuple[str, str]:
    (way, reason, _), settings = lot.route, lot.settings
    if way in (Way.TORCH, Way.REFUSED):
        return way.name.lower(), reason
    if row.weight.is_mps:
        return "metal", ""
    return library.isa(), formats.chosen(settings).why_not_taken(row.weight)
