"""Which format each slot has, and which it should have."""

import functools
import math

import torch
from torch import Tensor

from .._runtime import library
from .._runtime.library import Entry, Expected, dtype_bits
from .._runtime.rules import COMPENSATION, COUNTER, Rule, Slot
from .._runtime.tensors import FLOAT_DTYPES, NARROW_DTYPES, local
from .compensation import as_residuals
from .floats import Format, State
from .int8 import Int8Format
from .settings import Settings, may_add_counter

FORMATS = {dtype: Format(dtype) for dtype in FLOAT_DTYPES} | {torch.int8: Int8Format(torch.int8)}
BLOCK = math.lcm(*(one.block for one in FORMATS.values()))
"""A tensor that is cut at multiples of this keeps whole blocks in any format."""


def of(stored: Tensor) -> Format:
    dtype = stored.dtype.to_real()
    return FORMATS.get(dtype) or Format(dtype)


def chosen(settings: Settings) -> Format:
    """The format that the options ask for. Some slots and some parameters do not take it."""
    return FORMATS[settings.options.state_dtype or torch.float32]


def wanted(slot: Slot, param: Tensor, settings: Settings) -> Format:
    """The format of a new slot, or of one that is loaded."""
    weights = param.dtype.to_real()
    asked = _asked(slot, settings.options.state_dtype)
    if asked is not None and asked.takes(param):
        return asked
    like_weight = settings.moments_like_weight and settings.options.state_dtype is None
    if like_weight and weights in NARROW_DTYPES and not slot.wide:
        return FORMATS[weights]
    return FORMATS[torch.float64 if weights == torch.float64 else torch.float32]


def _asked(slot: Slot, state_dtype: torch.dtype | None) -> Format | None:
    if state_dtype is None or (slot.wide and state_dtype.itemsize < torch.float32.itemsize):
        return None
    return FORMATS[state_dtype]


def shards(state: State, settings: Settings) -> State:
    """A copy of the state with this rank's part of each tensor, as the kernels take it."""
    state = dict(state)
    for slot in settings.rule.slots:
        if isinstance(state.get(slot.name), Tensor):
            state |= of(state[slot.name]).shard(state, slot)
    if settings.options.rounding == "compensated" and isinstance(state.get(COMPENSATION), Tensor):
        state[COMPENSATION] = as_residuals(local(state[COMPENSATION]))
    return state


def piece(state: State, settings: Settings, first: int, stop: int) -> State:
    """The state of a range of a plain weight's elements, in row-major order."""
    views = {COMPENSATION: state[COMPENSATION].view(-1)[first:stop]} if COMPENSATION in state else {}
    for slot in settings.rule.slots:
        views |= of(state[slot.name]).piece(state, slot, first, stop)
    return state | views


def expected(settings: Settings) -> Expected:
    """What the state holds when `slots.conformed` would change nothing."""
    options, group = settings.options, settings.group
    beside = bool(group.get("capturable") or group.get("fused"))
    form = (options.state_dtype, options.rounding, options.offload, settings.guest, settings.family.counter_is_int)
    return _expected(settings.rule, *form, beside)


@functools.cache
def _expected(
    rule: Rule,
    state_dtype: torch.dtype | None,
    rounding: str,
    offload: bool,
    guest: bool,
    int_counter: bool,
    beside: bool,
) -> Expected:
    wide = dtype_bits(torch.float32, torch.float64)
    entries = [Entry(scalar.name, wide, library.NUMBER) for scalar in rule.scalars]
    for slot in rule.slots:
        if state_dtype is None:
            entries.append(Entry(slot.name, wide if slot.wide else dtype_bits(*FLOAT_DTYPES)))
        else:
            entries.extend((_asked(slot, state_dtype) or FORMATS[torch.float32]).expected(slot))
    counter = Entry(COUNTER, wide | dtype_bits(torch.int32, torch.int64), library.NUMBER)
    if rule.counter:
        entries.append(counter._replace(flags=library.PYTHON_INT) if int_counter else counter)
    elif may_add_counter(state_dtype, rounding) and not guest:
        if_narrow = 0 if rounding == "stochastic" else library.OPTIONAL
        entries.append(counter._replace(flags=counter.flags | library.IF_NARROW | if_narrow))
        entries.append(counter._replace(flags=counter.flags | library.IF_WIDE | library.OPTIONAL))
    if rounding == "compensated":
        entries.append(Entry(COMPENSATION, dtype_bits(torch.int16), library.IF_NARROW))
        entries.append(Entry(COMPENSATION, 0, library.IF_WIDE | library.OPTIONAL))
    elif not guest:
        entries.append(Entry(COMPENSATION, 0, library.OPTIONAL))  # one from an earlier mode must go
    smallest = FORMATS[state_dtype or torch.float32].smallest
    return Expected(tuple(dict.fromkeys(entries)), smallest, offload, beside)
