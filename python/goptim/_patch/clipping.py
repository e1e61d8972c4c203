"""`clip_grad_norm_` and its two halves, with a native norm, and without the write when nothing is clipped."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .._runtime import library, loader
from .._runtime.tensors import FLOAT_DTYPES, PLAIN_TYPES
from .._runtime.torch_private import (
    CLIPPING_FUNCTIONS,
    increment_versions,
    is_tracing,
    is_transformed,
    is_under_dynamo,
    mode_of_the_program,
)
from .._step import clip
from . import cells, tally
from .originals import Code

_CPU = torch.device("cpu")
_LARGEST_FLOAT32 = torch.finfo(torch.float32).max
Tensors = Tensor | Iterable[Tensor]

_torch_clip: Callable[..., Tensor]
_torch_total_norm: Callable[..., Tensor]
_torch_clip, _torch_total_norm, _torch_clip_with_norm = map(inspect.unwrap, CLIPPING_FUNCTIONS)
_CODE = Code("torch.nn.utils", _torch_clip)

_last_place: tuple[str, str] | None = None  # the kernel or the reason of the last norm, which scaling is counted with


def clip_grad_norm_(
    parameters: Tensors,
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
    with torch.no_grad():
        return _clip(parameters, max_norm, norm_type, error_if_nonfinite, foreach)


def install() -> Callable[[], None]:
    """Returns a function that undoes it."""
    undo = contextlib.ExitStack()
    replacements: tuple[cells.Function, ...] = (_clip, _total_norm, _clip_with_norm)
    for torchs, ours in zip(CLIPPING_FUNCTIONS, replacements, strict=True):
        if _CODE.is_own(inspect.unwrap(torchs)):
            cells.replace(torchs, ours, undo)
    return undo.close


def _clip(
    parameters: Tensors,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    **newer: Any,
) -> Tensor:
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if newer or not params or is_under_dynamo() or _CODE.obstacle():
        # It warns of an empty generator.
        return _torch_clip(params or parameters, max_norm, norm_type, error_if_nonfinite, foreach, **newer)
    grads = [param.grad for param in params if param.grad is not None]
    if len(grads) < len(params):
        clip.refuse_late_clipping(params, float(max_norm))
    if grads and norm_type == 2 and not _obstacle(grads[0]):
        started = tally.clock()
        small_norm = loader.loaded().native.clip_small(grads, float(max_norm), increment_versions)
        if small_norm is not None:
            tally.record(tally.CLIPPING, tally.SMALL_LOOP, started=started)
            return torch.scalar_tensor(small_norm, dtype=torch.float32, device=_CPU)
    norm = _total_norm(grads, norm_type, error_if_nonfinite, foreach)
    _clip_with_norm(params, max_norm, norm, foreach)
    return norm


def _total_norm(
    tensors: Tensors,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *more: Any,
    **newer: Any,
) -> Tensor:
    global _last_place
    listed = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    if not listed or is_under_dynamo():
        return _torch_total_norm(listed, norm_type, error_if_nonfinite, foreach, *more, **newer)
    started = tally.clock()
    has_more = any(option is not None for option in (*more, *newer.values()))
    outcome = "it was given a dtype" if has_more else _native_norm(listed, float(norm_type))
    if isinstance(outcome, str):
        norm = _torch_total_norm(listed, norm_type, error_if_nonfinite, foreach, *more, **newer)
        _last_place = "", outcome
    else:
        norm, _last_place = outcome, (tally.kernel_for(listed[0]), "")
    tally.record(tally.CLIPPING, *_last_place, started)
    return norm


def _native_norm(grads: list[Tensor], norm_type: float) -> Tensor | str:
    """Or the reason why torch must take it."""
    if norm_type != 2:
        return f"the kernel takes no norm of order {norm_type:g}"
    if reason := _obstacle(grads[0]) or _CODE.obstacle():
        return reason
    try:
        squares = library.sum_squares(grads)
    except library.TensorError as error:  # only the library raises it
        return str(error)
    dtypes = {grad.dtype for grad in grads}
    if not dtypes.issubset(FLOAT_DTYPES):
        return "a gradient is not of floating point"
    dtype = functools.reduce(torch.promote_types, dtypes)
    # Where torch's sum or its result overflows, so must ours.
    if squares < _LARGEST_FLOAT32 and math.sqrt(squares) < torch.finfo(dtype).max:
        return torch.scalar_tensor(math.sqrt(squares), dtype=dtype, device=_CPU)
    return "the norm was not finite, or nearly so"


def _obstacle(tensor: Tensor) -> str | None:
    """Why we may not read the tensor's values here and now."""
    if type(tensor) not in PLAIN_TYPES:
        return f"a gradient is a {type(tensor).__name__}"
    if not tensor.is_cpu:
        return f"a gradient is on {tensor.device.type}"
    if is_tracing() or is_transformed():
        return "it was being traced or transformed"
    return mode_of_the_program() or loader.obstacle()


def _clip_with_norm(
    parameters: Tensors, max_norm: float, total_norm: Tensor, foreach: bool | None = None, **newer: Any
) -> None:
    if is_under_dynamo():
        _torch_clip_with_norm(parameters, max_norm, total_norm, foreach, **newer)
        return
    if clip.early_steppers:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        clip.refuse_late_clipping(parameters, float(max_norm))
    if newer or not _is_within(total_norm, float(max_norm)):
        started = tally.clock()
        _torch_clip_with_norm(parameters, max_norm, total_norm, foreach, **newer)
        if _last_place:
            tally.record(tally.CLIPPING, *_last_place, started, calls=0)


def _is_within(norm: Tensor, max_norm: float) -> bool:
    """False also where asking would make the host wait for a device."""
    if _obstacle(norm) or norm.dim() or not norm.is_floating_point() or _CODE.obstacle():
        return False
    return library.clip_factor(float(norm), max_norm) == 1
