"""The methods that `patch` gives torch's optimizers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._runtime import loader
from .._runtime.library import Refusal
from .._runtime.torch_private import is_observed, is_under_dynamo
from .._state.options import unscaling_factor
from .._step.scaler import unscale
from .._step.sort import sort
from .._step.step import Call, Caller
from .._step.step import step as step_lots
from . import findings, guests, tally

Step = Callable[..., Any]


def innermost_step(original: Step) -> Step:
    """It runs inside torch's decorators, in place of `original`."""

    def step(self: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        if is_under_dynamo():
            tally.warn_if_rounding_is_idle(self)
            return original(self, closure)
        base = guests.patched_class(self)
        if base is None:
            return original(self, closure)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        started = tally.begin_step(self)
        reason = _step_or_say_why_not(self, base)
        if reason:
            started.subject.kernels = ""
            original(self)
            tally.end_step(started, reason=reason)
        elif kernels := _kernels_of(self, started.subject):
            tally.end_step(started, kernels)
        return loss

    return step


def with_shortcut(decorated: Step) -> Step:
    """Kernels need nothing from torch's decorator, which costs a small network a fifth of its step."""

    @functools.wraps(decorated)
    def step(self: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        base = None if closure is not None or is_under_dynamo() else guests.patched_class(self)
        kernels = "" if base is None else findings.subject_of(self).kernels
        if base is None or not kernels:
            return decorated(self, closure)
        started = tally.begin_step(self)
        if _step_or_say_why_not(self, base):
            return decorated(self, closure)
        tally.end_step(started, kernels)
        return None

    return step


def _step_or_say_why_not(optimizer: Optimizer, base: type[Optimizer]) -> str | None:
    """With a reason, nothing has changed."""
    reason = guests.obstacle(optimizer, base)
    if reason:
        return reason
    params: list[Tensor] = []
    for group in optimizer.param_groups:
        params += group["params"]
    # At once, since a step on a GPU is often bound by Python.
    trained = next((param for param in params if param.requires_grad), None)
    if trained is not None and not trained.is_cpu:
        return f"the weight is on {trained.device.type}"
    if reason := loader.obstacle():  # only now, so that a program on a GPU never starts Go
        return reason
    # GradScaler sets these two around the step of a fused=True optimizer.
    found_inf, loss_scale = getattr(optimizer, "found_inf", None), getattr(optimizer, "grad_scale", None)
    if found_inf is not None and float(found_inf):
        return tally.OVERFLOW

    groups = guests.groups(optimizer, base)
    lots = sort(groups.runs(groups.everything()))
    if left := guests.left_to_torch(lots):
        return left[1]
    outcome = step_lots(lots, Caller(optimizer.state, groups.name_of), Call(unscaling_factor(loss_scale)))
    if isinstance(outcome, Refusal):
        return str(outcome.raised(groups.name_of))
    if loss_scale is not None:
        unscale(params, loss_scale)
    return None


def _kernels_of(optimizer: Optimizer, subject: findings.Subject) -> str:
    """Empty until it has stepped something."""
    if not subject.kernels:
        params = (param for group in optimizer.param_groups for param in group["params"])
        kernels = {tally.kernel_for(param) for param in params if param.grad is not None}
        subject.kernels = " and ".join(sorted(kernels))
    return subject.kernels


def lean_zero_grad(original: Callable[[Optimizer, bool], None]) -> Callable[[Optimizer, bool], None]:
    """For a small network, most of torch's time goes to marking the call for a profiler that is not there."""

    @functools.wraps(original)
    def zero_grad(self: Optimizer, set_to_none: bool = True) -> None:
        if is_under_dynamo() or not set_to_none or type(self) not in guests.PATCHED or is_observed(self):
            original(self, set_to_none)
            return
        for group in self.param_groups:
            for param in group["params"]:
                param.grad = None

    return zero_grad
