"""The steps that torch makes sooner than the kernels would. The benchmark's `sweep` cases find these limits."""

from collections.abc import Callable

from torch import Tensor
from torch.optim import Optimizer

from .._runtime.torch_private import sparse_parts
from .._state.settings import Family
from . import findings, options

_NARROWEST_ROW, _FEWEST_VALUES = 64, 1 << 21
_FEWEST_PRODUCTS = 1 << 17


def obstacle(optimizer: Optimizer, family: Family) -> str | None:
    """None also if the kernels are wanted for their rounding, or took the last step, which saves asking in each."""
    judge = _JUDGES.get(family.name)
    if judge is None or options.rounding() != "nearest" or findings.subject_of(optimizer).kernels:
        return None
    grads = [grad for group in optimizer.param_groups for param in group["params"] if (grad := param.grad) is not None]
    return judge(grads)


def _few_lookups(grads: list[Tensor]) -> str | None:
    """Torch adds each lookup to the table as it comes. The kernel sorts them first, in order to use every thread."""
    sparse = [sparse_parts(grad)[1] for grad in grads if grad.is_sparse]
    if not sparse or any(one.numel() >= max(_FEWEST_VALUES, _NARROWEST_ROW * one.shape[0]) for one in sparse):
        return None
    return "its own code is quicker for a sparse gradient of so few or such short rows"


def _small_matrices(grads: list[Tensor]) -> str | None:
    """The products are torch's either way, and each matrix costs the kernels two calls."""
    products = sum(grad.numel() * min(grad.shape, default=0) for grad in grads)
    return "its own code is quicker for such small matrices" if products < _FEWEST_PRODUCTS * len(grads) else None


_JUDGES: dict[str, Callable[[list[Tensor]], str | None]] = {"SGD": _few_lookups, "Muon": _small_matrices}
