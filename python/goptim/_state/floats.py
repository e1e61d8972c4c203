"""The formats that keep a slot as floats, and what any format must offer."""

from typing import Any

import torch
from torch import Tensor

from .._runtime.library import Expected, dtype_bits
from .._runtime.rules import Slot
from .._runtime.tensors import NARROW_DTYPES, as_real, local, zeroed

State = dict[str, Any]


def beyond_repair(problem: str) -> RuntimeError:
    return RuntimeError(
        f"{problem}. Load the checkpoint as goptim saved it, not through torch's optimizer or a cast, or delete this "
        "parameter's state to start it again"
    )


def are_whole_within(numbers: Tensor, low: int, high: int) -> bool:
    """Whether a cast of integers in that range could have given them."""
    values = local(numbers).float()
    return bool(((values == values.round()) & (values >= low) & (values <= high)).all())


class Format:
    """A slot as one tensor of floats. A format that needs more than that overrides what differs."""

    needs_kernel = False
    """Whether only the CPU's kernels can step it."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def takes(self, param: Tensor) -> bool:
        """If not, the parameter keeps the default format."""
        return True

    def rounds_at_random(self, rounding: str) -> bool:
        return self.dtype in NARROW_DTYPES and rounding != "nearest"

    def expected(self, slot: Slot) -> tuple[Expected, ...]:
        return (Expected(slot.name, dtype_bits(self.dtype)),)

    def extra_keys(self, slot: Slot) -> tuple[str, ...]:
        """What it adds to the state beside the slot's own key."""
        return ()

    def mend(self, state: State, slot: Slot, *, loading: bool) -> None:
        """Puts what it keeps beside the slot back in form, or raises if the slot cannot be decoded."""

    def zeros(self, slot: Slot, param: Tensor) -> State:
        if self._stays_complex(param):
            return {slot.name: zeroed(torch.empty_like(param, dtype=self.dtype.to_complex()))}
        return {slot.name: zeroed(torch.empty_like(real_view(param), dtype=self.dtype))}

    def decoded(self, state: State, slot: Slot) -> Tensor:
        return as_real(state[slot.name])

    def encoded(self, values: Tensor, slot: Slot, param: Tensor) -> State:
        stored = rounded(values, self.dtype, slot)
        return {slot.name: torch.view_as_complex(stored) if self._stays_complex(param) else stored}

    def _stays_complex(self, param: Tensor) -> bool:
        """Narrower slots of a complex weight are pairs of reals, in a last dimension of 2."""
        return param.is_complex() and self.dtype in (torch.float32, torch.float64)


def real_view(param: Tensor) -> Tensor:
    """The shape and the strides of a parameter's real numbers."""
    return as_real(param.detach().conj() if param.is_conj() else param.detach())


def rounded(values: Tensor, dtype: torch.dtype, slot: Slot) -> Tensor:
    """Casts a slot as the kernels do: among the subnormals, first moments go toward zero and second ones up."""
    info = torch.finfo(dtype)
    narrows = info.bits < torch.finfo(values.dtype).bits or (dtype == torch.float16 and values.dtype == torch.bfloat16)
    if narrows and slot.quantity != "plain":
        units = values / info.tiny / info.eps  # in two steps, since their product may be flushed to zero
        directed = (units.trunc() if slot.quantity == "first" else units.ceil()) * info.eps * info.tiny
        values = torch.where(values.abs() < info.tiny, directed, values)
    return values.to(dtype)
