"""Creates a parameter's state, and brings any state into the form that the options ask for."""

import torch
from torch import Tensor

from .._runtime.rules import COUNTER, Slot
from .._runtime.tensors import NARROW_DTYPES, Clear, as_real, local, outgrows_storage, zeroed
from .._runtime.torch_private import is_tracing, preserves_dtypes_on_load
from . import bitsandbytes, compensation, formats, int8
from .floats import State, StateError, real_view
from .pieces import Values
from .settings import Settings

_LAST_FLOAT32_COUNT = 2**24


def is_new(state: State, settings: Settings) -> bool:
    return all(state.get(key) is None for key in settings.rule.keys)


def conformed(
    state: State, param: Tensor, settings: Settings, *, loading: bool = False, clear: Clear = zeroed
) -> State:
    """A complete state for the next step. `state` and its tensors are not changed.

    Slots take `state_dtype` if it is set or they are being loaded, unless torch was told to preserve their dtypes.
    Otherwise any float dtype may stay, except that a step widens a slot that must have 32 bits.
    """
    rule, state = settings.rule, dict(state)
    if settings.offloads(param):
        state = {key: value.cpu() if isinstance(value, Tensor) else value for key, value in state.items()}
        param = _on_the_cpu(param, settings, new=not loading and is_new(state, settings))
    if not loading and is_new(state, settings):
        if bitsandbytes.is_theirs(state) and not settings.guest:
            raise StateError("its state is bitsandbytes', which only load_state_dict or the first step can translate")
        state |= _new(param, settings, clear)
    for key in rule.keys:
        if key not in state and not loading:
            raise StateError(
                f"its state has no {key!r}: is it from another optimizer, or from before an option such as amsgrad "
                "was set?"
            )
    if not settings.guest:
        _convert_slots(state, param, settings, loading)
        compensation.conform(state, param, settings)
        if not rule.counter and COUNTER not in state and _counts_for_noise(state, param, settings):
            state[COUNTER] = 0
    read = dict(settings.fields())
    for key in read.keys() & {COUNTER, *(scalar.name for scalar in rule.scalars)}:
        if key == COUNTER and key in state and settings.family.counter_is_int:
            state[key] = int(state[key])
        elif key in state and any(scalar.output for scalar in rule.scalars if scalar.name == key):
            state[key] = _output(state[key], param)
        elif key in state:
            state[key] = _scalar(state[key], param, settings)
    if COUNTER in read and not loading and has_full_counter(state):
        state[COUNTER] = state[COUNTER].double()
    return state


def _on_the_cpu(param: Tensor, settings: Settings, *, new: bool) -> Tensor:
    """What offloaded state is modelled on. It has the weight's values only if some slot starts from them."""
    if new and any(slot.start == "weight" for slot in settings.rule.slots):
        return param.detach().cpu()
    return torch.empty_like(param, device="cpu")


def _new(param: Tensor, settings: Settings, clear: Clear) -> State:
    rule = settings.rule
    state: State = {COUNTER: 0} if rule.counter else {}
    for scalar in rule.scalars:
        state[scalar.name] = _number(scalar.start, settings)
    for slot in rule.slots:
        state |= _new_slot(slot, param, settings, clear)
    return state


def _new_slot(slot: Slot, param: Tensor, settings: Settings, clear: Clear) -> State:
    wanted = formats.wanted(slot, param, settings)
    if slot.reduced:
        return {slot.name: zeroed(param.detach().new_empty(slot.shape(param.shape), dtype=wanted.dtype))}
    if slot.start == "weight":
        return wanted.encoded(Values.of(as_real(param.detach().resolve_conj())), slot, param)
    start = _number(slot.start, settings)
    if start == 0:
        return wanted.zeros(slot, param, clear)
    dtype = torch.float64 if wanted.dtype == torch.float64 else torch.float32
    starts = Values(real_view(param), lambda first, stop: local(param).new_full((stop - first,), start, dtype=dtype))
    return wanted.encoded(starts, slot, param)


def _number(start: float | str, settings: Settings) -> float:
    return float(settings.values()[start] if isinstance(start, str) else start)


def _convert_slots(state: State, param: Tensor, settings: Settings, loading: bool) -> None:
    takes_default = loading and not preserves_dtypes_on_load()
    stale: set[str] = set()
    needed: set[str] = set()
    for slot in settings.rule.slots:
        stored = state.get(slot.name)
        if stored is None and loading:
            continue
        if not isinstance(stored, Tensor):
            raise StateError(f"{slot.name} is a {type(stored).__name__}, not a tensor")
        if stored.is_sparse and loading:
            continue  # torch's sparse momentum, which the next gradient may keep so
        if stored.is_sparse:
            state[slot.name] = stored.to_dense()
        int8.restore_codes(state, slot, param)
        wanted = held = formats.of(state[slot.name])
        held.mend(state, slot, loading=loading)
        too_narrow = slot.wide and held.dtype in NARROW_DTYPES and not loading
        if takes_default or settings.options.state_dtype is not None or held.needs_kernel or too_narrow:
            wanted = formats.wanted(slot, param, settings)
        if wanted is not held:
            state |= wanted.encoded(held.decoded(state, slot), slot, param)
        stale.update(held.extra_keys(slot), [slot.scale_key])
        needed.update(wanted.extra_keys(slot))
    for key in stale - needed:
        state.pop(key, None)


def _counts_for_noise(state: State, param: Tensor, settings: Settings) -> bool:
    """Noise that was asked for keeps its count in the state. The default's is the optimizer's, so it adds no key."""
    rounding = "nearest" if settings.options.rounding == "auto" else settings.options.rounding
    if rounding == "stochastic" and param.dtype.to_real() in NARROW_DTYPES:
        return True
    stored = (state.get(slot.name) for slot in settings.rule.slots)
    return any(formats.of(tensor).rounds_at_random(rounding) for tensor in stored if tensor is not None)


def scalar_device(param: Tensor, settings: Settings) -> torch.device:
    """Counters and other scalars stay on the CPU, unless torch's path needs them beside the parameter."""
    on_device = settings.group.get("capturable") or (settings.group.get("fused") and not param.is_mps)
    return param.device if on_device else torch.device("cpu")


def _scalar(number: float | Tensor, param: Tensor, settings: Settings) -> Tensor:
    device = scalar_device(param, settings)
    if isinstance(number, Tensor):
        return number.to(device, torch.float32 if number.dtype in NARROW_DTYPES else None)
    wide = torch.get_default_dtype() == torch.float64 and not settings.group.get("fused")
    return torch.tensor(float(number), dtype=torch.float64 if wide else torch.float32, device=device)


def _output(number: float | Tensor, param: Tensor) -> Tensor:
    """A number that is computed from the weight stays beside it, so that the host need not wait to store it."""
    dtype = torch.float64 if param.dtype == torch.float64 else torch.float32
    return torch.as_tensor(local(number) if isinstance(number, Tensor) else number, dtype=dtype, device=param.device)


def has_full_counter(state: State) -> bool:
    """Whether it has a float32 counter on the CPU that can count no further."""
    counter = state.get(COUNTER)
    if type(counter) is not Tensor or not counter.is_cpu or is_tracing() or outgrows_storage(counter):
        return False
    return counter.dtype == torch.float32 and counter.numel() == 1 and counter.item() >= _LAST_FLOAT32_COUNT
