"""The state that a rule declares, and the declaration that the step reads."""

import functools
import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from .._runtime import programs_gen as codes
from .._runtime import rules
from .._state.int8 import VERSION_KEY


@dataclass(frozen=True, kw_only=True)
class Slot:
    """A tensor of state, with one element for each of the weight's, in the `slots` of an `Optimizer`.

    Args:
        start: its value before the first step. "weight" is a copy of the weight, and implies `wide`. With None, the
            first step finds no such key in `state`, and must set it.
        squared: promises that it is never negative, as a mean of squares is. In 8 bits it then has twice the range.
        wide: keeps it in float32 or float64, whatever `state_dtype` says.

    Example:
        >>> import goptim
        >>> goptim.Slot(start=1.0, squared=True)
        Slot(start=1.0, squared=True, wide=False)
    """

    start: float | Literal["weight"] | None = 0.0
    squared: bool = False
    wide: bool = False

    def __post_init__(self) -> None:
        start = self.start
        if start is None or start == "weight":
            return
        if not (isinstance(start, numbers.Real) or hasattr(start, "__float__")) or not math.isfinite(float(start)):
            raise ValueError(f'Invalid start: {start!r}. Use a finite number, "weight" or None')
        if self.squared and float(start) < 0:
            raise ValueError(f"Invalid start: {start}. A squared slot is never negative")


def start_key(name: str) -> str:
    """The name under which a slot's start is a hyperparameter. It may follow a schedule, and the rule is cached."""
    return f"the start of {name}"


def declared(name: str, slots: Mapping[str, Slot], *, counter: bool) -> rules.Rule:
    """The rule before it is recorded, and so with no sums."""
    if not isinstance(slots, Mapping) or not all(isinstance(slot, Slot) for slot in slots.values()):
        raise TypeError(f"{name}.slots must give a dict of goptim.Slot, not {slots!r}")
    kinds = tuple((key, slot.squared, slot.wide, slot.start == "weight") for key, slot in slots.items())
    return _declared(name, kinds, counter)


@functools.cache
def _declared(name: str, kinds: tuple[tuple[str, bool, bool, bool], ...], counter: bool) -> rules.Rule:
    if len(kinds) > codes.MAX_SLOTS:
        raise ValueError(f"{name} has {len(kinds)} slots, but may have at most {codes.MAX_SLOTS}")
    slots = [
        rules.Slot(key, "second" if squared else "first", "weight" if copies else start_key(key), wide or copies, 0)
        for key, squared, wide, copies in kinds
    ]
    taken = {rules.COUNTER, rules.COMPENSATION, VERSION_KEY, *(slot.scale_key for slot in slots)}
    for slot in slots:
        if not isinstance(slot.name, str) or not slot.name.isprintable() or slot.name in taken:
            raise ValueError(f"{name} cannot call a slot {slot.name!r}: use a string other than {sorted(taken)}")
    return rules.of_program(name, slots, counter=counter)
