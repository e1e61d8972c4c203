"""Makes `torch.optim.LBFGS` find its directions with our kernel.

`bystanders` times its steps from outside, less their closures, so this only tells the tally where they ran.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch.optim.lbfgs import LBFGS

from .._lbfgs import iteration as lbfgs
from .._runtime.torch_private import is_tracing, is_transformed, is_under_dynamo, lbfgs_params, mode_of_the_program
from . import cells, findings, tally

_OFF = "goptim.patch() is not on"
_absence: str | None = _OFF  # why torch's step is in its place, if it is


def install() -> Callable[[], None]:
    """Returns a function that undoes it."""
    undo, original = contextlib.ExitStack(), inspect.unwrap(LBFGS.step)
    is_torchs = getattr(original, "__module__", None) == LBFGS.__module__
    replaced = is_torchs and cells.replace(LBFGS.step, functools.partial(_step, original), undo)
    _set_absence(None if replaced else "another library has replaced its step")
    undo.callback(_set_absence, _OFF)
    return undo.close


def _set_absence(reason: str | None) -> None:
    global _absence
    _absence = reason


def obstacle(optimizer: LBFGS) -> str | None:
    """Why the whole of the next step is torch's."""
    params = lbfgs_params(optimizer)
    if reason := _absence or lbfgs.obstacle(params) or lbfgs.fault(optimizer):
        return reason
    if is_tracing() or is_transformed():
        return "it was being traced or transformed"
    alphas = optimizer.state.get(params[0], {}).get("al")
    if alphas is not None and len(alphas) != optimizer.param_groups[0]["history_size"]:
        return "its history_size has changed"
    return mode_of_the_program()


def _step(original: Callable[..., Any], self: LBFGS, closure: Callable[[], Any]) -> Any:
    if is_under_dynamo() or not callable(closure):
        return original(self, closure)
    if reason := obstacle(self):
        loss = original(self, closure)
    else:
        step = lbfgs.Step(self, closure)
        loss, reason = step.run(), step.reason
    tally.record_part(findings.name_of(type(self)), "" if reason else tally.kernel_for(lbfgs_params(self)[0]), reason)
    return loss
