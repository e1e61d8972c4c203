"""`clip_grad_norm_` with a native norm, and without the write when nothing is clipped."""

import contextlib
import functools
import math
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad, clip_grads_with_norm_, get_total_norm
from torch.nn.utils import clip_grad_norm_ as torch_clip_grad_norm_

from .._runtime import library, loader
from .._runtime.tensors import PLAIN_TYPES
from .._runtime.torch_private import CLIP_HELPERS, increment_versions, is_tracing, is_transformed, is_under_dynamo
from .._step import clip
from . import tally

_NAME = "clip_grad_norm_"
_CPU = torch.device("cpu")
_LARGEST_FLOAT32 = torch.finfo(torch.float32).max

_last_place: tuple[str, str] | None = None  # the kernel or the reason of the last norm, which scaling is counted with


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scales the gradients in place so that their total norm is at most `max_norm`, and returns the norm before that.

    It has the arguments and the results of `torch.nn.utils.clip_grad_norm_`. On the CPU, a kernel takes the
    2-norm, and gradients within the limit are not written. Torch's code does the rest: other norms, other devices
    and DTensors.

    Example:
        >>> import goptim, torch
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> goptim.clip_grad_norm_([weight], max_norm=1.0), weight.grad
        (tensor(5.), tensor([0.6000, 0.8000]))
    """
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not params and isinstance(parameters, types.GeneratorType):
        return torch_clip_grad_norm_(parameters, max_norm, norm_type, error_if_nonfinite, foreach)  # it warns
    grads = [param.grad for param in params if param.grad is not None]
    if len(grads) < len(params) and not is_under_dynamo():
        clip.refuse_late_clipping(params, float(max_norm))
    if grads and norm_type == 2 and not is_under_dynamo() and not _obstacle(grads[0]):
        started = tally.clock()
        small_norm = loader.loaded().native.clip_small(grads, float(max_norm), increment_versions)
        if small_norm is not None:
            tally.record(tally.CLIPPING, tally.SMALL_LOOP, started=started)
            return torch.scalar_tensor(small_norm, dtype=torch.float32, device=_CPU)
    norm = _total_norm(grads, norm_type, error_if_nonfinite, foreach)
    _clip_with_norm(params, max_norm, norm, foreach)
    return norm


def install() -> Callable[[], None]:
    """Returns a function that undoes it."""
    undo = contextlib.ExitStack()
    # Torch's function looks up its two helpers on each call, so these reach a program that has imported it already.
    places = [
        (clip_grad, CLIP_HELPERS.norm, _total_norm),
        (clip_grad, CLIP_HELPERS.scale, _clip_with_norm),
        (clip_grad, _NAME, clip_grad_norm_),
        (torch.nn.utils, _NAME, clip_grad_norm_),
    ]
    for module, name, replacement in places:
        undo.callback(setattr, module, name, getattr(module, name))
        setattr(module, name, replacement)
    return undo.close


def _total_norm(tensors: Any, norm_type: float = 2.0, *options: Any, **named: Any) -> Tensor:
    global _last_place
    # Beyond error_if_nonfinite and foreach, a newer torch's helper takes a dtype.
    if is_under_dynamo() or not isinstance(tensors, list) or not tensors or len(options) > 2 or named:
        return get_total_norm(tensors, norm_type, *options, **named)
    started = tally.clock()
    norm = _native_norm(tensors, float(norm_type))
    if isinstance(norm, str):
        _last_place, norm = ("", norm), get_total_norm(tensors, norm_type, *options)
    else:
        _last_place = tally.kernel_for(tensors[0]), ""
    tally.record(tally.CLIPPING, *_last_place, started)
    return norm


def _native_norm(grads: list[Tensor], norm_type: float) -> Tensor | str:
    """Or the reason why torch must take it."""
    reason = _obstacle(grads[0]) if norm_type == 2 else f"the kernel takes no norm of order {norm_type:g}"
    if not reason:
        try:
            squares = library.sum_squares(grads)
        except (RuntimeError, MemoryError) as error:
            reason = str(error)
    if not reason:
        dtype = functools.reduce(torch.promote_types, {grad.dtype for grad in grads})
        # Where torch's sum or its result overflows, so must ours.
        if squares < _LARGEST_FLOAT32 and math.sqrt(squares) < torch.finfo(dtype).max:
            return torch.scalar_tensor(math.sqrt(squares), dtype=dtype, device=_CPU)
        reason = "the norm was not finite, or nearly so"
    return reason


def _obstacle(tensor: Tensor) -> str | None:
    """Why we may not read the tensor's values here and now."""
    if type(tensor) not in PLAIN_TYPES:
        return f"a gradient is a {type(tensor).__name__}"
    if not tensor.is_cpu:
        return f"a gradient is on {tensor.device.type}"
    return "it was being traced or transformed" if is_tracing() or is_transformed() else loader.obstacle()


def _clip_with_norm(
    parameters: Tensor | Iterable[Tensor], max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    if is_under_dynamo():
        clip_grads_with_norm_(parameters, max_norm, total_norm, foreach)
        return
    if clip.early_steppers:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        clip.refuse_late_clipping(parameters, float(max_norm))
    if not _is_within(total_norm, float(max_norm)):
        started = tally.clock()
        clip_grads_with_norm_(parameters, max_norm, total_norm, foreach)
        if _last_place:
            tally.record(tally.CLIPPING, *_last_place, started, calls=0)


def _is_within(norm: Tensor, max_norm: float) -> bool:
    """False also where asking would make the host wait for a device."""
    return not _obstacle(norm) and library.clip_factor(float(norm), max_norm) == 1
