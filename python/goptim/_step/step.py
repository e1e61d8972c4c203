"""One step of any parameters: checks all of them, then writes."""

from collections.abc import Iterable, Sequence

from .._runtime import library, memory
from .._runtime.errors import MemoryFault
from .._runtime.library import Norm, Refusal
from .._runtime.tensors import local
from .._state import slots
from .._state.settings import Run
from . import sparse
from .plan import Caller as Caller
from .plan import Plan
from .route import Way, Work, route
from .sort import Lot, as_odd, sort
from .stepper import Call as Call


def step(lots: Sequence[Lot], caller: Caller, call: Call) -> Norm | Refusal | None:
    """Steps every row or none. With a `max_norm` it returns the norm, and steps nothing if that is not finite.

    Only a `Refusal` says that nothing was written. An exception, such as a signal handler's, may come at any time.
    """
    try:
        # Usually the kernels take every row as it stands, and a plan would cost a small network a fifth of its step.
        sections = [lot.settings.section(lot.rows) for lot in lots if _is_as_it_stands(lot)]
        if sections and len(sections) == len(lots) and call.suits_the_library():
            max_norm = call.max_norm or 0.0
            outcome = library.step(sections, call.grad_scale, call.seed, max_norm=max_norm, commits=caller.commits)
        else:
            outcome = _by_plan(lots, caller, call)
        # Only the library may read a counter, since it survives a fault. It refuses a full one, which preparing widens.
        if isinstance(outcome, Refusal) and _is_of_full_counter(outcome, lots):
            outcome = _by_plan(as_odd(lots), caller, call)
    except MemoryFault as fault:
        raise RuntimeError(f"{_owner(fault.address, lots, caller)}: {fault}. The step may be partly written") from None
    return _in_our_words(outcome, lots) if isinstance(outcome, Refusal) else outcome


def _is_as_it_stands(lot: Lot) -> bool:
    return lot.plain is lot.rows and not lot.settings.family.counter_is_int


def _by_plan(lots: Sequence[Lot], caller: Caller, call: Call) -> Norm | Refusal | None:
    plan = Plan(caller)
    try:
        return next(filter(None, map(plan.add, lots)), None) or plan.write(call)
    finally:
        plan.drop_empty_states()


def advance(runs: Iterable[Run], caller: Caller, call: Call) -> Norm | None:
    """Sorts and steps, and raises a refusal."""
    outcome = step(sort(runs), caller, call)
    if isinstance(outcome, Refusal):
        raise outcome.raised(caller.name_of)
    return outcome


def _is_of_full_counter(refusal: Refusal, lots: Sequence[Lot]) -> bool:
    rows = (row for lot in lots if lot.plain for row in lot.rows)
    return any(row.position == refusal.position and slots.has_full_counter(row.state or {}) for row in rows)


def _in_our_words(refusal: Refusal, lots: Sequence[Lot]) -> Refusal:
    """The library knows nothing of options and Python's types, so Python may name the cause better."""
    for lot in lots:
        if better := lot.settings.bad_number():
            return better
        for row in lot.rows:
            if row.position == refusal.position and (answer := route(Work.of(row, lot.settings))).way is Way.REFUSED:
                return sparse.worded(answer.reason, row.position, lot.settings)
    return refusal


def _owner(address: int, lots: Sequence[Lot], caller: Caller) -> str:
    for row in (row for lot in lots for row in lot.rows):
        if any(memory.holds(local(tensor), address) for tensor in (row.weight, row.grad, *(row.state or {}).values())):
            return caller.name_of(row.position)
    return "goptim's step"


def torch_path_warning(name: str, reason: str) -> str:
    return f"goptim steps {name} with torch's code: {reason}. goptim.explain() lists all such parameters"
