"""Which kernel each parameter takes."""

import inspect
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from .._runtime import library
from .._state import int8
from .._step.route import Way, Work, route
from . import advice, standin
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
        for name, work in _works(optimizer):
            routes.append(Route(name, *_backend(work)))
            for note in advice.notes(work.param, work.settings):
                routes._notes.setdefault(note, []).append(name)
    return routes


def _works(optimizer: NativeOptimizer) -> Iterator[tuple[str, Work]]:
    for position, name, param, settings in optimizer._named():
        grad = param if param.grad is None else param.grad
        yield name, Work(position, param, grad, optimizer.state.get(param, {}), settings)


def _add_patched(optimizer: torch.optim.Optimizer, routes: Routes) -> None:
    """Under `patch`, the kernels take a whole step or none of it."""
    base = standin.patched_class(optimizer)
    assert base is not None
    reason = standin.obstacle(optimizer, base)
    records = []
    for name, work in () if reason else _works(standin.of(optimizer, base)):
        records.append(Route(name, *_backend(work)))
        steps = work.param.requires_grad or work.param.grad is not None
        if steps and records[-1].backend in _DESTINATIONS:
            reason = f"parameter {name}: {records[-1].reason}"
            break
    if reason:
        records = [Route(name, "torch", reason) for name in _names(optimizer)]
    elif inspect.unwrap(type(optimizer).step) is not inspect.unwrap(base.step):
        note = f"{type(optimizer).__name__} has a step of its own. The kernels run only where that calls torch's."
        routes._notes.setdefault(note, []).extend(record.name for record in records)
    routes.extend(records)


def _names(optimizer: torch.optim.Optimizer) -> list[str]:
    names: list[str] = []
    for group in optimizer.param_groups:
        names += group.get("param_names") or map(str, range(len(names), len(names) + len(group["params"])))
    return names


@torch.no_grad()
def _backend(work: Work) -> tuple[str, str]:
    param, settings = work.param, work.settings
    way, reason = route(work)
    if way not in (Way.KERNEL, Way.OFFLOAD):
        return way.name.lower(), reason
    if param.is_mps:
        return "metal", ""
    stored = work.written().values() if settings.state_dtype is None else [param]
    if torch.float64 in (settings.state_dtype, *(tensor.dtype.to_real() for tensor in (work.grad, *stored))):
        return "portable", "float64 arithmetic has one kernel for every CPU"
    if settings.state_dtype == torch.int8 and param.numel() >= int8.SMALLEST_TENSOR and int8.splits_blocks(param):
        return library.isa(), f"float32 moments: int8 needs shards of whole rows, each a multiple of {int8.BLOCK} long"
    return library.isa(), ""
