"""Counts what ran where under `patch`, for the summary that `run` prints."""

import functools
import os
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime import library


class Entry(NamedTuple):
    what: str  # an optimizer's class, or a function
    kernel: str  # an instruction set or "metal", if one ran it
    reason: str  # otherwise, why none did


_MOST_ENTRIES = 64  # a reason may hold a number that changes with every step

counts: Counter[Entry] = Counter()


def record(what: str, kernel: str = "", reason: str = "") -> None:
    entry = Entry(what, kernel, reason)
    if reason and len(counts) >= _MOST_ENTRIES and entry not in counts:
        entry = Entry(what, "", "other reasons")
    counts[entry] += 1


def kernel_for(tensor: Tensor) -> str:
    """The name of the kernel that takes a tensor, given that one does."""
    if tensor.is_mps:
        return "metal"
    return "portable" if tensor.dtype.to_real() == torch.float64 else _isa()


_isa = functools.cache(library.isa)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=counts.clear)
