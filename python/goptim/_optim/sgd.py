"""Gradient descent, with or without momentum."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from torch.optim.sgd import sgd

from .._runtime.rules import RULES, Rule
from .._state.settings import Sparse, TorchBatch
from .base import NativeOptimizer


class SGD(NativeOptimizer, torch.optim.SGD):
    """Gradient descent with momentum (Sutskever et al., 2013), as `torch.optim.SGD`, with the options of `AdamW`.

    With gradient g::

        g = g + weight_decay * w
        b = momentum * b + (1 - dampening) * g    # the first step sets b = g
        w = w - lr * (g + momentum * b if nesterov else b)

    With no momentum it keeps no b, and `w = w - lr * g`. Its state gains a `step` if it rounds stochastically.

    Example:
        >>> import goptim, torch
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = goptim.SGD([weight], lr=0.1, momentum=0.9)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.7100, 0.7100])
    """

    _sparse_error = "add(sparse, dense) is not supported. Use add(dense, sparse) instead."  # from its weight decay
    _examples = ({}, {"momentum": 0.9, "dampening": 0.2}, {"momentum": 0.8, "nesterov": True, "maximize": True})

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        state_dtype: torch.dtype | None = None,
        max_grad_norm: float | None = None,
        rounding: str = "nearest",
        seed: int = 0,
        offload: bool = False,
        lazy: bool = False,
    ) -> None:
        self._set_options(state_dtype, max_grad_norm, rounding, seed, offload=offload, lazy=lazy)
        flags: dict[str, Any] = dict(maximize=maximize, foreach=foreach, differentiable=differentiable, fused=fused)
        torch.optim.SGD.__init__(self, params, lr, momentum, dampening, weight_decay, nesterov, **flags)

    @staticmethod
    def _rule(group: Mapping[str, Any]) -> Rule:
        return RULES["sgd_momentum" if group["momentum"] != 0 else "sgd"]

    @staticmethod
    def _sparse(group: Mapping[str, Any]) -> Sparse:
        if group["weight_decay"] != 0:
            return Sparse.REFUSED
        return Sparse.EVERY_ROW if group["momentum"] != 0 else Sparse.ROWS

    @staticmethod
    def _torch_step(batch: TorchBatch) -> None:
        buffers: list[Any] = batch.state.get("momentum_buffer") or [None] * len(batch.params)
        sgd(
            batch.params,
            batch.grads,
            buffers,
            # A new buffer holds zeros, so with no dampening it becomes the first gradient.
            dampening=0 if batch.fresh else batch.group["dampening"],
            fused=batch.fused,
            **batch.keywords("lr", "momentum", "weight_decay", "nesterov"),
        )
