"""SparseAdam."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._rules import sparse_adam
from .base import NativeOptimizer


class SparseAdam(NativeOptimizer, torch.optim.SparseAdam):
    """Adam on the rows that a sparse gradient names, as `torch.optim.SparseAdam`, with the options of `AdamW`.

    For each such row, with its summed gradient g, at the table's step t::

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g * g
        w = w - lr * sqrt(1 - beta2**t) / (1 - beta1**t) * m / (sqrt(v) + eps)

    It refuses dense gradients. `AdamW(lazy=True)` takes both kinds, and has weight decay.

    Example:
        >>> import goptim, torch
        >>> table = torch.nn.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, sparse=True)
        >>> optimizer = goptim.SparseAdam(table.parameters(), lr=0.1)
        >>> table(torch.tensor([2, 0, 2])).sum().backward()
        >>> optimizer.step()
        >>> table.weight.detach().flatten()
        tensor([0.9000, 1.0000, 0.9000])
    """

    _family = sparse_adam.SparseAdam()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        self._construct(torch.optim.SparseAdam, locals())
