"""Converts moments to and from 8 bits, for checkpoints. docs/memory.md describes the layout."""

import torch
from torch import Tensor

VERSION = 1
VERSION_KEY = "quant_version"
BLOCK = 128
SMALLEST_TENSOR = 4096  # smaller ones stay float32

_LEVEL_SHIFT = 20  # a level is the exponent and the top three mantissa bits of a float32
_LARGEST_LEVEL = 0x7F700000
_LARGEST_FIRST = (127 + 60) << 23  # 2**60 is below the root of a second moment that has saturated


def scale_key(moment: str) -> str:
    return f"{moment}_scale"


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
