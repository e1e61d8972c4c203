"""One step of any parameters: checks all of them, then writes.

The library says which rows it can take as they stand. Only the others pass through a `Plan`, and so through `route`.
"""

from collections.abc import Sequence

from .._runtime import library, memory
from .._runtime.errors import MemoryFault
from .._runtime.library import Norm, Row, TensorError
from .._runtime.tensors import local
from .._runtime.torch_private import is_tracing
from .._state import formats
from .._state.settings import Settings
from .plan import Caller as Caller
from .plan import Plan
from .plan import Run as Run


def advance(runs: Sequence[Run], caller: Caller, grad_scale: float, seed: int, max_norm: float | None) -> Norm | None:
    """Steps every row or none. With a `max_norm` it returns the norm, and steps nothing if that is not finite."""
    tracing = is_tracing()
    unready = [range(len(rows)) if tracing else _unready(settings, rows) for settings, rows in runs]
    try:
        sections = [] if any(unready) else [settings.section(rows) for settings, rows in runs if rows]
        if sections:
            try:
                return library.step(sections, grad_scale, seed, max_norm=max_norm or 0.0)
            except (TensorError, TypeError):
                pass  # nothing was written, and a plan finds out why
        return _by_plan(Plan(runs, caller), unready, caller, grad_scale, seed, max_norm)
    except MemoryFault as fault:
        raise RuntimeError(f"{_owner(fault.address, runs, caller)}: {fault}. The step may be partly written") from None


def _unready(settings: Settings, rows: list[Row]) -> Sequence[int]:
    """The indexes of the rows that the library cannot take as they stand."""
    rule = settings.rule
    if not rows or rule.partial or settings.family._dense_error or settings.needs_torch():
        return range(len(rows))
    if not (rows[0][1].is_cpu or any(row[1].is_cpu for row in rows)):
        return range(len(rows))  # a model on another device may have no use for the library, which then stays unloaded
    return library.unready(rows, formats.expected(rule, settings.state_dtype))


def _by_plan(
    plan: Plan, unready: Sequence[Sequence[int]], caller: Caller, grad_scale: float, seed: int, max_norm: float | None
) -> Norm | None:
    try:
        plan.prepare(unready)
        try:
            return plan.write(grad_scale, seed, max_norm)
        except (TensorError, TypeError):
            if plan.has_written:
                raise
        # Nothing was written. Some row was less ready than it looked: `route` mends it, or names what is wrong.
        plan.prepare_rest()
        try:
            return plan.write(grad_scale, seed, max_norm)
        except TensorError as error:
            raise RuntimeError(f"{caller.name_of(plan.position_of(error.index))}: {error}") from None
    finally:
        plan.drop_empty_states()


def _owner(address: int, runs: Sequence[Run], caller: Caller) -> str:
    for position, param, grad, state, *_ in (row for run in runs for row in run.rows):
        if any(memory.holds(local(tensor), address) for tensor in (param, grad, *(state or {}).values())):
            return caller.name_of(position)
    return "goptim's step"


def torch_path_warning(name: str, reason: str) -> str:
    return f"goptim steps {name} with torch's code: {reason}. goptim.explain() lists all such parameters"
