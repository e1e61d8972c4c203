"""Counts what ran where under `patch`, and for how long, for the summary.

    started = tally.clock()                   started = tally.begin_step(optimizer)
    ...                                       ...
    tally.record(what, kernel, "", started)   tally.end_step(started, kernel, "")

Name either the kernel that did the work, or the reason why the original code did.
"""

import dataclasses
import functools
import os
import threading
import time
import warnings
from collections import Counter, defaultdict
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from .._runtime import library
from .._runtime.tensors import NARROW_DTYPES
from .._runtime.torch_private import are_operators_watched, run_while_tracing
from . import findings, options, samples

CLIPPING, PRODUCTS, DROPOUT = "clipping", "widened products", "dropout"
SMALL_LOOP = "small-gradient loop"  # in place of a kernel's name
OVERFLOW = "GradScaler found an overflow"  # a reason: torch then skips the update, but still creates the state

_MOST_ENTRIES = 64  # a reason may hold a number that changes with every step
_SAMPLING_ALLOWANCE, _SAMPLING_SHARE = 0.02, 0.003  # seconds, and of the loop: what samples may cost together


class Entry(NamedTuple):
    what: str  # an optimizer's package and class, or other work
    kernel: str  # an instruction set, or whatever else of ours ran it
    reason: str  # otherwise, why nothing did


@dataclasses.dataclass(slots=True)
class Started:
    optimizer: Optimizer
    subject: findings.Subject
    weights: list[samples.Weights] | None  # if this step is sampled
    time: float


class Loop:
    """The training loop, which lasts from the first counted call to the last."""

    def __init__(self) -> None:
        self.start: float | None = None
        self.end = self.earlier = self.sampling = 0.0

    def seconds(self) -> float:
        return self.earlier + (0 if self.start is None else self.end - self.start)

    def pause(self) -> None:
        """Until the next counted call."""
        self.earlier, self.start = self.seconds(), None


class Thread(threading.local):
    """What a step that is timed from outside learns of the work within it."""

    steps = 0
    parts: list[Entry] | None = None  # a list while such a step runs


clock = time.perf_counter
counts: Counter[Entry] = Counter()
seconds: defaultdict[Entry, float] = defaultdict(float)
idle: dict[str, None] = {}
"""The classes of the optimizers that were made, less those that only step other optimizers."""

loop, thread = Loop(), Thread()
_warned: set[str] = set()


def record(what: str, kernel: str = "", reason: str = "", started: float | None = None, calls: int = 1) -> None:
    """`started` is the clock's reading before the work. With no `calls`, it is the rest of a call counted before."""
    entry = Entry(what, kernel, reason)
    if reason and len(counts) >= _MOST_ENTRIES and entry not in counts:
        entry = Entry(what, "", "other reasons")
    counts[entry] += calls
    if started is not None:
        loop.end = now = clock()
        seconds[entry] += now - started
        if loop.start is None:
            loop.start = started


def record_part(what: str, kernel: str = "", reason: str = "", started: float | None = None) -> None:
    """For an operation that an optimizer's own step may be calling. If one is, this says where that step ran."""
    if thread.parts is None:
        record(what, kernel, reason, started)
    else:
        thread.parts.append(Entry(what, kernel, reason))


def begin_step(optimizer: Optimizer, *, may_sample: bool = True) -> Started:
    """Call it before anything is written. A step that never ends is not counted."""
    subject, weights = findings.subject_of(optimizer), None
    if may_sample and subject.is_due() and _can_sample(subject.name):
        before = clock()
        weights = findings.before_step(optimizer)
        loop.sampling += clock() - before
    return Started(optimizer, subject, weights, clock())


def end_step(started: Started, kernel: str = "", reason: str = "", less: float = 0) -> None:
    """`less` is the time that went to a closure."""
    optimizer, subject, weights = started.optimizer, started.subject, started.weights
    record(subject.name, kernel, reason, started.time + less)
    thread.steps += 1
    if reason == OVERFLOW:
        return
    subject.steps += 1
    if weights is not None:
        findings.after_step(subject, optimizer, weights, on_kernels=not reason)
        loop.sampling += clock() - loop.end
    if reason:
        warn_if_rounding_is_idle(optimizer, reason)


def has_seen_an_optimizer() -> bool:
    """Whether this process has made or stepped one."""
    return bool(idle) or any(entry.what not in (CLIPPING, PRODUCTS, DROPOUT) for entry in dict(counts))


def _can_sample(name: str) -> bool:
    affordable = loop.sampling < _SAMPLING_ALLOWANCE + _SAMPLING_SHARE * loop.seconds()
    return (affordable or name not in findings.by_name) and not are_operators_watched()


def warn_if_rounding_is_idle(optimizer: Optimizer, reason: str = "torch.compile traced it") -> None:
    """For a step that is left alone. torch.compile can trace this."""
    if options.rounding() == "stochastic" and any(
        param.dtype in NARROW_DTYPES and param.requires_grad for param in findings.params_of(optimizer)
    ):
        _warn_once(type(optimizer), reason)


@run_while_tracing
def _warn_once(cls: type, reason: str) -> None:
    name = findings.name_of(cls)
    if name not in _warned and not findings.is_goptims(cls):
        _warned.add(name)
        message = f"goptim's stochastic rounding did nothing for {name}, whose step was left alone: {reason}"
        warnings.warn(message, stacklevel=2)


def kernel_for(tensor: Tensor) -> str:
    """The kernel that has just taken the tensor."""
    return "metal" if tensor.is_mps else _isa()


_isa = functools.cache(library.isa)


def clear() -> None:
    global loop
    loop = Loop()
    for table in (counts, seconds, idle, _warned, findings):
        table.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=clear)
