"""The methods that `patch` gives other packages' optimizers."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from .._runtime.torch_private import is_observed, is_under_dynamo
from . import findings, guests, tally, worthwhile

Step = Callable[..., Any]


def innermost_step(original: Step) -> Step:
    """It runs inside the class's decorators, in place of `original`."""

    def step(self: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        if is_under_dynamo():
            tally.warn_if_rounding_is_idle(self)
            return original(self, closure)
        host, loss = _host(self, original), None
        if host is None:
            return original(self, closure)
        if host.stepping and any(self.param_groups[0].get(key) != value for key, value in host.stepping.items()):
            return original(self, closure)
        if closure is not None:
            with torch.set_grad_enabled(host.closure_has_grad):
                loss = closure()
        started = tally.begin_step(self)
        if reason := guests.obstacle(self, host, started.subject) or guests.step(self, host, started.subject.steps + 1):
            started.subject.kernels = ""
            original(self)
            tally.end_step(started, reason=reason)
        elif kernels := _kernels_of(self, started.subject):
            tally.end_step(started, kernels)
        return loss

    return step


def with_shortcut(hooked: Step) -> Step:
    """Kernels need nothing from torch's two wrappers, which take longer than a small network's step."""
    original = inspect.unwrap(hooked)

    @functools.wraps(hooked)
    def step(*arguments: Any, **keywords: Any) -> Any:
        no_closure = not keywords and (len(arguments) == 1 or (len(arguments) == 2 and arguments[1] is None))
        if no_closure and not is_under_dynamo() and _steps_unobserved(arguments[0], original):
            return None
        return hooked(*arguments, **keywords)

    return step


def _steps_unobserved(optimizer: Optimizer, original: Step) -> bool:
    """False means that nothing has changed."""
    host = _host(optimizer, original)
    if host is None or is_observed(optimizer):
        return False
    subject = findings.subject_of(optimizer)
    if not (kernels := subject.kernels):
        return _steps_alone(optimizer, original, worthwhile.standing_reason(subject))
    started = tally.begin_step(optimizer)
    if guests.obstacle(optimizer, host, subject) or guests.step(optimizer, host, subject.steps + 1):
        return False
    tally.end_step(started, kernels)
    return True


def _steps_alone(optimizer: Optimizer, original: Step, reason: str) -> bool:
    """Torch's own step, whose wrappers take as long as our counting. Without them, the patch costs it nothing."""
    if not reason or optimizer.defaults.get("differentiable"):
        return False
    started = tally.begin_step(optimizer)
    with torch.set_grad_enabled(False):
        original(optimizer)
    tally.end_step(started, reason=reason)
    return True


def _host(optimizer: Optimizer, original: Step) -> guests.Host | None:
    """None also if it has borrowed the step of another class than its own."""
    base = guests.patched_class(optimizer)
    host = None if base is None else guests.PATCHED[base]
    return host if host is not None and host.code.functions[0] is original else None


def _kernels_of(optimizer: Optimizer, subject: findings.Subject) -> str:
    """Empty until it has stepped something."""
    if not subject.kernels:
        kernels = {tally.kernel_for(param) for param in findings.params_of(optimizer) if param.grad is not None}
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
