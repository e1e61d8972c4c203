"""Makes torch's own optimizer classes step on our kernels.

A step may be held by a subclass, a scheduler or a bound method, and torch wraps it for hooks only when it first
makes an instance. So the patch replaces the innermost function, inside the decorator that sets the grad mode. All
holders then see it, and hooks fire exactly when torch fires them.
"""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from types import CellType
from typing import Any

from torch.optim import Optimizer

from .._step.lean import lean
from . import guests, methods
from .methods import Step

_hooked_steps: weakref.WeakKeyDictionary[Step, Step] = weakref.WeakKeyDictionary()  # by our lean wrappers


def install() -> Callable[[], None]:
    """Returns a function that undoes it."""
    undo = contextlib.ExitStack()
    undo.callback(guests.PATCHED.clear)
    cells = {}  # by identity, since AdamW inherits its step
    for family in guests.FAMILIES:
        base: Any = _torch_class(family.name)
        cell = None if base is None else _innermost_cell(base.step)
        if cell is not None:
            guests.PATCHED[base] = family
            cells[id(cell)] = cell
            _make_lean(base, undo)
    for cell in cells.values():
        undo.callback(setattr, cell, "cell_contents", cell.cell_contents)
        cell.cell_contents = methods.innermost_step(cell.cell_contents)
    undo.callback(setattr, Optimizer, "zero_grad", Optimizer.zero_grad)
    setattr(Optimizer, "zero_grad", methods.lean_zero_grad(Optimizer.zero_grad))  # noqa: B010
    return undo.close


def _torch_class(name: str) -> type[Optimizer] | None:
    """Not by its public name, under which a program may have put another class."""
    torchs = (cls for cls in _subclasses(Optimizer) if cls.__module__.startswith("torch.optim"))
    return next((cls for cls in torchs if cls.__name__ == name), None)


def _subclasses(cls: type[Optimizer]) -> Iterator[type[Optimizer]]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _subclasses(subclass)


def _innermost_cell(step: Step) -> CellType | None:
    """Where the last decorator keeps torch's own function. None if another library has put its own step there."""
    inner = inspect.unwrap(step)
    decorator = inspect.unwrap(step, stop=lambda function: vars(function)["__wrapped__"] is inner)
    if decorator is inner or not inner.__module__.startswith("torch.optim"):
        return None
    return next((cell for cell in decorator.__closure__ or () if cell.cell_contents is inner), None)


def _make_lean(base: type[Optimizer], undo: contextlib.ExitStack) -> None:
    """Skips torch's wrapper for hooks and profilers while there are none, as our own classes do."""
    undo.callback(_restore_hooked_steps, base)
    setattr(base, "profile_hook_step", staticmethod(_lean_hook_step))  # noqa: B010  # mypy forbids the assignment
    undo.callback(delattr, base, "profile_hook_step")
    for cls, step in own_steps(base):
        if getattr(step, "__code__", None) is _hook_wrapper_code():
            setattr(cls, "step", _lean(vars(step)["__wrapped__"], step))  # noqa: B010


@functools.cache
def _hook_wrapper_code() -> object:
    return Optimizer.profile_hook_step(print).__code__


def _lean_hook_step(plain: Step) -> Step:
    return _lean(plain, Optimizer.profile_hook_step(plain))


def _lean(plain: Step, hooked: Step) -> Step:
    is_torchs = _innermost_cell(plain) and vars(plain)["__wrapped__"] is inspect.unwrap(plain)
    step = lean(methods.with_shortcut(plain) if is_torchs else plain, hooked)
    vars(step).update(vars(hooked))
    _hooked_steps[step] = hooked
    return step


def _restore_hooked_steps(base: type[Optimizer]) -> None:
    for cls, step in own_steps(base):
        if step in _hooked_steps:
            hooked = _hooked_steps.pop(step)
            vars(hooked).update(vars(step))  # torch marks the wrapper that it was given
            setattr(cls, "step", hooked)  # noqa: B010


def own_steps(cls: type[Optimizer]) -> Iterator[tuple[type[Optimizer], Step]]:
    """The class and those below it, wherever one defines a step."""
    return ((one, one.step) for one in _subclasses(cls) if inspect.isfunction(vars(one).get("step")))
