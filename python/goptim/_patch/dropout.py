"""Draws dropout's masks with a vector kernel: the bits of torch's `bernoulli_`, from torch's own generator."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._runtime import loader
from .._runtime.torch_generator import GeneratorLayout, add_detour, find_layout
from . import tally
from .operators import Kernel, Operands, Override, Threshold, UnavailableError, gate_module

FEWEST = 4096  # elements. Torch draws fewer in less time than a call through Python takes.
_BITS_OF_ONE = {
    **dict.fromkeys((torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64), 1),
    torch.float16: 0x3C00,
    torch.bfloat16: 0x3F80,
    torch.float32: 0x3F80 << 16,
    torch.float64: 0x3FF0 << 48,
}
_TRIAL_LENGTH = 33_001  # past the size from which torch's operators split their work, and no whole number of vectors


def install() -> Callable[[], None]:
    """Returns the function that undoes it."""
    if sys.platform == "win32":  # where the kernel could not lock the generator
        return _OVERRIDE.close
    try:
        _OVERRIDE.open(dict.fromkeys(_BITS_OF_ONE, Threshold(FEWEST)))
    except UnavailableError as error:
        tally.record(tally.DROPOUT, reason=str(error), calls=0)
    return _OVERRIDE.close


def _shortcut(original: int, kernel: Kernel) -> int:
    detour = add_detour(kernel)
    return 0 if detour is None else int(gate_module().bernoulli_gate(original, *detour, FEWEST))


def _bernoulli(mask: Tensor, p: float = 0.5, *, generator: torch.Generator | None = None) -> Any:
    if mask.dtype not in _BITS_OF_ONE or not 0 <= p <= 1:  # torch raises
        return NotImplemented
    reason = loader.obstacle()
    if reason is None:
        layout = _checked_layout()
        if isinstance(layout, str):
            _OVERRIDE.close()
            tally.record(tally.DROPOUT, reason=layout, calls=0)
            return NotImplemented
        started = tally.clock()
        reason = _draw(layout, mask, p, generator or torch.default_generator)
        if reason is None:
            tally.record(tally.DROPOUT, tally.kernel_for(mask), started=started)
            return mask
    tally.record(tally.DROPOUT, reason=reason)
    return NotImplemented


def _draw(layout: GeneratorLayout, mask: Tensor, p: float, generator: torch.Generator) -> str | None:
    """Returns why not, if it has changed nothing."""
    if not _fills_its_memory(mask):
        return "the mask's elements have gaps between them, or overlap"
    memory = mask.data_ptr(), mask.numel(), mask.itemsize, _BITS_OF_ONE[mask.dtype]
    addresses = layout.addresses(generator)
    if addresses is None or not loader.loaded().native.draw_mask(memory, p, addresses):
        return "the generator is not torch's usual one for the CPU, or its state was edited"
    return None


def _fills_its_memory(mask: Tensor) -> bool:
    """Torch draws such a mask in the order of memory, whatever the order of its dimensions."""
    if (mask.storage_offset() + mask.numel()) * mask.itemsize > mask.untyped_storage().nbytes():
        return False
    return mask.is_contiguous() or mask.permute(mask.dim_order()).is_contiguous()


@functools.cache
def _checked_layout() -> GeneratorLayout | str:
    """The layout of generators, if the kernel then draws exactly as this build of torch does, or else why not."""
    idle_mutex = loader.loaded().native.idle_mutex()
    layout = None if idle_mutex is None else find_layout(idle_mutex)
    if layout is None:
        return "goptim cannot lock the generator in this build of torch"
    ours, theirs = torch.Generator("cpu"), torch.Generator("cpu")
    for number, dtype in enumerate(_BITS_OF_ONE, 2):
        p = 1 / math.sqrt(number)
        got, want = torch.zeros(2, _TRIAL_LENGTH, dtype=dtype, device="cpu")
        _OVERRIDE.original(want, p, generator=theirs)
        if _draw(layout, got, p, ours) or not (got.equal(want) and ours.get_state().equal(theirs.get_state())):
            return "this build of torch draws its masks in another way"
    return layout


_OVERRIDE = Override("bernoulli_.float", _bernoulli, Operands(), _shortcut)
