"""Which format each slot has, and which it should have."""

import functools

import torch
from torch import Tensor

from .._runtime.library import Expected, dtype_bits
from .._runtime.rules import Rule, Slot
from .._runtime.tensors import FLOAT_DTYPES, NARROW_DTYPES
from .floats import Format
from .int8 import Int8Format
from .settings import Settings

FORMATS = {dtype: Format(dtype) for dtype in FLOAT_DTYPES} | {torch.int8: Int8Format(torch.int8)}


def of(stored: Tensor) -> Format:
    dtype = stored.dtype.to_real()
    return FORMATS.get(dtype) or Format(dtype)


def wanted(slot: Slot, param: Tensor, settings: Settings) -> Format:
    """The format of a new slot, or of one that is loaded."""
    weights = param.dtype.to_real()
    asked = _asked(slot, settings.state_dtype)
    if asked is not None and asked.takes(param):
        return asked
    if settings.state_dtype is None and settings.moments_like_weight and weights in NARROW_DTYPES and not slot.wide:
        return FORMATS[weights]
    return FORMATS[torch.float64 if weights == torch.float64 else torch.float32]


def _asked(slot: Slot, state_dtype: torch.dtype | None) -> Format | None:
    if state_dtype is None or (slot.wide and state_dtype.itemsize < torch.float32.itemsize):
        return None
    return FORMATS[state_dtype]


@functools.cache
def expected(rule: Rule, state_dtype: torch.dtype | None) -> tuple[Expected, ...]:
    """What the state holds when `slots.conformed` would convert nothing."""
    entries: list[Expected] = []
    for slot in rule.slots:
        if state_dtype is None:
            entries.append(Expected(slot.name, dtype_bits(*FLOAT_DTYPES)))
        else:
            entries.extend((_asked(slot, state_dtype) or FORMATS[torch.float32]).expected(slot))
    return tuple(dict.fromkeys(entries))


@functools.cache
def expected_of_shards(rule: Rule, state_dtype: torch.dtype | None, taken: bool) -> tuple[Expected, ...]:
    """The whole tensor decides whether the format that was asked for is `taken`, and not the size of a shard."""
    return tuple(entry._replace(small_below=0) for entry in expected(rule, state_dtype if taken else torch.float32))
