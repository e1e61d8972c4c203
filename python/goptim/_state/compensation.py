"""What a 16-bit weight's rounding dropped, which compensated rounding keeps beside it."""

import torch
from torch import Tensor

from .._runtime.rules import COMPENSATION
from .._runtime.tensors import NARROW_DTYPES, as_real, is_dtensor, zeroed
from .floats import State
from .settings import Settings


def is_compensated(param: Tensor, settings: Settings) -> bool:
    return settings.rounding == "compensated" and param.dtype.to_real() in NARROW_DTYPES


def conform(state: State, param: Tensor, settings: Settings) -> None:
    if not is_compensated(param, settings):
        state.pop(COMPENSATION, None)
    elif COMPENSATION not in state:
        state[COMPENSATION] = _zeros(as_real(param.detach()))
    elif not is_dtensor(param):
        state[COMPENSATION] = as_residuals(state[COMPENSATION])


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
