"""Steps what the kernels cannot take, through torch's functional API, which fires no hooks."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.adamax import adamax
from torch.optim.optimizer import _get_capturable_supported_devices

from .._runtime.tensors import as_real, is_dtensor, local, materialised, outgrows_storage
from .._state import slots as _state
from .._state.settings import ADAMAX_UPDATE, AMSGRAD, NARROW_DTYPES, Settings
from .route import Work

# A count at which every bias correction is exactly 1.
_ENDLESS_STEPS = 2.0**62


def unsupported_option(param: Tensor, settings: Settings) -> str | None:
    """An option of ours that matters for this parameter, and that torch's path cannot honour."""
    moments = _state.moment_dtype(param, settings)
    if moments == torch.int8:
        return "state_dtype=torch.int8"
    if settings.rounding != "nearest" and (param.dtype.to_real() in NARROW_DTYPES or moments in NARROW_DTYPES):
        return f"rounding={settings.rounding!r}"
    return None


def check(work: Work, reason: str) -> None:
    """Finds beforehand what would stop torch halfway through a batch."""
    if option := unsupported_option(work.param, work.settings):
        raise RuntimeError(f"{option} needs goptim's kernels, but it takes torch's path: {reason}")
    if work.settings.group.get("differentiable") and work.state["step"].requires_grad:
        raise RuntimeError("`requires_grad` is not supported for `step` in differentiable mode")
    if work.settings.group.get("capturable"):
        devices = _get_capturable_supported_devices()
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
    for (_, direct), run in itertools.groupby(works, lambda work: (id(work.settings), _is_direct(work, grad_scale))):
        if direct:
            batch = list(run)
            columns = zip(*([w.param, w.grad, w.state["step"], *_moments(w)] for w in batch), strict=True)
            _call_torch(batch[0].settings, *map(list, columns))
        else:
            for work in run:
                _step_widened(work, grad_scale)


def _moments(work: Work) -> list[Tensor]:
    return [work.state[key] for key in work.settings.rule.moments]


def _is_direct(work: Work, grad_scale: float) -> bool:
    """Whether torch takes the tensors as they are, so that it may batch them."""
    dtype, settings = work.param.dtype, work.settings
    return (
        grad_scale == 1
        and settings.bias_correction
        and settings.rule != ADAMAX_UPDATE
        and dtype.to_real() in (torch.float32, torch.float64)
        and all(tensor.dtype == dtype and not tensor.is_conj() for tensor in (work.param, work.grad, *_moments(work)))
    )


def _step_widened(work: Work, grad_scale: float) -> None:
    settings, step = work.settings, work.state["step"]
    lazy_conjugate = work.param.is_conj()
    param = work.param.resolve_conj()
    stored = [as_real(tensor) for tensor in (param, *_moments(work))]
    dtype = torch.float64 if any(tensor.dtype == torch.float64 for tensor in stored) else torch.float32
    weight, *moments = (tensor.to(dtype) for tensor in stored)
    grad = as_real(materialised(work.grad)).to(dtype) * grad_scale
    counter = step if settings.bias_correction else torch.full_like(step, _ENDLESS_STEPS, dtype=torch.float32)

    if settings.rule == ADAMAX_UPDATE:
        weight.zero_()
    _call_torch(settings, [weight], [grad], [counter], *([moment] for moment in moments))
    if settings.rule == ADAMAX_UPDATE:
        weight.neg_()

    if counter is not step:
        step += 1
    if weight is not stored[0]:
        stored[0].copy_(weight)
    if lazy_conjugate:
        work.param.copy_(param)
    for key, target, moment in zip(settings.rule.moments, stored[1:], moments, strict=True):
        if moment is not target:
            target.copy_(_state.rounded(moment, target.dtype, key == "exp_avg"))


def _call_torch(
    settings: Settings, params: list[Tensor], grads: list[Tensor], steps: list[Tensor], *moments: list[Tensor]
) -> None:
    group = settings.group
    beta1, beta2 = group["betas"]
    # Torch's fused CPU kernel misreads strided tensors, and its per-tensor loop is the reference.
    on_gpu = all(param.is_cuda for param in params)
    options: dict[str, Any] = {
        "beta1": beta1,
        "beta2": beta2,
        "foreach": group.get("foreach") if on_gpu else False,
        "has_complex": any(param.is_complex() for param in params),
        **{key: group[key] for key in ("lr", "eps", "weight_decay")},
        **{key: group.get(key, False) for key in ("maximize", "capturable", "differentiable")},
    }
    if "exp_inf" in settings.rule.moments:
        # As in the kernels, a zero gradient with eps=0 leaves the weight alone.
        options["eps"] = options["eps"] or torch.finfo(torch.float32).tiny
        adamax(params, grads, moments[0], moments[1], steps, **options)
        return
    amsgrad = settings.rule == AMSGRAD
    options["fused"] = group.get("fused") if on_gpu else False
    options["decoupled_weight_decay"] = group.get("decoupled_weight_decay", False)
    adam(params, grads, moments[0], moments[1], moments[2] if amsgrad else [], steps, amsgrad=amsgrad, **options)
