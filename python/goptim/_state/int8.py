"""The format that keeps a moment as 8-bit codes, with a scale for each block. docs/memory.md describes the layout."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .._runtime.library import FLAT, IF_LARGE, IF_SMALL, NUMBER, Entry, dtype_bits
from .._runtime.rules import Slot
from .._runtime.tensors import Clear, is_dtensor, local, sharded_like, zeroed
from .floats import Format, State, StateError, are_whole_within, beyond_repair, real_view
from .pieces import Values, flat
from .settings import Settings

VERSION = 1
VERSION_KEY = "quant_version"
BLOCK = 128
SMALLEST_TENSOR = 4096  # smaller ones stay float32

_NEVER_FORGET = ("amsgrad", "adagrad")  # the rules with a second moment that can only grow

_LEVEL_SHIFT = 20  # a level is the exponent and the top three mantissa bits of a float32
_LARGEST_LEVEL = 0x7F700000
_LARGEST_FIRST = (127 + 60) << 23  # 2**60 is below the root of a second moment that has saturated


class Int8Format(Format):
    needs_kernel = True
    block = BLOCK
    smallest = SMALLEST_TENSOR

    def takes(self, param: Tensor) -> bool:
        return param.numel() >= SMALLEST_TENSOR and not _splits_blocks(param)

    def rounds_at_random(self, rounding: str) -> bool:
        return True

    def why_not_taken(self, param: Tensor) -> str:
        if param.numel() < SMALLEST_TENSOR or self.takes(param):
            return ""
        return f"float32 moments: int8 needs shards of whole rows, each a multiple of {BLOCK} long"

    def advice(self, param: Tensor, settings: Settings) -> Iterator[str]:
        if not param.is_contiguous():
            yield "int8 moments are in row-major order, so a weight in another layout is copied twice in each step."
        if settings.group.get("amsgrad"):
            yield "with amsgrad, the maximum of an int8 moment runs high, so late updates are about a tenth smaller."

    def hazard(self, slot: Slot, settings: Settings) -> str | None:
        if settings.rule.name not in _NEVER_FORGET:
            return None
        return (
            f"with {settings.rule.name} and state_dtype=torch.int8, one outlying gradient slows the 127 weights that "
            "share its block for good, since the state never decays: use state_dtype=torch.bfloat16, or max_grad_norm"
        )

    def expected(self, slot: Slot) -> tuple[Entry, ...]:
        return (
            Entry(slot.name, dtype_bits(torch.float32), IF_SMALL),
            Entry(slot.name, dtype_bits(torch.int8), IF_LARGE),
            Entry(slot.scale_key, dtype_bits(torch.float32), IF_LARGE | FLAT),
            Entry(VERSION_KEY, dtype_bits(torch.int64), IF_LARGE | NUMBER, VERSION),
        )

    def shard(self, state: State, slot: Slot) -> State:
        scales = state.get(slot.scale_key)
        return super().shard(state, slot) | ({slot.scale_key: local(scales).view(-1)} if is_dtensor(scales) else {})

    def piece(self, state: State, slot: Slot, first: int, stop: int) -> State:
        scales = state[slot.scale_key][blocks(first) : blocks(stop)]
        return {slot.name: state[slot.name].view(-1, 1)[first:stop], slot.scale_key: scales}

    def extra_keys(self, slot: Slot) -> tuple[str, ...]:
        return slot.scale_key, VERSION_KEY

    def mend(self, state: State, slot: Slot, *, loading: bool) -> None:
        codes, version, scales = state[slot.name], state.get(VERSION_KEY), state.get(slot.scale_key)
        if version is None or not isinstance(scales, Tensor):
            raise beyond_repair(f"{slot.name} is 8-bit, but its scales ({slot.scale_key}) or {VERSION_KEY} are missing")
        if int(version) != VERSION:
            raise StateError(
                f"{slot.name} has 8-bit layout version {int(version)}; this goptim reads version {VERSION}"
            )
        if getattr(version, "dtype", None) != torch.int64:
            state[VERSION_KEY] = _version()
        count = blocks(codes.numel())
        # A rounded scale may fall on another level, which would shift every value of its block.
        if scales.dtype not in (torch.float32, torch.float64) or scales.numel() != count:
            raise beyond_repair(f"{slot.scale_key} must be {count} float32 values, not {scales.numel()} {scales.dtype}")
        if loading and not (local(scales).isfinite() & (local(scales) >= 0)).all():
            raise beyond_repair(f"{slot.scale_key} has values that are negative or not finite")
        if not is_dtensor(scales) and scales.dim() != 1:  # from a sharded run
            scales = scales.flatten().clone()
        state[slot.scale_key] = scales.float()

    def zeros(self, slot: Slot, param: Tensor, clear: Clear) -> State:
        real = local(real_view(param))
        codes = clear(torch.empty(*real.shape, 1, dtype=torch.int8, device=real.device))
        return _entries(slot, param, codes, zeroed(codes.new_empty(blocks(real.numel()), dtype=torch.float32)))

    def decoded(self, state: State, slot: Slot) -> Values:
        codes, scales = local(state[slot.name]), local(state[slot.scale_key]).reshape(-1)

        def read(first: int, stop: int) -> Tensor:
            return _decode(flat(codes, first, stop), scales[blocks(first) : blocks(stop)], slot.quantity != "second")

        return Values(sharded_like(state[slot.name], codes.squeeze(-1), state[slot.name].shape[:-1]), read)

    def encoded(self, values: Values, slot: Slot, param: Tensor) -> State:
        like = local(values.like)
        codes = torch.empty(like.numel(), dtype=torch.int8, device=like.device)
        scales = codes.new_empty(blocks(like.numel()), dtype=torch.float32)
        for first, piece in values.pieces():
            stop = first + len(piece)
            codes[first:stop], scales[blocks(first) : blocks(stop)] = _encode(piece, slot.quantity != "second")
        return _entries(slot, param, codes.view(*like.shape, 1), scales)


def is_held(state: State) -> bool:
    return VERSION_KEY in state


def _splits_blocks(param: Tensor) -> bool:
    """Whether some world size would put one block's elements on two ranks."""
    if not is_dtensor(param):
        return False
    by_rows = all(placement.is_replicate() or getattr(placement, "dim", None) == 0 for placement in param.placements)
    return not by_rows or param.shape[1:].numel() % BLOCK != 0


def restore_codes(state: State, slot: Slot, param: Tensor) -> None:
    """Undoes a cast of the codes to floats, such as that of torch's loader. Every float dtype holds them exactly."""
    codes = state[slot.name]
    if codes.is_floating_point() and slot.scale_key in state and codes.dim() == param.dim() + param.is_complex() + 1:
        if not are_whole_within(codes, -128, 127):
            raise beyond_repair(f"{slot.name} is {codes.dtype}, and does not hold the 8-bit codes that were saved")
        state[slot.name] = codes.to(torch.int8)


def _entries(slot: Slot, param: Tensor, codes: Tensor, scales: Tensor) -> State:
    """The state for this rank's codes and scales."""
    if is_dtensor(param):
        # A row of scales for each row of the weight, so that a distributed checkpoint cuts both in the same places.
        rows, row_blocks = len(param), codes.shape[1:].numel() // BLOCK
        scales = sharded_like(param, scales.view(len(codes), row_blocks), (rows, row_blocks))
        codes = sharded_like(param, codes, (rows, *codes.shape[1:]))
    return {slot.name: codes, slot.scale_key: scales, VERSION_KEY: _version()}


def _version() -> Tensor:
    return torch.tensor(VERSION, device="cpu")


def blocks(elements: int) -> int:
    return -(-elements // BLOCK)


def _in_blocks(tensor: Tensor) -> Tensor:
    return torch.nn.functional.pad(tensor, (0, -tensor.numel() % BLOCK)).view(-1, BLOCK)


def _level_above(bits: Tensor) -> Tensor:
    return (bits + (1 << _LEVEL_SHIFT) - 1) >> _LEVEL_SHIFT


def _base_level(scales: Tensor, signed: bool) -> Tensor:
    return (_level_above(scales.view(torch.int32)) - (127 if signed else 255)).clamp_(min=0).view(-1, 1)


def _encode(moment: Tensor, signed: bool) -> tuple[Tensor, Tensor]:
    """The codes and the scales. First moments are signed and round to nearest; second moments round up."""
    values = _in_blocks(moment.float().nan_to_num(nan=0.0))  # a NaN would set the scale of its whole block
    bits = values.abs().view(torch.int32).clamp_(max=_LARGEST_LEVEL)
    scales = bits.amax(dim=1).view(torch.float32)
    base = _base_level(scales, signed)
    if signed:
        nearest = (bits.clamp(max=_LARGEST_FIRST) + (1 << _LEVEL_SHIFT - 1)) >> _LEVEL_SHIFT
        codes = (nearest - base).clamp_(min=0) + 128 * values.signbit()
    else:
        codes = (_level_above(bits) - base).clamp_(min=1) * (bits != 0)
    return codes.view(-1)[: moment.numel()].to(torch.uint8).view(torch.int8), scales


def _decode(codes: Tensor, scales: Tensor, signed: bool) -> Tensor:
    stored = _in_blocks(codes.view(torch.uint8)).int()
    levels = stored & 127 if signed else stored
    values = (((levels + _base_level(scales, signed)) << _LEVEL_SHIFT) * (levels != 0)).view(torch.float32)
    if signed:
        values = torch.where(stored >= 128, -values, values)
    return values.view(-1)[: codes.numel()]
