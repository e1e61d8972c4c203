"""The formats that keep a slot as floats, and what any format must offer."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._runtime.library import Entry, dtype_bits
from .._runtime.rules import Slot
from .._runtime.tensors import NARROW_DTYPES, Clear, as_real, local
from .pieces import Values
from .settings import Settings

State = dict[str, Any]

FLOAT16_MOMENTS = (
    "float16 moments are too coarse for small gradients, whose updates shrink (Adam's to about a third at 1e-4), and "
    "they overflow for large ones: keep them in float32 or bfloat16"
)


class StateError(RuntimeError):
    """A parameter's state cannot be brought into form."""


def beyond_repair(problem: str) -> StateError:
    return StateError(
        f"{problem}. Load the checkpoint as goptim saved it, not through torch's optimizer or a cast, or delete this "
        "parameter's state to start it again"
    )


def are_whole_within(numbers: Tensor, low: int, high: int) -> bool:
    """Whether a cast of integers in that range could have given them."""
    pieces = (piece.float() for _, piece in Values.of(numbers).pieces())
    return all(((piece == piece.round()) & (piece >= low) & (piece <= high)).all() for piece in pieces)


class Format:
    """A slot as one tensor of floats. A format that needs more than that overrides what differs."""

    needs_kernel = False
    """Whether only the CPU's kernels can step it."""

    block = 1
    """How many elements are stored together. A piece of a tensor, or a row that steps alone, holds whole blocks."""

    smallest = 0
    """It takes no tensor with fewer elements."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def takes(self, param: Tensor) -> bool:
        """If not, the parameter keeps the default format."""
        return True

    def why_not_taken(self, param: Tensor) -> str:
        """For `explain`: why a parameter that is large enough keeps the default format, if it does."""
        return ""

    def rounds_at_random(self, rounding: str) -> bool:
        return self.dtype in NARROW_DTYPES and rounding != "nearest"

    def advice(self, param: Tensor, settings: Settings) -> Iterator[str]:
        """For `explain`: what works, but what the manual advises against."""
        if self.dtype == torch.bfloat16 and settings.options.rounding == "nearest":
            yield 'bfloat16 moments rounded to nearest cannot decay slowly. Leave out rounding="nearest".'
        if self.dtype == torch.float16:
            yield "float16 moments underflow for small gradients and overflow for large ones. Prefer bfloat16 or int8."

    def hazard(self, slot: Slot, settings: Settings) -> str | None:
        """What can damage a run, and so gets a warning."""
        return FLOAT16_MOMENTS if self.dtype == torch.float16 and slot.quantity == "second" else None

    def expected(self, slot: Slot) -> tuple[Entry, ...]:
        return (Entry(slot.name, dtype_bits(self.dtype)),)

    def shard(self, state: State, slot: Slot) -> State:
        """This rank's part of its keys, as the kernels take them."""
        return {slot.name: local(state[slot.name])}

    def piece(self, state: State, slot: Slot, first: int, stop: int) -> State:
        """Views of its keys for a range of elements, which starts a block."""
        return {slot.name: state[slot.name].view(-1)[first:stop]}

    def extra_keys(self, slot: Slot) -> tuple[str, ...]:
        """What it adds to the state beside the slot's own key."""
        return ()

    def mend(self, state: State, slot: Slot, *, loading: bool) -> None:
        """Puts what it keeps beside the slot back in form, or raises if the slot cannot be decoded."""

    def zeros(self, slot: Slot, param: Tensor, clear: Clear) -> State:
        if self._stays_complex(param):
            return {slot.name: clear(torch.empty_like(param, dtype=self.dtype.to_complex()))}
        return {slot.name: clear(torch.empty_like(real_view(param), dtype=self.dtype))}

    def decoded(self, state: State, slot: Slot) -> Values:
        return Values.of(as_real(state[slot.name]))

    def encoded(self, values: Values, slot: Slot, param: Tensor) -> State:
        """The slot's keys, in new tensors."""
        stored = values.to(self.dtype, lambda piece: rounded(piece, self.dtype, slot))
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
