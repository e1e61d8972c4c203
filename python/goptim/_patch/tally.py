"""Counts what ran where under `patch`, and for how long, for the summary.

    started = tally.clock()                   started = tally.begin_step(optimizer)
    ...                                       ...
    tally.record(what, kernel, "", started)   tally.end_step(started, kernel, "")

Name either the kernel that did the work, or the reason why the original code did.
"""

import functools
import os
import sys
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._runtime import library

CLIPPING, PRODUCTS, DROPOUT = "clipping", "widened products", "dropout"
SMALL_LOOP = "small-gradient loop"  # in place of a kernel's name


class Entry(NamedTuple):
    what: str  # an optimizer's package and class, or other work
    kernel: str  # an instruction set, or whatever else of ours ran it
    reason: str  # otherwise, why nothing did


class Started(NamedTuple):
    what: str
    time: float


_MOST_ENTRIES = 64  # a reason may hold a number that changes with every step

clock = time.perf_counter
counts: Counter[Entry] = Counter()
seconds: defaultdict[Entry, float] = defaultdict(float)
sources: list[Callable[[], Iterable[tuple[Entry, int, float]]]] = []
"""For work that is counted natively: each gives this process's calls and seconds so far."""

_names: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()


def record(what: str, kernel: str = "", reason: str = "", started: float | None = None, calls: int = 1) -> None:
    """`started` is the clock's reading before the work. With no `calls`, it is the rest of a call counted before."""
    entry = Entry(what, kernel, reason)
    if reason and len(counts) >= _MOST_ENTRIES and entry not in counts:
        entry = Entry(what, "", "other reasons")
    counts[entry] += calls
    if started is not None:
        seconds[entry] += clock() - started


def begin_step(optimizer: Optimizer) -> Started:
    """Call it after the closure and before anything is written. A step that never ends is not counted."""
    return Started(name_of(type(optimizer)), clock())


def end_step(started: Started, kernel: str = "", reason: str = "") -> None:
    record(started.what, kernel, reason, started.time)


def name_of(cls: type) -> str:
    """The shortest path by which a program can import the class."""
    if cls not in _names:
        parts = cls.__module__.split(".")
        modules = (".".join(parts[:length]) for length in range(1, len(parts)))
        exporting = (
            name for name in modules if getattr(sys.modules.get(name), "__dict__", {}).get(cls.__name__) is cls
        )
        _names[cls] = f"{next(exporting, cls.__module__)}.{cls.__qualname__}"
    return _names[cls]


def kernel_for(tensor: Tensor) -> str:
    """The name of the kernel that takes a tensor, given that one does."""
    if tensor.is_mps:
        return "metal"
    return "portable" if tensor.dtype.to_real() == torch.float64 else _isa()


_isa = functools.cache(library.isa)


def clear() -> None:
    counts.clear()
    seconds.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=clear)
