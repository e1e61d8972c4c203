"""Whether a stored value is a correct rounding of a float64 one."""

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class MismatchError(Exception):
    """A kernel disagrees with the reference."""


def widened(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().to(torch.float64, copy=True)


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
            bias = (error * want.sign() / spacing)[side & (spacing > 10 * slack)].mean()
            if not bias.abs() < 0.1:
                raise MismatchError(f"{what} is rounded with a bias of {bias:.2f} of its spacing")
