"""Reads an optimizer of torch's for our step, which is a guest in it and leaves no trace."""

import functools
import weakref
from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from .._rules import adafactor, muon, sparse_adam, torchs
from .._runtime.rules import Rule
from .._runtime.tensors import NARROW_DTYPES
from .._runtime.torch_private import replaces_init_group
from .._state.options import Options
from .._state.settings import Family
from .._step.groups import Groups
from .._step.route import Way
from .._step.sort import Lot
from . import findings, options

FAMILIES = (
    *(torchs.Adam(), torchs.AdamW(), torchs.Adamax(), torchs.NAdam(), torchs.RAdam(), torchs.Adadelta()),
    *(torchs.Adagrad(), torchs.ASGD(), torchs.RMSprop(), torchs.Rprop(), torchs.SGD()),
    *(adafactor.Adafactor(), muon.Muon(), sparse_adam.SparseAdam()),
)
"""Each has the name of a class of torch.optim."""

PATCHED: dict[type[Optimizer], Family] = {}
"""Torch's classes that are patched now."""

_AS_TORCH = {rounding: Options(rounding=rounding) for rounding in options.ROUNDINGS}
_counts: weakref.WeakKeyDictionary[findings.Subject, int] = weakref.WeakKeyDictionary()  # of steps, for the noise


def is_goptims(cls: type) -> bool:
    """Asked without importing our classes, which a program under `run` must not see."""
    return isinstance(getattr(cls, "_family", None), Family)


def patched_class(optimizer: object) -> type[Optimizer] | None:
    """The nearest of the optimizer's classes that is patched."""
    own = type(optimizer)
    if own in PATCHED:
        return own
    if is_goptims(own):
        return None
    return next((cls for cls in own.__mro__ if cls in PATCHED), None)


def obstacle(optimizer: Optimizer, base: type[Optimizer]) -> str | None:
    """Why the optimizer's steps are torch's, whatever its tensors are."""
    if replaces_init_group(optimizer, base):
        return "it has its own _init_group"
    for group in optimizer.param_groups:
        if _has_wide_slots(PATCHED[base].rule(group)) and any(map(_steps_in_16_bits, group["params"])):
            return "torch keeps 16-bit state for 16-bit weights, where the kernel needs float32"
    return None


@functools.cache
def _has_wide_slots(rule: Rule) -> bool:
    return any(slot.wide for slot in rule.slots)


def _steps_in_16_bits(param: Tensor) -> bool:
    return param.dtype.to_real() in NARROW_DTYPES and (param.requires_grad or param.grad is not None)


def groups(optimizer: Optimizer, base: type[Optimizer]) -> Groups:
    rounding, count = options.rounding(), 1
    if rounding != "nearest":
        subject = findings.subject_of(optimizer)
        count = _counts[subject] = _counts.get(subject, 0) + 1
    return Groups(optimizer, PATCHED[base], _AS_TORCH[rounding], count, moments_like_weight=True, guest=True)


def left_to_torch(lots: Sequence[Lot]) -> tuple[int, str] | None:
    """The kernels take a whole step or none of it. This gives the first parameter that they leave, and why."""
    for lot in lots:
        if lot.route.way is Way.TORCH or lot.route.way is Way.REFUSED:
            return lot.rows[0].position, lot.route.reason
        if lot.rows[0].weight.is_mps:  # Metal has not run on a Mac yet
            return lot.rows[0].position, "the weight is on mps"
    return None
