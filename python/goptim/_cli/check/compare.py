"""Whether a stored value is a correct rounding of a float64 one."""

import ctypes
import hashlib
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_FEWEST_FOR_A_BIAS = 1000

Check = Callable[[bool], list[Tensor]]
"""Runs kernels and returns what they wrote. Given True, it also compares that with the reference."""


class MismatchError(Exception):
    """A kernel disagrees with the reference."""


def widened(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().to(torch.float64, copy=True)


def digest(tensors: Iterable[Tensor]) -> bytes:
    hashed = hashlib.sha256()
    for tensor in tensors:
        dense = tensor.detach().cpu().contiguous()
        hashed.update(ctypes.string_at(dense.data_ptr(), dense.nbytes))
    return hashed.digest()


def _spacing(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The distance between the two values of the dtype that enclose each value."""
    binade = values.abs().log2().floor().exp2()
    if dtype == torch.int8:  # three bits of mantissa, and zero far below the largest value
        return (binade / 8).maximum(values.abs().max() * 2**-15)
    info = torch.finfo(dtype)
    return binade.clamp(min=info.tiny) * info.eps


def require_rounding(
    what: str, got: Tensor, want: Tensor, dtype: torch.dtype, *, slack: float, stochastic: bool = False
) -> None:
    """`slack` allows for the kernel's arithmetic: it is absolute near zero, and relative above 1."""
    spacing, error = _spacing(want, dtype), got - want
    wrong = ~(error.abs() <= spacing * (1 if stochastic else 0.5) + slack * (1 + want.abs()))
    if wrong.any():
        raise MismatchError(f"{what} holds {got[wrong][0]:.9g} where the reference has {want[wrong][0]:.9g}")
    if stochastic:
        # Any fixed rule has a bias of about 1/4 on one side of the midpoint. Chance gives about 1/100.
        past_midpoint = (want.abs() / spacing).frac() > 0.5
        for side in (past_midpoint, ~past_midpoint):
            errors = (error * want.sign() / spacing)[side & (spacing > 10 * slack)]
            # A slot that copies the gradient has nothing to round, and so nothing past the midpoint.
            if len(errors) >= _FEWEST_FOR_A_BIAS and errors.mean().abs() >= 0.1:
                raise MismatchError(f"{what} is rounded with a bias of {errors.mean():.2f} of its spacing")
