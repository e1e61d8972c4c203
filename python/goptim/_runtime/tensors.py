"""Small facts about tensors that several modules need."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeGuard

import torch
from torch import Tensor

from .loader import loaded
from .torch_private import has_storage, is_lazy_zero, is_tracing, shard_of, with_shard

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
NARROW_DTYPES = (torch.float16, torch.bfloat16)
FLOAT_DTYPES = (torch.float32, torch.float64, *NARROW_DTYPES)


def is_dtensor(tensor: object) -> TypeGuard["DTensor"]:
    # Importing the module is slow, and without it there is no DTensor.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, or the tensor itself."""
    return shard_of(tensor) if is_dtensor(tensor) else tensor


def sharded_like(model: Tensor, shard: Tensor, whole_shape: Sequence[int]) -> Tensor:
    """The inverse of `local`: if the model is a DTensor, a contiguous one with its placements and this shard."""
    if not is_dtensor(model):
        return shard
    return with_shard(model, shard, torch.empty(tuple(whole_shape), device="meta"))


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def materialised(grad: Tensor) -> Tensor:
    """The gradient with its values in memory, rather than in a lazy zero, negation or conjugation."""
    if is_lazy_zero(grad):
        return torch.zeros((), dtype=grad.dtype, device=grad.device).expand(grad.shape)
    return grad.resolve_conj().resolve_neg()


def is_expanded(tensor: Tensor) -> bool:
    return any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def outgrows_storage(tensor: Tensor) -> bool:
    wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if wrapper or tensor.is_meta or is_lazy_zero(tensor) or tensor.numel() == 0 or not has_storage(tensor):
        return False
    view = tensor.element_size(), tensor.storage_offset(), tensor.shape, tensor.stride()
    return not loaded().native.within_storage(tensor.untyped_storage().nbytes(), *view)


def refuse_tracing(name: str) -> None:
    if is_tracing():
        raise RuntimeError(untraceable(name))


def untraceable(name: str) -> str:
    """A tracer sees nothing of a native call, and would record a graph that leaves it out."""
    return f"{name} cannot be traced or exported: call it outside the graph, or use torch.compile"


Clear = Callable[[Tensor], Tensor]
"""`zeroed`, or what stands in for it."""


def zeroed(fresh: Tensor) -> Tensor:
    """Clears a tensor that was just allocated."""
    if type(fresh) is Tensor and fresh.is_cpu and fresh.numel() > 1 and loaded().forked:
        ctypes.memset(fresh.data_ptr(), 0, fresh.nbytes)  # torch's threads may hang after a fork
        return fresh
    return fresh.zero_()
