"""What the summary knows of each class of optimizer beyond its counts, from samples at steps 1, 2, 4, 8 and so on."""

import contextlib
import dataclasses
import numbers
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from .._runtime import signals, sizes
from .._runtime.torch_dispatch import without_torch_function
from . import options, replacements, samples


@contextlib.contextmanager
def _if_possible() -> Iterator[None]:
    """A program's optimizer may hold anything, and a look at it that fails must not fail its step.

    Signal handlers wait for its end, so that their errors get through.
    """
    with signals.held(), contextlib.suppress(Exception):
        yield


@dataclasses.dataclass
class Findings:
    state_bytes: int = 0  # the most that its instances held together
    steps_sampled: int = 0  # each sample stands for the steps since the last one
    steps_unmoved: float = 0
    tables: samples.Tables | None = None
    replacement: str | None = None
    is_goptims: bool = False
    is_lbfgs: bool = False

    def share_unmoved(self) -> float:
        return self.steps_unmoved / self.steps_sampled if self.steps_sampled else 0


class Subject:
    """A living optimizer. It is known by its id, since it need have no hash."""

    def __init__(self, optimizer: Optimizer) -> None:
        key, subjects = id(optimizer), _subjects
        self.optimizer = weakref.ref(optimizer, lambda _: subjects.pop(key, None))
        self.name = name_of(type(optimizer))
        self.kernels = ""  # those of its last patched step, if kernels took that
        self.quicker_alone = ""  # why its last step was left to its own code, if that was for speed
        self.has_our_formula = True  # unless a probe has found otherwise
        self.steps = self.last_sampled = self.state_bytes = 0

    def is_due(self) -> bool:
        return self.steps + 1 >= 2 * self.last_sampled


by_name: defaultdict[str, Findings] = defaultdict(Findings)
_subjects: dict[int, Subject] = {}


def subject_of(optimizer: Optimizer) -> Subject:
    return _subjects.get(id(optimizer)) or _subjects.setdefault(id(optimizer), Subject(optimizer))


def name_of(cls: type) -> str:
    """The shortest path by which a program can import the class."""
    parts = cls.__module__.split(".")
    for length in range(1, len(parts)):
        module = ".".join(parts[:length])
        if getattr(sys.modules.get(module), "__dict__", {}).get(cls.__name__) is cls:
            return f"{module}.{cls.__name__}"
    return f"{cls.__module__}.{cls.__name__}"


def is_goptims(cls: type) -> bool:
    return any(base.__module__.startswith("goptim.") for base in cls.__mro__)


def params_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return _params_in(_groups_of(optimizer))


def _groups_of(optimizer: Optimizer) -> Iterable[dict[str, Any]]:
    groups = getattr(optimizer, "param_groups", ())
    return groups if hasattr(groups, "__len__") else ()


def _params_in(groups: Iterable[dict[str, Any]]) -> Iterator[Tensor]:
    """It skips an iterator, which a look would use up."""
    for group in groups:
        params = group.get("params", ())
        if hasattr(params, "__len__"):
            yield from (param for param in params if isinstance(param, Tensor))


def before_step(optimizer: Optimizer) -> list[samples.Weights]:
    """A weight that stays put has lost its update only if it was to move, and is rounded to nearest."""
    own = is_goptims(type(optimizer))
    with _if_possible(), without_torch_function():
        groups = [
            group
            for group in _groups_of(optimizer)
            if not _is_zero(group.get("lr"))
            and (not own or group.get("rounding", getattr(optimizer, "rounding", "nearest")) == "nearest")
        ]
        return samples.narrow_weights(_params_in(groups))
    return []


def _is_zero(rate: object) -> bool:
    """A rate on a device is not read, since the host would wait."""
    return (isinstance(rate, numbers.Real) or (isinstance(rate, Tensor) and rate.is_cpu)) and not rate


def after_step(subject: Subject, optimizer: Optimizer, weights: list[samples.Weights], on_kernels: bool) -> None:
    findings, steps = by_name[subject.name], subject.steps - subject.last_sampled
    subject.last_sampled = subject.steps
    findings.is_goptims, findings.is_lbfgs = is_goptims(type(optimizer)), isinstance(optimizer, LBFGS)
    cured = on_kernels and options.rounding() == "stochastic" and not findings.is_goptims
    with _if_possible(), without_torch_function():
        unmoved = samples.share_unmoved(weights)
        if unmoved is not None and not cured:
            findings.steps_sampled += steps
            findings.steps_unmoved += steps * unmoved
        findings.tables = samples.idle_tables(params_of(optimizer))
    if not on_kernels and findings.replacement is None:
        findings.replacement = replacement_for(optimizer) if subject.has_our_formula else ""
    measure_states([subject])


def replacement_for(optimizer: Optimizer) -> str:
    with _if_possible():
        return replacements.advice(optimizer, _groups_of(optimizer))
    return ""


def measure_states(subjects: list[Subject] | None = None) -> None:
    """Of these optimizers, or of all that live and have stepped."""
    living = [subject for subject in list(_subjects.values()) if subject.steps]
    for subject in subjects or living:
        with _if_possible():
            subject.state_bytes = sizes.bytes_of(getattr(subject.optimizer(), "state", None))
    for name in {subject.name for subject in subjects or living}:
        held = sum(subject.state_bytes for subject in living if subject.name == name)
        by_name[name].state_bytes = max(by_name[name].state_bytes, held)


def clear() -> None:
    by_name.clear()
    _subjects.clear()
