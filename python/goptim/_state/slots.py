"""Creates a parameter's state, and brings any state into the form that the options ask for."""

from typing import Any

import torch
from torch import Tensor

from .._runtime.tensors import as_real, is_dtensor, zeroed
from . import int8 as _quant
from .settings import NARROW_DTYPES, Settings

State = dict[str, Any]

COMPENSATION = "compensation"


def row_keys(settings: Settings) -> tuple[str, ...]:
    """The keys of the tensors that follow the gradient in a native row. The empty key stands for none."""
    moments = (*settings.rule.moments, "")[:3]
    compensation = COMPENSATION if settings.rounding == "compensated" else ""
    return ("step", *moments, compensation, *(key and _quant.scale_key(key) for key in moments))


def moment_dtype(param: Tensor, settings: Settings) -> torch.dtype:
    """The dtype of a moment's real numbers."""
    dtype = settings.state_dtype
    if dtype is None and settings.moments_like_weight:
        return param.dtype.to_real()
    if dtype is None or (dtype == torch.int8 and param.numel() < _quant.SMALLEST_TENSOR):
        return torch.float64 if param.dtype.to_real() == torch.float64 else torch.float32
    return dtype


def is_compensated(param: Tensor, settings: Settings) -> bool:
    return settings.rounding == "compensated" and param.dtype.to_real() in NARROW_DTYPES


def has_requested_format(state: State, param: Tensor, settings: Settings) -> bool:
    """A quick test that `conformed` would convert no moment."""
    dtype = moment_dtype(param, settings)
    if dtype == torch.int8 and int(state.get(_quant.VERSION_KEY, 0)) != _quant.VERSION:
        return False
    return all(getattr(state.get(key), "dtype", None) == dtype for key in settings.rule.moments)


def counter_device(param: Tensor, settings: Settings) -> torch.device:
    """Counters stay on the CPU, unless torch's path needs them beside the parameter."""
    on_device = settings.group.get("capturable") or (settings.group.get("fused") and param.is_cuda)
    return param.device if on_device else torch.device("cpu")


def conformed(state: State, param: Tensor, settings: Settings, *, loading: bool = False) -> State:
    """A complete state for the next step. `state` and its tensors are not changed.

    Moments take `state_dtype` if it is set or they are being loaded; otherwise any float dtype may stay.
    """
    dtype = moment_dtype(param, settings)
    if settings.state_dtype == torch.int8 and is_dtensor(param):
        raise RuntimeError("state_dtype=torch.int8 cannot be sharded: a distributed checkpoint would split its blocks")
    state = dict(state)
    keys = settings.rule.moments
    if not loading and not any(key in state for key in ("step", *keys)):
        state["step"] = 0
        for key in keys:
            state |= _zero_moment(key, param, dtype)
    for key in ("step", *keys):
        if key not in state and not loading:
            raise RuntimeError(
                f"its state has no {key!r}: is it from another optimizer, or from before amsgrad was set?"
            )
    if "step" in state:
        state["step"] = _counter(state["step"], param, settings)
    _convert_moments(state, param, settings, dtype if loading or settings.state_dtype is not None else None)
    if not is_compensated(param, settings):
        state.pop(COMPENSATION, None)
    elif COMPENSATION not in state:
        state[COMPENSATION] = _zero_compensation(as_real(param.detach()))
    elif not is_dtensor(param):
        state[COMPENSATION] = as_residuals(state[COMPENSATION])
    return state


def _zero_compensation(weight: Tensor) -> Tensor:
    if not is_dtensor(weight):
        return zeroed(torch.empty_like(weight, dtype=torch.int16))
    # Collectives have no int16, and gathering a full checkpoint needs them.
    pairs = weight.unsqueeze(-1).expand(*weight.shape, 2)
    return torch.zeros_like(pairs, dtype=torch.uint8, memory_format=torch.contiguous_format)


def as_residuals(compensation: Tensor) -> Tensor:
    """Views the pairs of bytes that a sharded weight keeps as the int16 values that they are."""
    if compensation.dtype == torch.uint8 and compensation.shape[-1:] == (2,):
        return compensation.view(torch.int16).squeeze(-1)
    return compensation


def loaded(saved: State, param: Tensor, settings: Settings) -> State:
    """A checkpoint's state for one parameter, on its device, and sharing no memory with the checkpoint."""
    state = conformed(saved, param, settings, loading=True)
    for key, value in state.items():
        if isinstance(value, Tensor):
            device = value.device if key in ("step", _quant.VERSION_KEY) else param.device
            state[key] = value.detach().to(device, copy=value is saved.get(key) or key == COMPENSATION)
    return state


def _counter(step: float | Tensor, param: Tensor, settings: Settings) -> Tensor:
    device = counter_device(param, settings)
    if isinstance(step, Tensor):
        return step.to(device, torch.float32 if step.dtype in NARROW_DTYPES else None)
    wide = torch.get_default_dtype() == torch.float64 and not settings.group.get("fused")
    return torch.tensor(float(step), dtype=torch.float64 if wide else torch.float32, device=device)


def _stays_complex(param: Tensor, dtype: torch.dtype) -> bool:
    """Narrower moments of a complex weight are pairs of reals, in a last dimension of 2."""
    return param.is_complex() and dtype in (torch.float32, torch.float64)


def _zero_moment(key: str, param: Tensor, dtype: torch.dtype) -> State:
    if _stays_complex(param, dtype):
        return {key: zeroed(torch.empty_like(param, dtype=dtype.to_complex()))}
    real = as_real(param.detach().conj() if param.is_conj() else param.detach())
    if dtype != torch.int8:
        return {key: zeroed(torch.empty_like(real, dtype=dtype))}
    codes = zeroed(torch.empty(*real.shape, 1, dtype=dtype, device=param.device))
    return _quantised(key, codes, zeroed(codes.new_empty(_quant.blocks(real.numel()), dtype=torch.float32)))


def _quantised(key: str, codes: Tensor, scales: Tensor) -> State:
    return {key: codes, _quant.scale_key(key): scales, _quant.VERSION_KEY: torch.tensor(_quant.VERSION, device="cpu")}


def _convert_moments(state: State, param: Tensor, settings: Settings, requested: torch.dtype | None) -> None:
    for key in settings.rule.moments:
        if key not in state:
            continue
        moment, signed = state[key], key == "exp_avg"
        if not isinstance(moment, Tensor):
            raise RuntimeError(f"{key} is a {type(moment).__name__}, not a tensor")
        dtype = requested or moment.dtype.to_real()
        if moment.dtype == torch.int8:
            _check_quantised(state, key)
            dtype = moment_dtype(param, settings)
        if moment.dtype.to_real() == dtype:
            continue
        if moment.dtype == torch.int8:
            moment = _quant.decode(moment, state.pop(_quant.scale_key(key)), signed)
        if dtype == torch.int8:
            state |= _quantised(key, *_quant.encode(as_real(moment), signed))
        else:
            moment = rounded(as_real(moment), dtype, signed)
            state[key] = torch.view_as_complex(moment) if _stays_complex(param, dtype) else moment
    if not any(_quant.scale_key(key) in state for key in settings.rule.moments):
        state.pop(_quant.VERSION_KEY, None)


def _check_quantised(state: State, key: str) -> None:
    version, scales = state.get(_quant.VERSION_KEY), state.get(_quant.scale_key(key))
    if version is None or scales is None:
        raise RuntimeError(f"{key} is 8-bit, but its scales or its {_quant.VERSION_KEY} are missing")
    if int(version) != _quant.VERSION:
        raise RuntimeError(f"{key} has 8-bit layout version {int(version)}; this goptim reads version {_quant.VERSION}")
    if scales.dtype != torch.float32 or scales.shape != (blocks := _quant.blocks(state[key].numel()),):
        raise RuntimeError(f"{_quant.scale_key(key)} must be {blocks} float32 values")


def rounded(moment: Tensor, dtype: torch.dtype, signed: bool) -> Tensor:
    """Casts a moment as the kernels do: among the subnormals, first moments go toward zero and second ones up."""
    info = torch.finfo(dtype)
    if info.bits < torch.finfo(moment.dtype).bits or (dtype == torch.float16 and moment.dtype == torch.bfloat16):
        units = moment / info.tiny / info.eps  # in two steps, since their product may be flushed to zero
        directed = (units.trunc() if signed else units.ceil()) * info.eps * info.tiny
        moment = torch.where(moment.abs() < info.tiny, directed, moment)
    return moment.to(dtype)
