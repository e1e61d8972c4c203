"""Finds two fields in torch's tensors, by experiment rather than by assuming a version's layout."""

import ctypes

import torch
from torch import Tensor

PLAIN_TYPES = (Tensor, torch.nn.Parameter)

_WORD = ctypes.sizeof(ctypes.c_void_p)
_FURTHEST_FLAG = 512


def impl_offset() -> int:
    """Where a tensor's Python object keeps the address of its TensorImpl."""
    probe = torch.empty(1, device="cpu")
    for offset in range(0, Tensor.__basicsize__, _WORD):
        if ctypes.c_void_p.from_address(id(probe) + offset).value == probe._cdata:
            return offset
    raise _unsupported()


def negative_bit() -> tuple[int, int]:
    """The offset in a TensorImpl of the byte that marks a lazily negated view, and the mask of that bit."""
    probe = torch.empty(1, device="cpu")
    for offset in range(_FURTHEST_FLAG):
        byte = ctypes.c_ubyte.from_address(probe._cdata + offset)
        torch._C._set_neg(probe, False)
        plain = byte.value
        torch._C._set_neg(probe, True)
        if (mask := byte.value & ~plain).bit_count() == 1:
            return offset, mask
    raise _unsupported()


def _unsupported() -> ImportError:
    return ImportError(f"goptim cannot read the tensors of torch {torch.__version__}")
