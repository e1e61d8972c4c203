"""Checks the update kernels, the codecs and the norm against the textbook formulas in float64."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _optimizers, functional
from ..._optim.explain import explain
from ..._runtime.library import ROUNDINGS
from ..._runtime.tensors import NARROW_DTYPES
from ..._state import int8 as _quant
from .compare import FLOATS, MismatchError, require_rounding, widened

# Far from the defaults, so that within three steps every term counts.
_LR, _BETA1, _BETA2, _EPS, _DECAY = 0.1, 0.8, 0.6, 0.1, 0.2
_LOSS_SCALE, _MAX_NORM = 3.0, 20.0
_STEPS = 3
_SHAPE = (67, 131)  # large enough for 8-bit state, and no multiple of any vector or block
_SHAPE_FOR_THREADS = (521, 1031)
_SLACK = 2e-6

_RULES: dict[str, tuple[str, dict[str, Any]]] = {
    "AdamW": ("AdamW", {}),
    "Adam with amsgrad and maximize": ("Adam", {"amsgrad": True, "maximize": True}),
    "Adamax": ("Adamax", {}),
}


class Mix(NamedTuple):
    rule: str
    weight: torch.dtype
    grad: torch.dtype
    state: torch.dtype
    rounding: str = "nearest"
    awkward: bool = False  # strided, loss-scaled and clipped
    shape: tuple[int, int] = _SHAPE

    def __str__(self) -> str:
        text = f"{self.rule}, {self.weight} weights, {self.grad} gradients, {self.state} state, {self.rounding}"
        return text.replace("torch.", "") + ", strided and clipped" * self.awkward


def checks(device: str, backend: str) -> Iterator[tuple[str, Callable[[], None]]]:
    for mix in _mixes(on_cpu=device == "cpu"):
        yield str(mix), functools.partial(_check_steps, mix, device, backend)
    yield "adamax_update", functools.partial(_check_adamax_update, device)


def _mixes(on_cpu: bool) -> Iterator[Mix]:
    states = (*FLOATS, torch.int8) if on_cpu else FLOATS
    for rule, weight, state, rounding in itertools.product(_RULES, FLOATS, states, ROUNDINGS):
        if rounding == "nearest" or weight in NARROW_DTYPES or state in NARROW_DTYPES:
            yield Mix(rule, weight, weight, state, rounding)
    for rule, weight, grad in itertools.product(_RULES, FLOATS, FLOATS):
        yield Mix(rule, weight, grad, torch.float32, awkward=True)
    for rule in _RULES:
        yield Mix(rule, torch.float32, torch.float32, torch.float32, shape=_SHAPE_FOR_THREADS)
        if on_cpu:
            yield Mix(rule, torch.float64, torch.float64, torch.float64)


def _reference(rule: str, step: int, weight: Tensor, grad: Tensor, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The next weight and moments. A moment that is missing is zero."""
    name, options = _RULES[rule]
    zero = torch.zeros_like(weight)
    grad = -grad if options.get("maximize") else grad
    if name == "AdamW":
        weight = weight * (1 - _LR * _DECAY)
    else:
        grad = grad + _DECAY * weight
    new = {"exp_avg": _BETA1 * state.get("exp_avg", zero) + (1 - _BETA1) * grad}
    if name == "Adamax":
        divisor = new["exp_inf"] = torch.maximum(_BETA2 * state.get("exp_inf", zero), grad.abs() + _EPS)
    else:
        second = new["exp_avg_sq"] = _BETA2 * state.get("exp_avg_sq", zero) + (1 - _BETA2) * grad**2
        if options.get("amsgrad"):
            second = new["max_exp_avg_sq"] = torch.maximum(state.get("max_exp_avg_sq", zero), second)
        divisor = (second / (1 - _BETA2**step)).sqrt() + _EPS
    return {"weight": weight - _LR * new["exp_avg"] / (1 - _BETA1**step) / divisor, **new}


def _moment(state: dict[str, Tensor], key: str) -> Tensor:
    if state[key].dtype == torch.int8:
        return widened(_quant.decode(state[key], state[f"{key}_scale"], signed=key == "exp_avg"))
    return widened(state[key])


def _check_steps(mix: Mix, device: str, backend: str) -> None:
    generator = torch.Generator().manual_seed(0)

    def normal(dtype: torch.dtype) -> Tensor:
        rows, columns = mix.shape
        if mix.awkward:
            return torch.randn(columns, 2 * rows, generator=generator).to(device, dtype)[:, 1::2].t()
        return torch.randn(rows, columns, generator=generator).to(device, dtype)

    param = torch.nn.Parameter(normal(mix.weight))
    param.grad_dtype = mix.grad  # type: ignore[attr-defined,unused-ignore]
    name, options = _RULES[mix.rule]
    options = options | {"state_dtype": mix.state, "rounding": mix.rounding}
    optimizer = getattr(_optimizers, name)(
        [param], _LR, (_BETA1, _BETA2), _EPS, _DECAY, max_grad_norm=_MAX_NORM if mix.awkward else None, **options
    )
    slack = 1e-14 if mix.weight == torch.float64 else _SLACK
    weight = widened(param)
    moments: dict[str, Tensor] = {}
    for step in range(1, _STEPS + 1):
        param.grad = normal(mix.grad)
        grad = widened(param.grad)
        (route,) = explain(optimizer)
        if route.backend != ("portable" if mix.weight == torch.float64 else backend):
            raise MismatchError(f"its back end is {route.backend}: {route.reason}")
        optimizer.step(div_scale=_LOSS_SCALE if mix.awkward else None)
        if mix.awkward:
            norm = (grad / _LOSS_SCALE).square().sum().sqrt()
            require_rounding("grad_norm", widened(optimizer.grad_norm), norm, torch.float32, slack=slack)
            grad = grad / _LOSS_SCALE * (_MAX_NORM / (norm + 1e-6)).clamp(max=1)

        want = _reference(mix.rule, step, weight, grad, moments)
        moments = {key: _moment(optimizer.state[param], key) for key in want if key != "weight"}
        for key, got in {"weight": widened(param), **moments}.items():
            dtype = mix.weight if key == "weight" else mix.state
            stochastic = _rounds_at_random(dtype, mix.rounding, key)
            require_rounding(f"{key} after step {step}", got, want[key], dtype, slack=slack, stochastic=stochastic)
        # Each step starts from what was stored. A compensated weight must instead track the unrounded one.
        weight = want["weight"] if mix.rounding == "compensated" and mix.weight in NARROW_DTYPES else widened(param)


def _rounds_at_random(dtype: torch.dtype, rounding: str, key: str) -> bool:
    if dtype in NARROW_DTYPES:
        return rounding == "stochastic" if key == "weight" else rounding != "nearest"
    return dtype == torch.int8


def _check_adamax_update(device: str) -> None:
    grad, first, second = torch.rand(3, *_SHAPE, generator=torch.Generator().manual_seed(0)).to(device)
    state = {"exp_avg": widened(first), "exp_inf": widened(second)}
    want = _reference("Adamax", _STEPS, widened(torch.zeros_like(grad)), widened(grad), state)
    counter = torch.tensor(_STEPS - 1.0)
    update = functional.adamax_update(grad, first, second, counter, lr=_LR, betas=(_BETA1, _BETA2), eps=_EPS)
    for key, got in {"weight": -update, "exp_avg": first, "exp_inf": second}.items():
        require_rounding(key, widened(got), want[key], torch.float32, slack=_SLACK)
