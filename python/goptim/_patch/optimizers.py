"""Makes torch's own optimizer classes step on our kernels.

A step may be held by a subclass, a scheduler or a bound method, and torch wraps it for hooks only when it first
makes an instance. So the patch replaces the innermost function, inside the decorator that sets the grad mode. All
holders then see it, and hooks fire exactly when torch fires them.
"""

import contextlib
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.optim import Optimizer

from . import cells, guests, methods
from .methods import Step
from .originals import Code, module_of

_hooked_steps: weakref.WeakKeyDictionary[Step, Step] = weakref.WeakKeyDictionary()  # by our shortcuts


def install() -> Callable[[], None]:
    """Returns a function that undoes it."""
    undo = contextlib.ExitStack()
    undo.callback(guests.PATCHED.clear)
    # The shortcut skips torch's wrapper too, and so all that the wrapper calls.
    wrapper = [step for step in [Optimizer.profile_hook_step(print)] if _is_torchs(step)]
    for family in guests.FAMILIES:
        base: Any = _torch_class(family.name)
        original: Any = base and inspect.unwrap(base.step)
        if _is_torchs(original) and cells.replace(base.step, methods.innermost_step(original), undo):
            guests.PATCHED[base] = guests.Host(family, Code("torch.optim", original, *wrapper, cls=base))
            _add_shortcut(base, undo)
    if _is_torchs(inspect.unwrap(Optimizer.zero_grad)) and module_of(Optimizer.zero_grad).startswith("torch."):
        undo.callback(setattr, Optimizer, "zero_grad", Optimizer.zero_grad)
        setattr(Optimizer, "zero_grad", methods.lean_zero_grad(Optimizer.zero_grad))  # noqa: B010
    return undo.close


def _is_torchs(value: object) -> bool:
    return module_of(value).startswith("torch.optim")


def _torch_class(name: str) -> type[Optimizer] | None:
    """Not by its public name, under which a program may have put another class."""
    return next((cls for cls in _subclasses(Optimizer) if cls.__name__ == name and _is_torchs(cls)), None)


def _subclasses(cls: type[Optimizer]) -> Iterator[type[Optimizer]]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _subclasses(subclass)


def own_steps(cls: type[Optimizer]) -> Iterator[tuple[type[Optimizer], Step]]:
    """The class and those below it, wherever one defines a step."""
    return ((one, one.step) for one in _subclasses(cls) if inspect.isfunction(vars(one).get("step")))


def _add_shortcut(base: Any, undo: contextlib.ExitStack) -> None:
    """Now, or when torch wraps the step. A program's subclass gets none, since cloudpickle would save it."""

    def profile_hook_step(cls: Any, step: Step) -> Step:
        hooked: Step = super(base, cls).profile_hook_step(step)
        return _with_shortcut(base, hooked) if cls is base else hooked

    base.profile_hook_step = classmethod(profile_hook_step)
    undo.callback(delattr, base, "profile_hook_step")
    if getattr(vars(base).get("step"), "hooked", False):
        base.step = _with_shortcut(base, base.step)
    undo.callback(_remove_shortcut, base)


def _with_shortcut(base: type[Optimizer], hooked: Step) -> Step:
    decorated = getattr(hooked, "__wrapped__", None)
    has_no_other_wrapper = getattr(decorated, "__wrapped__", None) is inspect.unwrap(hooked)
    if not (has_no_other_wrapper and _is_torchs(hooked) and module_of(decorated).startswith("torch.")):
        return hooked
    step = methods.with_shortcut(hooked)
    vars(step).update(vars(hooked))
    # AdamW inherits its step. Under Adam's name cloudpickle would not find this one, and would save its code.
    step.__module__, step.__qualname__ = base.__module__, f"{base.__qualname__}.step"
    _hooked_steps[step] = hooked
    return step


def _remove_shortcut(base: Any) -> None:
    step = vars(base).get("step")
    if inspect.isfunction(step) and step in _hooked_steps:
        hooked = _hooked_steps.pop(step)
        vars(hooked).update(vars(step))  # torch marks the wrapper that it was given
        base.step = hooked
