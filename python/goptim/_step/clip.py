"""The global norm of the gradients, and the factor that clips them to a limit."""

import inspect
import math
import traceback
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import Tensor

from .._runtime import library, metal
from .._runtime.library import Norm
from .._runtime.tensors import PLAIN_TYPES, as_real, is_dtensor, local, materialised, outgrows_storage
from .._runtime.torch_private import foreach, is_fsdp1_shard
from . import route, sparse

_CPU = torch.device("cpu")
_LARGEST_FLOAT32 = torch.finfo(torch.float32).max

# Wrappers that hand an optimizer only part of the model, by the start of their modules' names, and how each clips.
_PARTITIONERS = {
    "deepspeed.runtime.": ("DeepSpeed", "gradient_clipping in its config"),
    "torch.distributed.optim.zero_redundancy_optimizer": ("ZeroRedundancyOptimizer", "torch.nn.utils.clip_grad_norm_"),
}


class _EarlyStepper(Protocol):
    def has_stepped(self, param: Tensor) -> bool: ...


early_steppers: weakref.WeakSet[_EarlyStepper] = weakref.WeakSet()
"""The handles of `step_in_backward`."""


def refuse_late_clipping(params: list[Tensor], max_norm: float) -> None:
    """An infinite limit only asks for the norm, as Trainer does for its log."""
    for stepper in early_steppers if max_norm < math.inf else ():
        if any(param.grad is None and stepper.has_stepped(param) for param in params):
            raise RuntimeError(
                "clipping cannot work with step_in_backward: the weights have already stepped with their whole "
                "gradients, which are freed. Leave out one of the two"
            )


def refuse_partitions(params: Iterable[Tensor]) -> None:
    if reason := partition_refusal(params):
        raise ValueError(reason)


def partition_refusal(params: Iterable[Tensor]) -> str | None:
    """Only a DTensor says how to sum across ranks. The norm of any other part would pass for the model's."""
    if torch.distributed.is_available() and torch.distributed.is_initialized() and (found := _partitioner(params)):
        wrapper, remedy = found
        return (
            f"max_grad_norm cannot work with {wrapper}, which may show the optimizer only part of the gradients: "
            f"clip with {remedy} instead"
        )
    return None


def _partitioner(params: Iterable[Tensor]) -> tuple[str, str] | None:
    if any(map(is_fsdp1_shard, params)):
        return "FullyShardedDataParallel (FSDP1)", "the wrapped model's clip_grad_norm_"
    # The others leave no mark on the optimizer or its tensors, but are the ones that call it.
    callers = {frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe())}
    return next((found for start, found in _PARTITIONERS.items() if any(c.startswith(start) for c in callers)), None)


class Squares:
    """The sum of the squares of gradients of any kind, on any device. A DTensor's is the whole tensor's."""

    def __init__(self) -> None:
        self._whole = 0.0
        self._sharded: defaultdict[tuple[Any, ...], float] = defaultdict(float)  # by how ranks must add them up
        self._wide = False

    @torch.no_grad()
    def add(self, grads: list[Tensor]) -> None:
        self._wide |= any(grad.dtype in (torch.float64, torch.complex128) for grad in grads)
        whole, sharded = [], defaultdict(list)
        for grad in grads:
            if is_dtensor(grad):
                from torch.distributed.tensor import Partial, Replicate

                complete = [Replicate() if placement.is_partial() else placement for placement in grad.placements]
                sums = tuple(placement if placement.is_replicate() else Partial() for placement in complete)
                sharded[grad.device_mesh, sums].append(local(grad.redistribute(placements=complete)))
            else:
                whole.append(grad)
        self._whole += _local_sum(whole)
        for key, shards in sharded.items():
            self._sharded[key] += _local_sum(shards)

    def norm(self, grad_scale: float) -> Norm:
        total = self._whole + sum(_across_ranks(part, *key) for key, part in self._sharded.items())
        return Norm(math.sqrt(total) * grad_scale, self._wide)


def reported(norm: Norm) -> Tensor:
    wide = norm.wide or _LARGEST_FLOAT32 < norm.value < math.inf
    return torch.scalar_tensor(norm.value, dtype=torch.float64 if wide else torch.float32, device=_CPU)


def warn_of_skip(norm: Norm, count: int) -> None:
    # Python shows each text once, so the count keeps later skips from going quiet.
    message = f"goptim skipped a step: the gradient norm is non-finite ({norm.value}). That makes {count} so far"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _across_ranks(local_sum: float, mesh: Any, placements: tuple[Any, ...]) -> float:
    from torch.distributed.tensor import DTensor

    part = torch.tensor(local_sum, dtype=torch.float64, device=mesh.device_type)
    return float(DTensor.from_local(part, mesh, placements).full_tensor())


def _norms(grads: list[Tensor]) -> Tensor:
    """Of gradients of one type and dtype, on one device."""
    dtype = torch.promote_types(grads[0].dtype, torch.float32)
    if type(grads[0]) in PLAIN_TYPES and not grads[0].is_mps:
        return torch.stack(foreach.norm(grads, 2, dtype=dtype))
    return torch.stack([torch.linalg.vector_norm(grad, dtype=dtype) for grad in grads])


def _local_sum(grads: list[Tensor]) -> float:
    if grads and library.are_plain(grads):
        return library.sum_squares(grads)
    native: list[library.Operand] = []
    others: defaultdict[tuple[torch.device, torch.dtype, type], list[Tensor]] = defaultdict(list)
    for grad in grads:
        if grad.is_sparse and not grad.is_meta:
            grad = sparse.summed(grad).values()
        if grad.layout != torch.strided or grad.is_meta or outgrows_storage(grad):
            continue  # a meta gradient has no values, and the step refuses the others by name
        grad = as_real(materialised(grad))
        if route.unreadable(grad) or (grad.is_mps and metal.refusal(grad, [])):
            others[grad.device, grad.dtype, type(grad)].append(grad)
        else:
            native.append(route.operand(grad))
    if any(grad.is_mps for grad in grads):
        metal.synchronize()
    norms = [_norms(alike) for alike in others.values()]  # every device starts before the host waits for one
    by_torch = sum(float(stack.cpu().double().square().sum()) for stack in norms)
    return (library.sum_squares(native) if native else 0.0) + by_torch
