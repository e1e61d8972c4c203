"""Steps what the kernels cannot take, with torch's operators."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from .._runtime.rules import COUNTER
from .._runtime.tensors import as_real, is_dtensor, local, materialised, outgrows_storage
from .._runtime.torch_private import capturable_devices
from .._state.floats import State, rounded
from .._state.settings import TorchBatch
from .route import Work

# A count at which every bias correction is exactly 1.
_ENDLESS_STEPS = 2.0**62


def check(work: Work) -> None:
    """Finds beforehand what would stop torch halfway through a batch."""
    group = work.settings.group
    if group.get("differentiable") and COUNTER in work.state and work.state[COUNTER].requires_grad:
        raise RuntimeError("`requires_grad` is not supported for `step` in differentiable mode")
    if group.get("capturable"):
        devices = capturable_devices()
        if work.param.device.type not in devices:  # torch's own error
            raise AssertionError(f"If capturable=True, params and state_steps must be on supported devices: {devices}.")
    if not (work.param.is_floating_point() or work.param.is_complex()):
        raise RuntimeError(f"the weight is {work.param.dtype}, but must be floating-point or complex")
    for name, tensor in (work.written() | {"the gradient": work.grad}).items():
        pairs = (2,) if work.param.is_complex() and not tensor.is_complex() else ()
        if tensor.shape != (*work.param.shape, *pairs):
            raise RuntimeError(
                f"{name} has shape {list(tensor.shape)}, but the weight has shape {list(work.param.shape)}"
            )
        if tensor.device != work.param.device:
            raise RuntimeError(f"{name} is on {tensor.device}, but the weight is on {work.param.device}")
        if is_dtensor(tensor) != is_dtensor(work.param):
            raise RuntimeError(f"only one of {name} and the weight is a DTensor")
        expanded = any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        if expanded and tensor is not work.grad and tensor.numel():
            raise RuntimeError(f"{name} is expanded: more than one of its elements refers to a single memory location")
        if outgrows_storage(local(tensor)):
            raise RuntimeError(f"{name} reaches past the end of its storage: was the storage freed or resized?")


def step(works: Sequence[Work], grad_scale: float) -> None:
    def kind(work: Work) -> tuple[bool, bool, int]:
        return _is_direct(work, grad_scale), work.fresh, id(work.settings)

    for (direct, _, _), run in itertools.groupby(works, kind):
        batch = list(run)
        if direct:
            _call_torch(batch[0], [w.param for w in batch], [w.grad for w in batch], [w.state for w in batch])
        else:
            for work in batch:
                _step_widened(work, grad_scale)


def _is_direct(work: Work, grad_scale: float) -> bool:
    """Whether torch takes the tensors as they are, so that it may batch them."""
    dtype = work.param.dtype
    return (
        grad_scale == 1
        and work.settings.bias_correction
        and dtype.to_real() in (torch.float32, torch.float64)
        and all(tensor.dtype == dtype and not tensor.is_conj() for tensor in (work.grad, *work.written().values()))
    )


def _step_widened(work: Work, grad_scale: float) -> None:
    settings = work.settings
    param = work.param.resolve_conj()
    stored_weight = as_real(param)
    stored = {slot: as_real(work.state[slot.name]) for slot in settings.rule.slots}
    double = any(tensor.dtype == torch.float64 for tensor in (stored_weight, *stored.values()))
    dtype = torch.float64 if double else torch.float32
    weight = stored_weight.to(dtype)
    grad = as_real(materialised(work.grad)).to(dtype) * grad_scale
    state = work.state | {slot.name: tensor.to(dtype) for slot, tensor in stored.items()}
    if not settings.bias_correction:
        state[COUNTER] = torch.full_like(work.state[COUNTER], _ENDLESS_STEPS, dtype=torch.float32)

    _call_torch(work, [weight], [grad], [state])

    if not settings.bias_correction:
        work.state[COUNTER].add_(1)
    if weight is not stored_weight:
        stored_weight.copy_(weight)
    if work.param.is_conj():
        work.param.copy_(param)
    for slot, target in stored.items():
        if state[slot.name] is not target:
            target.copy_(rounded(state[slot.name], target.dtype, slot))


def _call_torch(first: Work, params: list[Tensor], grads: list[Tensor], states: list[State]) -> None:
    settings, group = first.settings, first.settings.group
    # Torch's fused CPU kernel misreads strided tensors, and its per-tensor loop is the reference.
    on_gpu = all(param.is_cuda for param in params)
    foreach, fused = (group.get("foreach"), group.get("fused")) if on_gpu else (False, False)
    columns = {key: [state[key] for state in states] for key in settings.rule.keys}
    if first.param.is_complex() and not params[0].is_complex() and not settings.family._complex_as_reals:
        params = list(map(torch.view_as_complex, params))
        grads = [torch.view_as_complex(grad.contiguous()) for grad in grads]
        columns |= {key: list(map(torch.view_as_complex, columns[key])) for key in settings.rule.slot_names}
    settings.family._torch_step(TorchBatch(group, params, grads, columns, first.fresh, foreach, fused))
