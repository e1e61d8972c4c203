"""Small facts about tensors that several modules need."""

import ctypes
import sys
from typing import TYPE_CHECKING, TypeGuard

import torch
from torch import Tensor

from .loader import runtime

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_PROXY, _FAKE = torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


def is_dtensor(tensor: object) -> TypeGuard["DTensor"]:
    # Importing the module is slow, and without it there is no DTensor.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_fsdp1_shard(param: Tensor) -> bool:
    return "_fsdp_flattened" in param.__dict__


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, or the tensor itself."""
    if not is_dtensor(tensor):
        return tensor
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    shard = tensor._local_tensor
    return shard.wait() if isinstance(shard, AsyncCollectiveTensor) else shard


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def materialised(grad: Tensor) -> Tensor:
    """The gradient with its values in memory, rather than in a lazy zero, negation or conjugation."""
    if grad._is_zerotensor():
        return torch.zeros((), dtype=grad.dtype, device=grad.device).expand(grad.shape)
    return grad.resolve_conj().resolve_neg()


def outgrows_storage(tensor: Tensor) -> bool:
    wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if wrapper or tensor.is_meta or tensor._is_zerotensor() or tensor.numel() == 0 or not torch._C._has_storage(tensor):
        return False
    last = tensor.storage_offset() + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    return bool((last + 1) * tensor.element_size() > tensor.untyped_storage().nbytes())


def is_tracing() -> bool:
    return bool(
        torch._C._get_dispatch_mode(_PROXY)
        or torch._C._get_dispatch_mode(_FAKE)
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        or torch._C._is_tracing()
    )


def refuse_tracing(name: str) -> None:
    """A tracer sees nothing of a native call, and would record a graph that leaves it out."""
    if is_tracing():
        raise RuntimeError(f"{name} cannot be traced or exported: call it outside the graph, or use torch.compile")


def zeroed(fresh: Tensor) -> Tensor:
    """Clears a tensor that was just allocated."""
    if type(fresh) is Tensor and fresh.is_cpu and fresh.numel() > 1 and runtime().forked:
        ctypes.memset(fresh.data_ptr(), 0, fresh.nbytes)  # torch's threads may hang after a fork
        return fresh
    return fresh.zero_()
