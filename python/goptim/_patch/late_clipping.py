"""Guards the ways of clipping that are not ours, which would find no gradients after `step_in_backward`."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import Tensor
from torch.nn.utils import clip_grad_value_

from .._runtime.torch_private import is_under_dynamo
from .._step import clip
from . import cells

_guarded_classes: set[type] = set()


def install() -> Callable[[], None]:
    """Returns a function that undoes it. `clipping` has torch's other functions."""
    undo = contextlib.ExitStack()
    cells.replace(clip_grad_value_, _guarded(inspect.unwrap(clip_grad_value_), "clip_value"), undo)
    return undo.close


def guard_accelerate() -> None:
    """Its clipping shows torch only the parameters that have a gradient, so no patch of torch would see it.

    Only a program that steps in backward calls this. The guard stays, and does nothing once no optimizer does so.
    """
    accelerator = getattr(sys.modules.get("accelerate.accelerator"), "Accelerator", None)
    if accelerator is not None and accelerator not in _guarded_classes:
        _guarded_classes.add(accelerator)
        accelerator.clip_grad_norm_ = _guarded(accelerator.clip_grad_norm_, "max_norm")


def _guarded(original: cells.Function, limit: str) -> cells.Function:
    """`original` takes `parameters`, and its limit under that name."""

    @functools.wraps(original)
    def guarded(*arguments: Any, **keywords: Any) -> Any:
        if is_under_dynamo() or not clip.early_steppers or _is_trainers(sys._getframe(1)):
            return original(*arguments, **keywords)
        call = inspect.signature(original).bind(*arguments, **keywords)
        if {"parameters", limit} <= call.arguments.keys():
            given = call.arguments["parameters"]
            call.arguments["parameters"] = params = [given] if isinstance(given, Tensor) else list(given)
            clip.refuse_late_clipping(params, float(call.arguments[limit]))
        return original(*call.args, **call.kwargs)

    return guarded


def _is_trainers(caller: FrameType) -> bool:
    """Trainer clips without being asked to, so `step()` only warns of it."""
    return caller.f_globals.get("__name__") == "transformers.trainer"
