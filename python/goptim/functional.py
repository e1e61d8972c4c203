"""Optimizer steps on tensors that the caller owns.

State starts as zeros. Each tensor may have its own float dtype and strides. A counter in `steps` is a
one-element tensor that holds the steps taken so far, and each call adds 1 to it.
"""

import numbers
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from ._runtime import library as _library
from ._runtime.tensors import refuse_tracing
from ._state import slots as _state
from ._state.settings import (
    ADAM,
    ADAMAX,
    ADAMAX_UPDATE,
    AMSGRAD,
    NARROW_DTYPES,
    Settings,
    check_options,
    checked_max_grad_norm,
    checked_seed,
    unscaling_factor,
)
from ._step import clip as _clip
from ._step import step as _step
from ._step.route import Work

__all__ = ["adam_step", "adamax_step", "adamax_update"]


def adam_step(
    params: Iterable[Tensor],
    grads: Iterable[Tensor | None],
    exp_avgs: Iterable[Tensor],
    exp_avg_sqs: Iterable[Tensor],
    steps: Iterable[Tensor],
    *,
    lr: float | Tensor,
    betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0,
    decoupled_weight_decay: bool = False,
    amsgrad: bool = False,
    max_exp_avg_sqs: Iterable[Tensor] | None = None,
    maximize: bool = False,
    bias_correction: bool = True,
    div_scale: float | Tensor | None = None,
    max_grad_norm: float | None = None,
    rounding: str = "nearest",
    compensations: Iterable[Tensor | None] | None = None,
    seed: int = 0,
) -> Tensor | None:
    """One step of `goptim.Adam`, in place, or of `goptim.AdamW` with `decoupled_weight_decay=True`.

    `amsgrad` needs `max_exp_avg_sqs`. `rounding="compensated"` needs `compensations`: an int16 tensor for each
    16-bit weight. A parameter whose gradient is None is skipped. Returns the gradient norm if `max_grad_norm` is set.
    """
    maxima = list(max_exp_avg_sqs or ())
    if maxima and not amsgrad:
        raise ValueError("max_exp_avg_sqs was given, but amsgrad is False")
    group = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, maximize=maximize)
    group["decoupled_weight_decay"] = decoupled_weight_decay
    settings = Settings(AMSGRAD if amsgrad else ADAM, group, None, bias_correction, rounding)
    state: dict[str, Any] = dict(step=steps, exp_avg=exp_avgs, exp_avg_sq=exp_avg_sqs, compensation=compensations)
    state["max_exp_avg_sq"] = maxima if amsgrad else None
    return _step_lists(settings, params, grads, state, div_scale, max_grad_norm, seed)


def adamax_step(
    params: Iterable[Tensor],
    grads: Iterable[Tensor | None],
    exp_avgs: Iterable[Tensor],
    exp_infs: Iterable[Tensor],
    steps: Iterable[Tensor],
    *,
    lr: float | Tensor,
    betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0,
    maximize: bool = False,
    bias_correction: bool = True,
    div_scale: float | Tensor | None = None,
    max_grad_norm: float | None = None,
    rounding: str = "nearest",
    compensations: Iterable[Tensor | None] | None = None,
    seed: int = 0,
) -> Tensor | None:
    """One step of `goptim.Adamax`, in place. The keywords and the result are those of `adam_step`."""
    group = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, maximize=maximize)
    state: dict[str, Any] = dict(step=steps, exp_avg=exp_avgs, exp_inf=exp_infs, compensation=compensations)
    settings = Settings(ADAMAX, group, None, bias_correction, rounding)
    return _step_lists(settings, params, grads, state, div_scale, max_grad_norm, seed)


def adamax_update(
    grad: Tensor,
    exp_avg: Tensor,
    exp_inf: Tensor,
    step: Tensor | int,
    *,
    lr: float | Tensor,
    betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
    eps: float = 1e-8,
    out: Tensor | None = None,
) -> Tensor:
    """Advances Adamax's moments, and returns the tensor to subtract from the weights.

    `step` is a counter, which is advanced, or the plain number of this step, from 1. The result is written
    to `out` if that is given. Otherwise it has the gradient's dtype.

    Example:
        >>> import torch
        >>> adamax_update(torch.ones(2), torch.zeros(2), torch.zeros(2), torch.tensor(0.0), lr=0.1)
        tensor([0.1000, 0.1000])
    """
    if not isinstance(grad, Tensor):
        raise TypeError(f"grad must be a tensor, not {type(grad).__name__}")
    if isinstance(step, numbers.Real):
        if not float(step) >= 1:
            raise ValueError(f"Invalid step: {step}. As a plain number it is this step's, and the first is 1")
        step = torch.tensor(float(step) - 1, dtype=torch.float64, device="cpu")
    if out is None:
        out = torch.empty_like(grad)
    settings = Settings(ADAMAX_UPDATE, dict(lr=lr, betas=betas, eps=eps, weight_decay=0))
    _step_lists(settings, [out], [grad], dict(step=[step], exp_avg=[exp_avg], exp_inf=[exp_inf]), None, None, 0)
    return out


@_disable_dynamo
def _step_lists(
    settings: Settings,
    params: Iterable[Tensor],
    grads: Iterable[Tensor | None],
    state: dict[str, Any],
    div_scale: float | Tensor | None,
    max_grad_norm: float | None,
    seed: int,
) -> Tensor | None:
    refuse_tracing("goptim.functional")
    check_options(None, settings.rounding)
    settings.check_numbers()
    if settings.group["lr"] < 0:
        raise ValueError(f"Invalid learning rate: lr is {settings.group['lr']}")
    grad_scale, seed, works = unscaling_factor(div_scale), checked_seed(seed), _works(settings, params, grads, state)
    if max_grad_norm is None:
        _advance(settings, works, grad_scale, seed)
        return None
    norm, clipping_scale = _clip.clip([work.grad for work in works], grad_scale, checked_max_grad_norm(max_grad_norm))
    if clipping_scale is not None:
        _advance(settings, works, clipping_scale, seed)
    return norm


def _advance(settings: Settings, works: list[Work], grad_scale: float, seed: int) -> None:
    keys = _state.row_keys(settings)
    rows = [(work.position, work.param, work.grad, *map(work.state.get, keys)) for work in works]
    try:
        _library.step([(settings.hyper(), rows)], grad_scale, seed)
    except _library.TensorError:  # Nothing was written. The general path prepares the tensors, or names what is wrong.
        for work in works:
            _check_usable_in_place(work)
        with torch.no_grad():
            _step.step(works, grad_scale, seed, warn=True)
    # The caller's moments may be in an autograd graph.
    torch._C._increment_version([tensor for work in works for tensor in work.state.values()])


def _works(settings: Settings, params: Iterable[Tensor], grads: Iterable[Any], state: dict[str, Any]) -> list[Work]:
    given = dict(param=params, grad=grads) | {key: tensors for key, tensors in state.items() if tensors is not None}
    if _state.COMPENSATION in given and settings.rounding != "compensated":
        raise ValueError('compensations was given, but rounding is not "compensated"')
    columns = {}
    for key, tensors in given.items():
        if isinstance(tensors, Tensor):
            raise TypeError(f"{key}s must be a list of tensors, not a tensor")
        columns[key] = list(tensors)
        if len(columns[key]) != len(columns["param"]):
            raise ValueError(f"{key}s has length {len(columns[key])}, but params has length {len(columns['param'])}")
        for tensor in columns[key]:
            if not isinstance(tensor, Tensor) and not (tensor is None and key in ("grad", _state.COMPENSATION)):
                raise TypeError(f"{key}s must hold tensors, but holds a {type(tensor).__name__}")
    works = []
    for position, row in enumerate(zip(*columns.values(), strict=True)):
        own = {key: tensor for key, tensor in zip(columns, row, strict=True) if tensor is not None}
        if "grad" in own:
            works.append(Work(position, f"parameter {position}", own.pop("param"), own.pop("grad"), own, settings))
    return works


def _check_usable_in_place(work: Work) -> None:
    """The general path would make or move these tensors, and the caller would never see the result."""
    if _state.is_compensated(work.param, work.settings) and _state.COMPENSATION not in work.state:
        raise ValueError(f'{work.name}: rounding="compensated" needs an int16 tensor in compensations')
    if not work.state["step"].is_cpu:
        raise ValueError(f"{work.name}: its counter in steps is on {work.state['step'].device}, but must be on the CPU")
    if (dtype := work.state["step"].dtype) in NARROW_DTYPES:
        raise ValueError(f"{work.name}: its counter in steps is {dtype}, which cannot count far: use float32 or int64")
