"""The rules of the kernels, as their Go declarations describe them."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from . import programs_gen
from .rules_gen import DECLARED

COUNTER = "step"
COMPENSATION = "compensation"

# Where each tensor goes among goptim_update's pointers, counted from `compensation`.
_COMPENSATION_FIELD, _COUNTER_FIELD, _FIRST_SLOT_FIELD, _FIRST_SCALE_FIELD, _FIRST_SCALAR_FIELD = 0, 1, 2, 6, 10


class Value(NamedTuple):
    """A hyperparameter."""

    name: str
    default: float
    flag: bool
    low: float
    high: float
    low_open: bool
    high_open: bool
    want: str  # the range, in words

    def allows(self, number: float) -> bool:
        above = number > self.low if self.low_open else number >= self.low
        below = number < self.high if self.high_open else number <= self.high
        return above and below


class Slot(NamedTuple):
    """State with one element for each of the weight's."""

    name: str
    quantity: str  # "first" is safe to round toward zero, "second" is safe to round up, and "plain" is neither
    start: float | str  # a number, "weight", or the name of a hyperparameter
    wide: bool  # never narrower than float32
    reduced: int  # unless 0, the weight's dimension along which it has only one element
    squeezed: bool = False  # whether its shape leaves that dimension out

    def shape(self, weight: Sequence[int]) -> tuple[int, ...]:
        sizes = list(weight)
        if self.reduced:
            dimension = len(sizes) + self.reduced
            sizes[dimension : dimension + 1] = [] if self.squeezed else [1]
        return tuple(sizes)

    @property
    def scale_key(self) -> str:
        """Where a block-quantised format keeps its scales."""
        return f"{self.name}_scale"


class Scalar(NamedTuple):
    """State with one element."""

    name: str
    start: float | str  # a number, or the name of a hyperparameter
    output: bool = False  # a step stores it but never reads it


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    name: str
    code: int  # goptim_rule
    counter: bool
    int8: bool
    lazy: bool
    private: bool
    partial: bool  # its kernel is only the first stage of a step
    reduces: bool  # it takes sums over the whole tensor
    values: tuple[Value, ...]
    slots: tuple[Slot, ...]
    scalars: tuple[Scalar, ...]
    slot_names: tuple[str, ...]
    keys: tuple[str, ...]  # of the state that torch's path steps
    fields: tuple[tuple[str, int], ...]  # every key that a kernel may read, the usual ones first, with its place

    @property
    def element_wise(self) -> bool:
        """If not, it needs whole tensors, and its kernels need them on the CPU."""
        return not (self.partial or self.reduces)

    def listed(self, given: Mapping[str, Any]) -> list[Any]:
        """The hyperparameters in the library's order. A flag that is absent is off."""
        return [bool(given.get(name)) if is_flag else given[name] for name, is_flag in self._value_names]

    @functools.cached_property
    def _value_names(self) -> list[tuple[str, bool]]:
        return [(value.name, value.flag) for value in self.values]


REPORT_FIELDS = tuple((f"\0report {index}", _FIRST_SCALAR_FIELD + index) for index in range(programs_gen.MAX_REPORTS))
"""Where a program leaves the numbers that it reports. No slot can have such a key."""


def of_program(name: str, slots: Sequence[Slot], *, counter: bool) -> Rule:
    """A rule that is recorded at run time, and takes no sums."""
    abilities = {"counter": counter, "int8": True, "lazy": True, "private": True, "partial": False, "reduces": False}
    state = {"slots": [slot._asdict() for slot in slots], "scalars": ()}
    return _rule(name, {"code": programs_gen.RULE, "values": (), **abilities, **state})


@functools.cache
def needing_wholes(rule: Rule) -> Rule:
    return dataclasses.replace(rule, reduces=True, lazy=False)


def _rule(name: str, declared: dict[str, Any]) -> Rule:
    slots = tuple(Slot(**slot) for slot in declared["slots"])
    scalars = tuple(Scalar(**scalar) for scalar in declared["scalars"])
    fields = (
        *((slot.name, _FIRST_SLOT_FIELD + index) for index, slot in enumerate(slots)),
        *((scalar.name, _FIRST_SCALAR_FIELD + index) for index, scalar in enumerate(scalars)),
        (COUNTER, _COUNTER_FIELD),
        (COMPENSATION, _COMPENSATION_FIELD),
        *((slot.scale_key, _FIRST_SCALE_FIELD + index) for index, slot in enumerate(slots)),
    )
    keys = (*[COUNTER] * declared["counter"], *(slot.name for slot in slots), *(scalar.name for scalar in scalars))
    values = tuple(Value(**value) for value in declared["values"])
    parsed: dict[str, Any] = {"values": values, "slots": slots, "scalars": scalars, "keys": keys, "fields": fields}
    return Rule(name=name, slot_names=tuple(slot.name for slot in slots), **declared | parsed)


RULES = {name: _rule(name, declared) for name, declared in DECLARED.items()}
