"""Skips torch's wrapper around a step while nothing needs it."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from .._runtime.torch_private import is_observed

Loss = TypeVar("Loss")
Arguments = ParamSpec("Arguments")


def lean(plain: Callable[Arguments, Loss], observed: Callable[Arguments, Loss]) -> Callable[Arguments, Loss]:
    """Torch's wrapper takes longer than a small network's step, so it runs only if a hook or a profiler watches."""

    @functools.wraps(plain)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Loss:
        optimizer: Any = args[0]
        if torch.compiler.is_compiling() or is_observed(optimizer):
            return observed(*args, **kwargs)
        return plain(*args, **kwargs)

    return wrapper
