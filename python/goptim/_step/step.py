"""One step of any parameters: checks all of them, then writes."""

from collections.abc import Iterable, Sequence

from .._runtime import library, memory
from .._runtime.errors import MemoryFault
from .._runtime.library import Norm, Refusal
from .._runtime.tensors import local
from .._state import slots
from .._state.settings import Run
from . import sparse
from .plan import Plan
from .route import Way, Work, route
from .sort import Lot, as_odd, sort
from .stepper import Call


def step(lots: Sequence[Lot], call: Call) -> Norm | Refusal | None:
    """Steps every row or none. With a `max_norm` it returns the norm, and steps nothing if that is not finite.

    Only a `Refusal` says that nothing was written. An exception, such as a signal handler's, may come at any time.
    """
    try:
        outcome = _attempt(lots, call)
        if not isinstance(outcome, Refusal):
            return outcome
        # Only the library may read a counter, since it survives a fault. It refuses a full one, which preparing widens.
        if _is_of_full_counter(outcome, lots):
            outcome = _attempt(as_odd(lots), call)
    except MemoryFault as fault:
        raise RuntimeError(f"{_owner(fault.address, lots, call)}: {fault}. The step may be partly written") from None
    return _in_our_words(outcome, lots) if isinstance(outcome, Refusal) else outcome


def _attempt(lots: Sequence[Lot], call: Call) -> Norm | Refusal | None:
    # Usually the kernels take every row as it stands, and a plan would cost a small network a fifth of its step.
    sections = []
    for lot in () if call.max_norm and call.clips_to_the_limit else lots:
        if lot.plain is not lot.rows or lot.settings.family.counter_is_int:
            break
        sections.append(lot.settings.section(lot.rows))
    if sections and len(sections) == len(lots):
        return library.step(sections, call.grad_scale, call.seed, call.max_norm, call.commits)
    plan = Plan(call)
    try:
        return next(filter(None, map(plan.add, lots)), None) or plan.write()
    finally:
        plan.drop_empty_states()


def advance(runs: Iterable[Run], call: Call) -> Norm | None:
    """Sorts and steps, and raises a refusal."""
    outcome = step(sort(runs), call)
    if isinstance(outcome, Refusal):
        raise outcome.raised(call.name_of)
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


def _owner(address: int, lots: Sequence[Lot], call: Call) -> str:
    for row in (row for lot in lots for row in lot.rows):
        if any(memory.holds(local(tensor), address) for tensor in (row.weight, row.grad, *(row.state or {}).values())):
            return call.name_of(row.position)
    return "goptim's step"


def torch_path_warning(name: str, reason: str) -> str:
    return f"goptim steps {name} with torch's code: {reason}. goptim.explain() lists all such parameters"
