"""What a 16-bit weight's rounding dropped, which compensated rounding keeps beside it."""

import torch
from torch import Tensor

from .._runtime.rules import COMPENSATION
from .._runtime.tensors import NARROW_DTYPES, as_real, is_dtensor, zeroed
from .floats import State, are_whole_within, beyond_repair
from .pieces import Values
from .settings import Settings

_STORED_DTYPES = (torch.int16, torch.uint8)


def is_compensated(param: Tensor, settings: Settings) -> bool:
    return settings.options.rounding == "compensated" and param.dtype.to_real() in NARROW_DTYPES


def is_held(state: State) -> bool:
    """One in any other dtype is the program's own."""
    return getattr(state.get(COMPENSATION), "dtype", None) in _STORED_DTYPES


def conform(state: State, param: Tensor, settings: Settings) -> None:
    if not is_compensated(param, settings):
        if is_held(state):
            del state[COMPENSATION]
    elif state.get(COMPENSATION) is None:
        state[COMPENSATION] = _zeros(as_real(param.detach()))
    else:
        stored = _as_integers(state[COMPENSATION], param)
        state[COMPENSATION] = stored if is_dtensor(param) else as_residuals(stored)


def _as_integers(stored: object, param: Tensor) -> Tensor:
    """Undoes a cast, such as that of torch's loader. A 16-bit float keeps the leading bits, which are what matters."""
    if not isinstance(stored, Tensor):
        raise beyond_repair(f"{COMPENSATION} is a {type(stored).__name__}, not a tensor")
    if stored.dtype in _STORED_DTYPES:
        return stored
    in_pairs = stored.dim() == param.dim() + param.is_complex() + 1
    dtype = torch.uint8 if in_pairs else torch.int16
    limits = torch.iinfo(dtype)
    if not are_whole_within(stored, limits.min, limits.max + 1):  # the largest may have been rounded up
        raise beyond_repair(f"{COMPENSATION} is {stored.dtype}, and does not hold the integers that were saved")
    return Values.of(stored).to(dtype, lambda piece: piece.float().clamp(max=limits.max))


def _zeros(weight: Tensor) -> Tensor:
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
