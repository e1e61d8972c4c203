"""The methods that `patch` gives torch's optimizers."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._optim import standin
from .._runtime import signals
from .._runtime.torch_private import is_observed, is_under_dynamo, version_sum
from .._state.settings import unscaling_factor
from .._step.scaler import unscale
from . import tally

Step = Callable[..., Any]

# The optimizers whose last step ran on kernels, each with what the tally counts for it.
_on_kernels: weakref.WeakKeyDictionary[Optimizer, tally.Entry] = weakref.WeakKeyDictionary()


def innermost_step(original: Step) -> Step:
    """It runs inside torch's decorators, in place of `original`."""

    def step(self: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        base = None if is_under_dynamo() else standin.patched_class(self)
        if base is None:
            return original(self, closure)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        reason = _step_or_say_why_not(self, base)
        if reason:
            _on_kernels.pop(self, None)
            tally.record(type(self).__name__, reason=reason)
            original(self)
        else:
            _count_kernel_step(self)
        return loss

    return step


def with_shortcut(decorated: Step) -> Step:
    """Kernels need nothing from torch's decorator, which costs a small network a fifth of its step."""

    @functools.wraps(decorated)
    def step(self: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        base = None if closure is not None or is_under_dynamo() else standin.patched_class(self)
        entry = None if base is None else _on_kernels.get(self)
        if entry is None or base is None or _step_or_say_why_not(self, base):
            return decorated(self, closure)
        tally.counts[entry] += 1
        return None

    return step


def _step_or_say_why_not(optimizer: Optimizer, base: type[Optimizer]) -> str | None:
    """With a reason, nothing has changed."""
    reason = standin.obstacle(optimizer, base)
    if reason:
        return reason
    params: list[Tensor] = []
    for group in optimizer.param_groups:
        params += group["params"]
    # At once, since a step on a GPU is often bound by Python.
    trained = next((param for param in params if param.requires_grad), None)
    if trained is not None and not (trained.is_cpu or trained.is_mps):
        return f"the weight is on {trained.device.type}"
    # GradScaler sets these two around the step of a fused=True optimizer.
    found_inf, loss_scale = getattr(optimizer, "found_inf", None), getattr(optimizer, "grad_scale", None)
    if found_inf is not None and float(found_inf):
        return "GradScaler found an overflow"  # torch skips the update, but still creates the state

    ours, versions = standin.of(optimizer, base), None
    try:
        versions = version_sum(params)
        ours._advance(ours._everything(), unscaling_factor(loss_scale))
    except Exception as error:
        if versions is not None and version_sum(params) != versions:
            raise  # a second step must not follow
        if signals.raised_by_handler(error):
            raise  # the program's own, such as a time limit
        return str(error).partition("\n")[0] or type(error).__name__
    if loss_scale is not None:
        unscale(params, loss_scale)
    return None


def _count_kernel_step(optimizer: Optimizer) -> None:
    if optimizer not in _on_kernels:
        params = (param for group in optimizer.param_groups for param in group["params"])
        kernels = {tally.kernel_for(param) for param in params if param.grad is not None}
        if not kernels:
            return
        _on_kernels[optimizer] = tally.Entry(type(optimizer).__name__, " and the ".join(sorted(kernels)), "")
    tally.counts[_on_kernels[optimizer]] += 1


def lean_zero_grad(original: Callable[[Optimizer, bool], None]) -> Callable[[Optimizer, bool], None]:
    """For a small network, most of torch's time goes to marking the call for a profiler that is not there."""

    @functools.wraps(original)
    def zero_grad(self: Optimizer, set_to_none: bool = True) -> None:
        if is_under_dynamo() or not set_to_none or type(self) not in standin.PATCHED or is_observed(self):
            original(self, set_to_none)
            return
        for group in self.param_groups:
            for param in group["params"]:
                param.grad = None

    return zero_grad
