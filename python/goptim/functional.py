"""Optimizer steps on tensors that the caller owns.

State starts as zeros. Each tensor may have its own float dtype and strides. A counter in `steps` is a
one-element tensor that holds the steps taken so far, and each call adds 1 to it.
"""

import itertools
import math
import numbers
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ._rules import torchs
from ._runtime.library import Row
from ._runtime.rules import COMPENSATION, COUNTER
from ._runtime.tensors import NARROW_DTYPES, refuse_tracing
from ._runtime.torch_private import increment_versions, outside_graph
from ._state.compensation import is_compensated
from ._state.floats import FLOAT16_MOMENTS
from ._state.options import DEFAULTS, overridden, unscaling_factor
from ._state.settings import Family, Settings, TorchBatch
from ._step import clip
from ._step.step import advance, torch_path_warning
from ._step.stepper import Call

__all__ = ["adam_step", "adamax_step", "adamax_update"]

_skips = itertools.count(1)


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
    rounding: str = "auto",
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
    group |= dict(decoupled_weight_decay=decoupled_weight_decay, amsgrad=amsgrad)
    settings = _settings(
        torchs.Adam(), group, bias_correction=bias_correction, max_grad_norm=max_grad_norm, rounding=rounding, seed=seed
    )
    state: dict[str, Any] = dict(step=steps, exp_avg=exp_avgs, exp_avg_sq=exp_avg_sqs, compensation=compensations)
    state["max_exp_avg_sq"] = maxima if amsgrad else None
    return _step_lists(settings, params, grads, state, div_scale)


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
    rounding: str = "auto",
    compensations: Iterable[Tensor | None] | None = None,
    seed: int = 0,
) -> Tensor | None:
    """One step of `goptim.Adamax`, in place. The keywords and the result are those of `adam_step`."""
    group = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, maximize=maximize)
    state: dict[str, Any] = dict(step=steps, exp_avg=exp_avgs, exp_inf=exp_infs, compensation=compensations)
    settings = _settings(
        torchs.Adamax(),
        group,
        bias_correction=bias_correction,
        max_grad_norm=max_grad_norm,
        rounding=rounding,
        seed=seed,
    )
    return _step_lists(settings, params, grads, state, div_scale)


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
    rounding: str = "auto",
    seed: int = 0,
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
    group = dict(lr=lr, betas=betas, eps=eps, weight_decay=0)
    settings = _settings(_AdamaxUpdate(), group, rounding=rounding, seed=seed)
    _step_lists(settings, [out], [grad], dict(step=[step], exp_avg=[exp_avg], exp_inf=[exp_inf]), None)
    return out


class _AdamaxUpdate(torchs.Adamax):
    """Its weight is an output, which no kernel reads."""

    name = "adamax_update"

    def torch_step(self, batch: TorchBatch) -> None:
        for out in batch.params:
            out.zero_()
        super().torch_step(batch)
        for out in batch.params:
            out.neg_()


def _settings(family: Family, group: dict[str, Any], **options: Any) -> Settings:
    return Settings(family, family.rule(group), group, overridden(DEFAULTS, options))


def _name_of(position: int) -> str:
    return f"parameter {position}"


def _warn_of_torch_path(position: int, reason: str) -> None:
    warnings.warn(torch_path_warning(_name_of(position), reason), stacklevel=2)


@outside_graph
def _step_lists(
    settings: Settings,
    params: Iterable[Tensor],
    grads: Iterable[Tensor | None],
    state: dict[str, Any],
    div_scale: float | Tensor | None,
) -> Tensor | None:
    refuse_tracing("goptim.functional")
    if refusal := settings.bad_number():
        raise refusal.raised()
    if settings.group["lr"] < 0:
        raise ValueError(f"Invalid learning rate: lr is {settings.group['lr']}")
    options = settings.options
    call = Call(unscaling_factor(div_scale), options.seed, options.max_grad_norm, on_torch_path=_warn_of_torch_path)
    rows = _rows(settings, params, grads, state)
    owned = [tensor for row in rows for tensor in (row.state or {}).values()]
    counters = [(row, (row.state or {})[COUNTER]) for row in rows]
    norm = advance([(settings, rows)], call)
    if norm is None or math.isfinite(norm.value):
        increment_versions(owned)  # the caller's moments may be in an autograd graph
        for row, counter in counters:
            _hand_back_counter(row, counter)
    else:
        clip.warn_of_skip(norm, next(_skips))
    return None if norm is None else clip.reported(norm)


def _hand_back_counter(row: Row, given: Tensor) -> None:
    """A step replaces a float32 counter that is full with a float64 one, which the caller's must then become."""
    counter = (row.state or {})[COUNTER]
    if counter.dtype == given.dtype:
        return
    if given.untyped_storage().nbytes() == given.element_size():
        given.data = counter
    else:
        message = "its float32 counter is full, and as a view it cannot be widened: keep the counters in int64"
        warnings.warn(f"{_name_of(row.position)}: {message}", stacklevel=2)


def _rows(settings: Settings, params: Iterable[Tensor], grads: Iterable[Any], state: dict[str, Any]) -> list[Row]:
    given = dict(param=params, grad=grads) | {key: tensors for key, tensors in state.items() if tensors is not None}
    if COMPENSATION in given and settings.options.rounding != "compensated":
        raise ValueError('compensations was given, but rounding is not "compensated"')
    columns = {}
    for key, tensors in given.items():
        if isinstance(tensors, Tensor):
            raise TypeError(f"{key}s must be a list of tensors, not a tensor")
        columns[key] = list(tensors)
        if len(columns[key]) != len(columns["param"]):
            raise ValueError(f"{key}s has length {len(columns[key])}, but params has length {len(columns['param'])}")
        for tensor in columns[key]:
            if not isinstance(tensor, Tensor) and not (tensor is None and key in ("grad", COMPENSATION)):
                raise TypeError(f"{key}s must hold tensors, but holds a {type(tensor).__name__}")
    rows = []
    for position, tensors in enumerate(zip(*columns.values(), strict=True)):
        own = {key: tensor for key, tensor in zip(columns, tensors, strict=True) if tensor is not None}
        if "grad" in own:
            param, grad = own.pop("param"), own.pop("grad")
            _check_usable_in_place(position, param, own, settings)
            rows.append(Row(position, param, grad, own))
    second_moments = [columns[slot.name] for slot in settings.rule.slots if slot.quantity == "second"]
    if any(moment.dtype == torch.float16 for moments in second_moments for moment in moments):
        warnings.warn(FLOAT16_MOMENTS, stacklevel=2)
    return rows


def _check_usable_in_place(position: int, param: Tensor, state: Mapping[str, Tensor], settings: Settings) -> None:
    """A step would make or move these tensors, and the caller would never see the result."""
    counter, problem = state[COUNTER], None
    if is_compensated(param, settings) and COMPENSATION not in state:
        problem = 'rounding="compensated" needs an int16 tensor in compensations'
    elif not counter.is_cpu:
        problem = f"its counter in steps is on {counter.device}, but must be on the CPU"
    elif counter.dtype in NARROW_DTYPES:
        problem = f"its counter in steps is {counter.dtype}, which cannot count far: use float32 or int64"
    if problem:
        raise ValueError(f"{_name_of(position)}: {problem}")
