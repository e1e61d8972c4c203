"""The description of a rule that is a Python function. It is recorded on every step, so it can never go stale."""

import collections
import contextlib
import dataclasses
import itertools
import math
import numbers
from collections.abc import Callable, Hashable, Mapping
from types import MappingProxyType
from typing import Any, Literal

import torch
from torch import Tensor

from .._runtime import programs_gen as codes
from .._runtime import rules
from .._runtime.library import Row
from .._runtime.programs import FIRST_SLOT, GRAD, WEIGHT, Program
from .._runtime.rules import COUNTER, Rule
from .._runtime.tensors import NARROW_DTYPES, as_real, refuse_tracing
from .._state.options import NAMES
from .._state.settings import Family, Run, Settings, TorchBatch
from .._state.slots import is_new
from .placeholder import cannot_tell_apart, standing_for, unwrapped
from .slots import Slot, declared, start_key
from .tape import Tape, UnrecordableError

Slots = Mapping[str, Slot] | Callable[[Mapping[str, Any]], Mapping[str, Slot]]
Counter = Literal["state", "group"] | None
_Moment = tuple[float, bool]
"""How many steps a parameter has taken, and whether some of its slots are still unset."""


class Written(Family):
    """A subclass sets `update`, `slots` and `counter`, which mean what they do in `goptim.Optimizer`."""

    update: Callable[..., Tensor]
    slots: Slots = MappingProxyType({})
    counter: Counter = "state"

    option_keys = NAMES - {"bias_correction"}
    pairs = ()

    @property
    def progress_keys(self) -> tuple[str, ...]:  # type: ignore[override]
        return (COUNTER,) if self.counter == "group" else ()

    def progress(self, group: Mapping[str, Any]) -> dict[str, Any]:
        count = group.get(COUNTER)
        if count is None:
            count = torch.zeros((), device="cpu")
        if isinstance(count, Tensor) and count.dtype in NARROW_DTYPES:  # it would stop at 256 or 2,048
            count = count.float()
        return {COUNTER: count + 1}

    def slots_of(self, group: Mapping[str, Any]) -> Mapping[str, Slot]:
        return self.slots(MappingProxyType(group)) if callable(self.slots) else self.slots

    def rule(self, group: Mapping[str, Any]) -> Rule:
        return declared(self.name, self.slots_of(group), counter=self.counter == "state")

    def values(self, group: Mapping[str, Any]) -> dict[str, Any]:
        return {start_key(key): slot.start or 0.0 for key, slot in self.slots_of(group).items()}

    def refusal(self, param: Tensor) -> str | None:
        if self.counter and param.is_cuda and torch.cuda.is_current_stream_capturing():
            return f"{self.name} cannot be captured in a CUDA graph, which would repeat one step number for ever"
        return None

    def split(self, settings: Settings, rows: list[Row]) -> list[Run]:
        """Records the rule once for each step number, and for each shape or dtype if it asks for those."""
        if not rows:
            return []
        self._check_rate(settings.group)
        runs: list[Run] = []
        recorded: dict[_Moment, _Recordings] = {}
        start = 0
        for moment, alike in itertools.groupby(self._moments(settings, rows)):
            stop = start + len(list(alike))
            if moment not in recorded:
                recorded[moment] = _Recordings(self, settings, moment)
            runs += recorded[moment].runs(rows[start:stop])
            start = stop
        return runs

    def _check_rate(self, group: Mapping[str, Any]) -> None:
        """Any other number may be infinite on purpose, such as a bound."""
        rate = group.get("lr")
        if isinstance(rate, Tensor) and rate.is_cpu and rate.numel() == 1:
            rate = rate.item()
        if isinstance(rate, numbers.Real) and not math.isfinite(rate):
            raise ValueError(f"lr is {rate}, but must be finite")

    def _moments(self, settings: Settings, rows: list[Row]) -> list[_Moment]:
        if self.counter:
            refuse_tracing(f"{self.name}'s step number")
        if self.counter == "state":
            counts = [float(row.state.get(COUNTER, 0)) if row.state else 0.0 for row in rows]
            if len({id(row.weight) for row in rows}) < len(rows):  # a weight that is listed twice takes two steps
                visits: dict[int, itertools.count[int]] = collections.defaultdict(itertools.count)
                counts = [count + next(visits[id(row.weight)]) for count, row in zip(counts, rows, strict=True)]
        else:
            counts = [self._group_count(settings.group)] * len(rows)
        if any(slot.start is None for slot in self.slots_of(settings.group).values()):
            return [(count, is_new(row.state or {}, settings)) for count, row in zip(counts, rows, strict=True)]
        return list(zip(counts, itertools.repeat(False)))

    def _group_count(self, group: Mapping[str, Any]) -> float:
        count = float(group.get(COUNTER) or 0) if self.counter == "group" else 0.0
        if not 0 <= count < math.inf:
            raise ValueError(f"a group's {COUNTER} is {count}, but must be finite and at least 0")
        return count

    def results(
        self, weight: Tensor, grad: Tensor, slots: Mapping[str, Tensor], group: Mapping[str, Any], moment: _Moment
    ) -> list[Any]:
        """Calls `update`, and returns the new weight and then the new slots."""
        count, fresh = moment
        unset = [key for key, slot in self.slots_of(group).items() if slot.start is None] if fresh else ()
        state = {key: tensor for key, tensor in slots.items() if key not in unset}
        # The library refuses a count that is no whole number of steps, and names its parameter.
        step = int(count) + 1 if 0 <= count < math.inf else 1
        new_weight = self.update(weight, grad, state, MappingProxyType(group), step if self.counter else None)
        if not isinstance(new_weight, Tensor):
            raise TypeError(f"{self.name}.update must return the new weight, not {new_weight!r}")
        if state.keys() != slots.keys():
            raise ValueError(
                f"{self.name}.update left the keys {list(state)} in state, but the slots are {list(slots)}"
            )
        for key, value in state.items():
            if not isinstance(value, (Tensor, numbers.Real)):
                raise TypeError(f"{self.name}.update set state[{key!r}] to {value!r}, which is no tensor")
        return [new_weight, *(state[key] for key in slots)]

    def torch_step(self, batch: TorchBatch) -> None:
        keys = list(self.slots_of(batch.group))
        for index, (param, grad) in enumerate(zip(batch.params, batch.grads, strict=True)):
            counter = batch.state[COUNTER][index] if self.counter == "state" else None
            count = self._group_count(batch.group) if counter is None else float(counter)
            weight, slots = as_real(param), {key: as_real(batch.state[key][index]) for key in keys}
            # The gradient is a copy, which the rule may write.
            results = self.results(weight, as_real(grad).clone(), slots, batch.group, (count, batch.fresh))
            # A result may be another's target, as when a slot keeps the old weight.
            pairs = zip([weight, *slots.values()], results, strict=True)
            changes = [(target, torch.empty_like(target).copy_(new)) for target, new in pairs if new is not target]
            for target, new in changes:
                target.copy_(new)
            if counter is not None:
                counter.add_(1)


class _Recordings:
    """Those of one group at one moment."""

    def __init__(self, family: Written, settings: Settings, moment: _Moment) -> None:
        self._family, self._settings, self._moment = family, settings, moment
        self._asked: list[str] = []
        self._missed: set[str] = set()
        self._found: dict[Hashable, Settings] = {}

    def runs(self, rows: list[Row]) -> list[Run]:
        first = self._for(rows[0])
        runs = self._by_facts(rows) if self._asked else [(first, rows)]
        for name in self._missed:
            if any(hasattr(row.weight, name) for row in rows):
                raise cannot_tell_apart(f"{self._family.name}.update", f"reads a parameter's attribute {name!r}")
        return runs

    def _by_facts(self, rows: list[Row]) -> list[Run]:
        runs: list[Run] = []
        for row in rows:
            settings = self._for(row)
            if not runs or runs[-1][0] is not settings:
                runs.append((settings, []))
            runs[-1][1].append(row)
        return runs

    def _for(self, row: Row) -> Settings:
        if (found := self._found.get(self._key(row))) is None:
            tape = Tape(f"{self._family.name}.update", _shape(row), self._dtype(row))
            found = self._recorded(tape)
            self._missed |= tape.missed
            if not tape.asked.issubset(self._asked):
                self._asked = sorted({*self._asked, *tape.asked})  # the keys so far are shorter, and so match no more
            self._found[self._key(row)] = found
        return found

    def _key(self, row: Row) -> Hashable:
        facts = {"shape": _shape, "ndim": lambda row: len(_shape(row)), "dtype": self._dtype}
        return tuple(facts[fact](row) for fact in self._asked)

    def _dtype(self, row: Row) -> torch.dtype:
        """That of the arithmetic."""
        dtypes = (row.weight.dtype.to_real(), self._settings.options.state_dtype)
        return torch.float64 if torch.float64 in dtypes else torch.float32

    def _recorded(self, tape: Tape) -> Settings:
        settings, family, blank = self._settings, self._family, torch.empty((), device="meta")
        weight, grad = (standing_for(tape.load(tensor), blank) for tensor in (WEIGHT, GRAD))
        names = enumerate(settings.rule.slot_names, FIRST_SLOT)
        slots = {name: standing_for(tape.load(tensor), blank) for tensor, name in names}
        with contextlib.suppress(UnrecordableError):
            results = family.results(weight, grad, slots, settings.group, self._moment)
            values = [tape.value(unwrapped(result, tape)) for result in results]
            for tensor, value in zip([WEIGHT, *range(FIRST_SLOT, FIRST_SLOT + len(slots))], values, strict=True):
                tape.add(codes.STORE, value.index, number=tensor)
        program = Program(tape.instructions, tape.sums, "shape" in tape.asked, tape.obstacle)
        if not (tape.sums or tape.obstacle):
            return dataclasses.replace(settings, program=program)
        for option in ("lazy", "offload"):
            if getattr(settings.options, option):
                cause = tape.obstacle or f"{tape.name} takes a sum over the tensor"
                raise ValueError(f"{option}=True steps a tensor in parts, so it cannot work here: {cause}")
        return dataclasses.replace(settings, program=program, rule=rules.needing_wholes(settings.rule))


def _shape(row: Row) -> torch.Size:
    shape: torch.Size = row.weight.shape
    return torch.Size((*shape, 2)) if row.weight.is_complex() else shape
