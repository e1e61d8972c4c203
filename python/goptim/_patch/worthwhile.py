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
_MOST_TENSORS, _MOST_IN_ONE_PASS, _MOST_IN_PASSES = 8, 1 << 22, 1 << 17
_STEPS_BETWEEN_ASKING = 32
STEPS_BEFORE_SETTLING = 8 * _STEPS_BETWEEN_ASKING


def obstacle(optimizer: Optimizer, family: Family) -> str | None:
    """None also if the kernels are wanted for their rounding. While they take the steps, it asks only now and then."""
    if (judge := _JUDGES.get(family.name)) is None:
        return None
    subject = findings.subject_of(optimizer)
    subject.quicker_alone = ""
    if options.rounding() == "nearest" and not (subject.kernels and subject.steps % _STEPS_BETWEEN_ASKING):
        params = [param for group in optimizer.param_groups for param in group["params"] if param.grad is not None]
        subject.quicker_alone = judge(optimizer, params) or ""
    return subject.quicker_alone or None


def standing_reason(subject: findings.Subject) -> str:
    """The last step's, unless it is time to ask again. Asking takes about as long as such a step."""
    return subject.quicker_alone if subject.steps % _STEPS_BETWEEN_ASKING and options.rounding() == "nearest" else ""


def _for_sgd(optimizer: Optimizer, params: list[Tensor]) -> str | None:
    if reason := _few_lookups([param.grad for param in params if param.grad is not None]) or _gaps(params):
        return reason
    more_passes = ("momentum", "weight_decay", "maximize")
    one_pass = all(group.get("fused") or not any(map(group.get, more_passes)) for group in optimizer.param_groups)
    return _few_tensors(optimizer, params, _MOST_IN_ONE_PASS if one_pass else _MOST_IN_PASSES)


def _for_adagrad(optimizer: Optimizer, params: list[Tensor]) -> str | None:
    is_fused = all(group.get("fused") for group in optimizer.param_groups)
    return _few_tensors(optimizer, params, _MOST_IN_ONE_PASS) if is_fused else None


def _few_tensors(optimizer: Optimizer, params: list[Tensor], most_elements: int) -> str | None:
    """Torch needs a call or two for each, which is less than our checks. A short run loses too little to care."""
    few = 0 < len(params) <= _MOST_TENSORS and sum(param.numel() for param in params) <= most_elements
    goes_on = findings.subject_of(optimizer).steps >= STEPS_BEFORE_SETTLING
    return "its own code is quicker for so few tensors" if few and goes_on else None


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


def _small_matrices(_: Optimizer, params: list[Tensor]) -> str | None:
    """The products are torch's either way, and each matrix costs the kernels two calls."""
    products = sum(param.numel() * min(param.shape, default=0) for param in params)
    return "its own code is quicker for such small matrices" if products < _FEWEST_PRODUCTS * len(params) else None


_JUDGES: dict[str, Callable[[Optimizer, list[Tensor]], str | None]] = {
    "SGD": _for_sgd,
    "Adagrad": _for_adagrad,
    "Muon": _small_matrices,
}
