"""Lets one of our classes step the groups and the state of a torch optimizer, for `patch` and `explain`."""

import functools
from typing import Any, NoReturn

from torch import Tensor
from torch.optim import Optimizer

from .._runtime.rules import Rule
from .._runtime.tensors import NARROW_DTYPES
from .._runtime.torch_private import replaces_init_group
from .base import NativeOptimizer

PATCHED: dict[type[Optimizer], type[NativeOptimizer]] = {}
"""Torch's classes that are patched now, each with ours."""

# A group's key of such a name means nothing to torch, so it must not switch on an option of ours.
_OWN_OPTIONS = frozenset(("state_dtype", "bias_correction", "rounding", "max_grad_norm", "seed", "lazy", "offload"))


class NoKernelError(RuntimeError):
    """Some parameter takes no kernel, so the whole step is torch's. Nothing was written."""


def patched_class(optimizer: object) -> type[Optimizer] | None:
    """The nearest of the optimizer's classes that is patched."""
    if type(optimizer).__hash__ is None:  # as a dataclass is. The patch keeps optimizers as keys.
        return None
    for cls in type(optimizer).__mro__:
        if cls in PATCHED:
            return None if isinstance(optimizer, NativeOptimizer) else cls
    return None


def obstacle(optimizer: Optimizer, base: type[Optimizer]) -> str | None:
    """Why the optimizer's steps are torch's, whatever its tensors are."""
    if replaces_init_group(optimizer, base):
        return "it has its own _init_group"
    for group in optimizer.param_groups:
        if not _OWN_OPTIONS.isdisjoint(group):
            return (
                f"a group has the key {min(_OWN_OPTIONS.intersection(group))!r}, which goptim would take as an option"
            )
        if _has_wide_slots(PATCHED[base]._rule(group)) and any(map(_steps_in_16_bits, group["params"])):
            return "torch keeps 16-bit state for 16-bit weights, where the kernel needs float32"
    return None


@functools.cache
def _has_wide_slots(rule: Rule) -> bool:
    return any(slot.wide for slot in rule.slots)


def _steps_in_16_bits(param: Tensor) -> bool:
    return param.dtype.to_real() in NARROW_DTYPES and (param.requires_grad or param.grad is not None)


def of(optimizer: Optimizer, base: type[Optimizer]) -> NativeOptimizer:
    """It is made for one use, so that the optimizer keeps no trace of it and may swap its groups or its state."""
    family = PATCHED[base]
    standin = family.__new__(family)
    vars(standin).update(_options(family))  # type: ignore[arg-type]  # mypy doubts that a class has a hash
    standin.defaults = optimizer.defaults
    standin.param_groups = optimizer.param_groups
    standin.state = optimizer.state
    return standin


@functools.cache
def _options(family: type[NativeOptimizer]) -> dict[str, Any]:
    """Those under which our class behaves as torch's."""
    bare = family.__new__(family)
    bare._set_options(None, None, "nearest", 0)
    return vars(bare) | {"_moments_like_weight": True, "_on_torch_path": _refuse, "_warn_of_hazards": _keep_quiet}


def _keep_quiet(*_: object) -> None:
    """The state is torch's choice, and the remedies are options that its classes lack."""


def _refuse(_position: int, reason: str) -> NoReturn:
    raise NoKernelError(reason)
