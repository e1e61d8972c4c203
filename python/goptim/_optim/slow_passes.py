"""Says once in a process that `patch` would speed up a 16-bit model's forward and backward passes."""

import warnings
from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

from .._patch import options
from .._runtime import torch_isa
from .._runtime.tensors import NARROW_DTYPES

HINT = (
    "This CPU has no instructions for the model's 16-bit matrix products, so torch's forward and backward passes are "
    "several times slower than in float32. Call goptim.patch(), or start the program with `python -m goptim run`"
)
_MOST_WEIGHTS = 10_000_000

_was_given = False


def hint(params: Iterable[Tensor]) -> None:
    """For the first step, by when the program has called `patch` or moved its model, if it means to."""
    global _was_given
    if options.widens_products or _was_given:
        return
    weights: Counter[torch.dtype] = Counter()
    for param in params:
        if param.dtype in NARROW_DTYPES and param.is_cpu:
            weights[param.dtype] += param.numel()
    if weights.total() <= _MOST_WEIGHTS or torch.accelerator.is_available():
        return
    if sum(count for dtype, count in weights.items() if not torch_isa.has_instructions(dtype)) > _MOST_WEIGHTS:
        _was_given = True
        warnings.warn(HINT, stacklevel=2)
