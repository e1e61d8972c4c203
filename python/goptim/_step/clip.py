"""The global norm of the gradients, and the factor that clips them to a limit."""

import contextlib
import inspect
import math
import traceback
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime import library as _library
from .._runtime import metal as _metal
from .._runtime.tensors import as_real, is_dtensor, is_fsdp1_shard, local, materialised, outgrows_storage
from . import route as _route

# Wrappers that hand an optimizer only part of the model, by the start of their modules' names, and how each clips.
_PARTITIONERS = {
    "deepspeed.runtime.": ("DeepSpeed", "gradient_clipping in its config"),
    "torch.distributed.optim.zero_redundancy_optimizer": ("ZeroRedundancyOptimizer", "torch.nn.utils.clip_grad_norm_"),
}


def refuse_partitions(params: Iterable[Tensor]) -> None:
    """Only a DTensor says how to sum across ranks. The norm of any other part would pass for the model's."""
    if torch.distributed.is_available() and torch.distributed.is_initialized() and (found := _partitioner(params)):
        wrapper, remedy = found
        raise ValueError(
            f"max_grad_norm cannot work with {wrapper}, which may show the optimizer only part of the gradients: "
            f"clip with {remedy} instead"
        )


def _partitioner(params: Iterable[Tensor]) -> tuple[str, str] | None:
    if any(map(is_fsdp1_shard, params)):
        return "FullyShardedDataParallel (FSDP1)", "the wrapped model's clip_grad_norm_"
    # The others leave no mark on the optimizer or its tensors, but are the ones that call it.
    callers = {frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe())}
    return next((found for start, found in _PARTITIONERS.items() if any(c.startswith(start) for c in callers)), None)


def clip(grads: Sequence[Tensor], grad_scale: float, max_norm: float) -> tuple[Tensor, float | None]:
    """The norm of the scaled gradients, and the scale that also clips them: None if the step must be skipped."""
    with torch.no_grad():
        norm = math.sqrt(_sum_squares(grads)) * grad_scale
    wide = norm > torch.finfo(torch.float32).max and math.isfinite(norm)
    wide = wide or any(grad.dtype in (torch.float64, torch.complex128) for grad in grads)
    reported = torch.tensor(norm, dtype=torch.float64 if wide else torch.float32, device="cpu")
    if not math.isfinite(norm):
        warnings.warn(f"goptim skipped a step: the gradient norm is non-finite ({norm})", RuntimeWarning, stacklevel=2)
        return reported, None
    return reported, grad_scale * min(1.0, max_norm / (norm + 1e-6))


def _sum_squares(grads: Sequence[Tensor]) -> float:
    with contextlib.suppress(_library.TensorError):
        return _library.sum_squares(grads)
    whole = []
    sharded: defaultdict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
    for grad in grads:
        if is_dtensor(grad):
            from torch.distributed.tensor import Partial, Replicate

            complete = [Replicate() if placement.is_partial() else placement for placement in grad.placements]
            sums = tuple(placement if placement.is_replicate() else Partial() for placement in complete)
            sharded[grad.device_mesh, sums].append(local(grad.redistribute(placements=complete)))
        else:
            whole.append(grad)
    return _local_sum(whole) + sum(_across_ranks(_local_sum(shards), *key) for key, shards in sharded.items())


def _across_ranks(local_sum: float, mesh: Any, placements: tuple[Any, ...]) -> float:
    from torch.distributed.tensor import DTensor

    part = torch.tensor(local_sum, dtype=torch.float64, device=mesh.device_type)
    return float(DTensor.from_local(part, mesh, placements).full_tensor())


def _local_sum(grads: Sequence[Tensor]) -> float:
    native: list[_library.Operand] = []
    norms: defaultdict[torch.device, list[Tensor]] = defaultdict(list)
    for grad in grads:
        if grad.layout != torch.strided or grad.is_meta or outgrows_storage(grad):
            continue  # a meta gradient has no values, and the step refuses the others by name
        grad = as_real(materialised(grad))
        if _route.unreadable(grad) or (grad.is_mps and _metal.refusal(grad, [])):
            dtype = torch.promote_types(grad.dtype, torch.float32)
            norms[grad.device].append(torch.linalg.vector_norm(grad, dtype=dtype))
        else:
            native.append(_route.operand(grad))
    if any(isinstance(operand, tuple) for operand in native):
        _metal.synchronize()
    by_torch = sum(norm * norm for stack in norms.values() for norm in map(float, torch.stack(stack).cpu()))
    return _library.sum_squares(native) + by_torch
