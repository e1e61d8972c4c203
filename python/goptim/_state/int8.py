"""The format that keeps a moment as 8-bit codes, with a scale for each block. docs/memory.md describes the layout."""

import torch
from torch import Tensor

from .._runtime.library import Expected, dtype_bits
from .._runtime.rules import Slot
from .._runtime.tensors import is_dtensor, zeroed
from .floats import Format, State, real_view

VERSION = 1
VERSION_KEY = "quant_version"
BLOCK = 128
SMALLEST_TENSOR = 4096  # smaller ones stay float32

_LEVEL_SHIFT = 20  # a level is the exponent and the top three mantissa bits of a float32
_LARGEST_LEVEL = 0x7F700000
_LARGEST_FIRST = (127 + 60) << 23  # 2**60 is below the root of a second moment that has saturated


class Int8Format(Format):
    needs_kernel = True

    def takes(self, param: Tensor) -> bool:
        return param.numel() >= SMALLEST_TENSOR

    def refusal(self, param: Tensor) -> str | None:
        if is_dtensor(param):
            return "state_dtype=torch.int8 cannot be sharded: a distributed checkpoint would split its blocks"
        return None

    def rounds_at_random(self, rounding: str) -> bool:
        return True

    def expected(self, slot: Slot) -> tuple[Expected, ...]:
        return (
            Expected(slot.name, dtype_bits(torch.int8), dtype_bits(torch.float32), SMALLEST_TENSOR),
            Expected(VERSION_KEY, dtype_bits(torch.int64), 0, SMALLEST_TENSOR, VERSION),
        )

    def extra_keys(self, slot: Slot) -> tuple[str, ...]:
        return slot.scale_key, VERSION_KEY

    def check(self, state: State, slot: Slot) -> None:
        version, scales = state.get(VERSION_KEY), state.get(slot.scale_key)
        if version is None or scales is None:
            raise RuntimeError(f"{slot.name} is 8-bit, but its scales or its {VERSION_KEY} are missing")
        if int(version) != VERSION:
            raise RuntimeError(
                f"{slot.name} has 8-bit layout version {int(version)}; this goptim reads version {VERSION}"
            )
        count = blocks(state[slot.name].numel())
        if scales.dtype != torch.float32 or scales.shape != (count,):
            raise RuntimeError(f"{slot.scale_key} must be {count} float32 values")

    def zeros(self, slot: Slot, param: Tensor) -> State:
        real = real_view(param)
        codes = zeroed(torch.empty(*real.shape, 1, dtype=torch.int8, device=param.device))
        return _entries(slot, codes, zeroed(codes.new_empty(blocks(real.numel()), dtype=torch.float32)))

    def decoded(self, state: State, slot: Slot) -> Tensor:
        return decode(state[slot.name], state[slot.scale_key], signed=slot.quantity != "second")

    def encoded(self, values: Tensor, slot: Slot, param: Tensor) -> State:
        return _entries(slot, *encode(values, signed=slot.quantity != "second"))


def _entries(slot: Slot, codes: Tensor, scales: Tensor) -> State:
    return {slot.name: codes, slot.scale_key: scales, VERSION_KEY: torch.tensor(VERSION, device="cpu")}


def blocks(elements: int) -> int:
    return -(-elements // BLOCK)


def _in_blocks(tensor: Tensor) -> Tensor:
    return torch.nn.functional.pad(tensor.reshape(-1), (0, -tensor.numel() % BLOCK)).view(-1, BLOCK)


def _level_above(bits: Tensor) -> Tensor:
    return (bits + (1 << _LEVEL_SHIFT) - 1) >> _LEVEL_SHIFT


def _base_level(scales: Tensor, signed: bool) -> Tensor:
    return (_level_above(scales.view(torch.int32)) - (127 if signed else 255)).clamp_(min=0).view(-1, 1)


def encode(moment: Tensor, signed: bool) -> tuple[Tensor, Tensor]:
    """The codes and the scales. First moments are signed and round to nearest; second moments round up."""
    values = _in_blocks(moment.float())
    bits = values.abs().view(torch.int32).clamp_(max=_LARGEST_LEVEL)
    scales = bits.amax(dim=1).view(torch.float32)
    base = _base_level(scales, signed)
    if signed:
        nearest = (bits.clamp(max=_LARGEST_FIRST) + (1 << _LEVEL_SHIFT - 1)) >> _LEVEL_SHIFT
        codes = (nearest - base).clamp_(min=0) + 128 * values.signbit()
    else:
        codes = (_level_above(bits) - base).clamp_(min=1) * (bits != 0)
    return codes.view(-1)[: moment.numel()].to(torch.uint8).view(torch.int8).view(*moment.shape, 1), scales


def decode(codes: Tensor, scales: Tensor, signed: bool) -> Tensor:
    stored = _in_blocks(codes.view(torch.uint8)).int()
    levels = stored & 127 if signed else stored
    values = (((levels + _base_level(scales, signed)) << _LEVEL_SHIFT) * (levels != 0)).view(torch.float32)
    if signed:
        values = torch.where(stored >= 128, -values, values)
    return values.view(-1)[: codes.numel()].view(codes.shape[:-1]).clone()
