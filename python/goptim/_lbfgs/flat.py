"""The parameters of an LBFGS as one vector."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._runtime.tensors import PLAIN_TYPES, as_real, materialised
from .._runtime.torch_private import FlatMethods, flat_methods, flatten, foreach, lbfgs_params, replaces_flat_methods


def flat_view(optimizer: torch.optim.LBFGS) -> "FlatMethods | _Batched":
    params = lbfgs_params(optimizer)
    if replaces_flat_methods(optimizer) or not all(type(param) in PLAIN_TYPES and param.is_cpu for param in params):
        return flat_methods(optimizer)
    return _Batched(params, bool(optimizer.param_groups[0].get("maximize")))


class _Batched:
    """Gives the bits of torch's methods, in a few operators for all parameters instead of a few for each."""

    def __init__(self, params: list[Tensor], maximize: bool) -> None:
        self._params, self._maximize = params, maximize
        self._direction: Tensor | None = None
        self._buffer = torch.empty(0, device="cpu")  # a copy of it
        self._pieces: list[Tensor] = []  # of the buffer, in the parameters' shapes
        self._saved: list[Tensor] = []

    def gradient(self) -> Tensor:
        grads = [_dense_gradient(param) for param in self._params]
        flat = flatten(grads) if len(grads) > 1 else grads[0].flatten().clone()
        return flat.neg_() if self._maximize else flat

    def copy(self) -> list[Tensor]:
        self._saved = self._saved or [torch.empty_like(param) for param in self._params]
        foreach.copy_(self._saved, self._params)
        return self._saved

    def move(self, length: float | Tensor, direction: Tensor) -> None:
        weights = [as_real(param) for param in self._params]
        if self._direction is None:
            self._buffer = torch.empty_like(direction)
            pieces = self._buffer.split([weight.numel() for weight in weights])
            self._pieces = [piece.view_as(weight) for piece, weight in zip(pieces, weights, strict=True)]
        if direction is not self._direction:
            self._buffer.copy_(direction)
            self._direction = direction
        foreach.add_(weights, self._pieces, alpha=float(length))

    def evaluate_along(
        self, closure: Callable[[], Any], start: list[Tensor], length: float | Tensor, direction: Tensor
    ) -> tuple[float, Tensor]:
        self.move(length, direction)
        loss, gradient = float(closure()), self.gradient()
        foreach.copy_(self._params, start)
        return -loss if self._maximize else loss, gradient


def _dense_gradient(param: Tensor) -> Tensor:
    grad = param.grad
    if grad is None:
        return as_real(torch.zeros_like(param))
    if grad.is_sparse:
        grad = grad.to_dense()
    return torch.view_as_real(materialised(grad)) if grad.is_complex() else grad
