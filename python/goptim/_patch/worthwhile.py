"""The steps that torch makes sooner than the kernels would. The benchmark's `sweep` cases find these limits."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._runtime.tensors import PLAIN_TYPES
from .._runtime.torch_private import sparse_parts
from .._state.settings import Family
from . import findings, options

_NARROWEST_ROW, _FEWEST_VALUES = 64, 1 << 21
_FEWEST_PRODUCTS = _FEWEST_COPIED = 1 << 17
_STEPS_BETWEEN_ASKING = 32


def obstacle(optimizer: Optimizer, family: Family) -> str | None:
    """None also if the kernels are wanted for their rounding, or took the last step, which saves asking in each."""
    judge, subject = _JUDGES.get(family.name), findings.subject_of(optimizer)
    subject.quicker_alone = ""
    if judge is not None and options.rounding() == "nearest" and not subject.kernels:
        params = [param for group in optimizer.param_groups for param in group["params"] if param.grad is not None]
        subject.quicker_alone = judge(params) or ""
    return subject.quicker_alone or None


def standing_reason(subject: findings.Subject) -> str:
    """The last step's, unless it is time to ask again. Asking takes about as long as such a step."""
    return subject.quicker_alone if subject.steps % _STEPS_BETWEEN_ASKING and options.rounding() == "nearest" else ""


def _for_sgd(params: list[Tensor]) -> str | None:
    return _few_lookups([param.grad for param in params if param.grad is not None]) or _gaps(params)


def _gaps(params: list[Tensor]) -> str | None:
    """The kernels copy such a weight in and out, which takes longer than so short a formula."""
    strided = (one for one in params if type(one) in PLAIN_TYPES and one.layout == torch.strided and not one.is_nested)
    large = (one for one in strided if one.numel() >= _FEWEST_COPIED and not one.is_contiguous())
    has_gaps = any(torch.empty_like(one, device="meta").stride() != one.stride() for one in large)
    return "its own code is quicker for a weight with gaps between its elements" if has_gaps else None


def _few_lookups(grads: list[Tensor]) -> str | None:
    """Torch adds each lookup to the table as it comes. The kernel sorts them first, in order to use every thread."""
    sparse = [sparse_parts(grad)[1] for grad in grads if grad.is_sparse]
    if not sparse or any(one.numel() >= max(_FEWEST_VALUES, _NARROWEST_ROW * one.shape[0]) for one in sparse):
        return None
    return "its own code is quicker for a sparse gradient of so few or such short rows"


def _small_matrices(params: list[Tensor]) -> str | None:
    """The products are torch's either way, and each matrix costs the kernels two calls."""
    products = sum(param.numel() * min(param.shape, default=0) for param in params)
    return "its own code is quicker for such small matrices" if products < _FEWEST_PRODUCTS * len(params) else None


_JUDGES: dict[str, Callable[[list[Tensor]], str | None]] = {"SGD": _for_sgd, "Muon": _small_matrices}
