"""Counts and times the steps that `patch` leaves alone, and those of goptim's own classes.

Torch wraps the step of every class for its hooks. The timer takes the place of the step inside that wrapper, and
pickles as the step itself. So the class keeps its attributes, and what cloudpickle saves of it needs no goptim.
"""

import contextlib
import functools
import inspect
import operator
import weakref
from collections.abc import Callable, Iterator
from types import CellType
from typing import Any

from torch.optim import Optimizer

from .._runtime import loader
from .._runtime.torch_private import WRAPS_STEP, is_under_dynamo
from .._step.lean import lean
from . import findings, guests, tally
from .closures import Stopwatch
from .optimizers import own_steps

Step = Callable[..., Any]

_WRAPPERS = (Optimizer.profile_hook_step(print).__code__, lean(print, print).__code__)
_timers: "weakref.WeakSet[_TimedStep]" = weakref.WeakSet()


def install() -> Callable[[], None]:
    """Returns a function that undoes it."""
    original = getattr(Optimizer, WRAPS_STEP)

    @functools.wraps(original)
    def wrap_step(self: Optimizer) -> None:
        original(self)
        if not is_under_dynamo():
            tally.idle[findings.name_of(type(self))] = None
            _add_timer(type(self))

    for cls, _ in own_steps(Optimizer):
        _add_timer(cls)
    setattr(Optimizer, WRAPS_STEP, wrap_step)
    undo = contextlib.ExitStack()
    undo.callback(_remove_timers)
    undo.callback(setattr, Optimizer, WRAPS_STEP, original)
    return undo.close


def record_part_of_step(optimizer: Optimizer, started: float) -> None:
    """For one parameter's step in the backward pass. Only `step()` counts as a call."""
    if _timers:  # which there are while the patch is on
        tally.record(findings.name_of(type(optimizer)), *_place(optimizer, []), started, calls=0)


def _add_timer(cls: type[Optimizer]) -> None:
    if guests.counts_itself(cls.step):
        return
    # torch.compile puts a decorator of its own around the wrapper of LBFGS.
    for cell in _cells(inspect.unwrap(cls.step, stop=_is_wrapper)):
        cell.cell_contents = _TimedStep(cell)


def _remove_timers() -> None:
    for timer in list(_timers):
        timer.remove()


def _is_wrapper(step: Any) -> bool:
    return getattr(step, "__code__", None) in _WRAPPERS


def _cells(step: Any) -> Iterator[CellType]:
    """Where torch's wrapper, and ours around that, keep the functions that they call."""
    if not _is_wrapper(step):
        return
    for cell in step.__closure__:
        if cell.cell_contents is step.__wrapped__:
            yield cell
        else:
            yield from _cells(cell.cell_contents)


class _TimedStep:
    def __init__(self, cell: CellType) -> None:
        self._cell, self._step = cell, cell.cell_contents
        code = getattr(inspect.unwrap(self._step), "__code__", None)
        self._closure_is_first = code is not None and code.co_varnames[: code.co_argcount][1:2] == ("closure",)
        self._steps_others = False
        _timers.add(self)

    def remove(self) -> None:
        self._cell.cell_contents = self._step
        _timers.discard(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self._step,), 0)

    def __repr__(self) -> str:
        return repr(self._step)

    def __call__(self, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        if is_under_dynamo():
            tally.warn_if_rounding_is_idle(optimizer)
            return self._step(optimizer, *args, **kwargs)
        closures = Stopwatch()
        if callable(kwargs.get("closure")):
            kwargs["closure"] = closures.timed(kwargs["closure"])
        elif self._closure_is_first and args and callable(args[0]):
            args = (closures.timed(args[0]), *args[1:])

        thread, parts = tally.thread, list[tally.Entry]()
        steps_before, outer_parts = thread.steps, thread.parts
        started = tally.begin_step(optimizer, may_sample=not self._steps_others)
        try:
            thread.parts = parts
            result = self._step(optimizer, *args, **kwargs)
        finally:
            thread.parts = outer_parts
        self._steps_others = thread.steps != steps_before
        if self._steps_others:  # or its parent's step, and those are counted
            tally.idle.pop(started.subject.name, None)
        else:
            tally.end_step(started, *_place(optimizer, parts), less=closures.seconds)
        return result


def _place(optimizer: Optimizer, parts: list[tally.Entry]) -> tuple[str, str]:
    """The kernel that took a step, or the reason why none did."""
    if parts:
        return parts[-1].kernel, parts[-1].reason
    if findings.is_goptims(type(optimizer)):
        first = next(findings.params_of(optimizer), None)
        if first is None or getattr(optimizer, "_warned", True) or loader.obstacle():  # it warns of torch's code
            return "goptim's own class: see goptim.explain()", ""
        return tally.kernel_for(first), ""
    if isinstance(optimizer, tuple(guests.PATCHED)):
        return "", "its own step does not call that of its parent class"
    return "", "goptim does not patch this class"
