"""The tensors that contestants step."""

import enum
import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from .. import random
from .shapes import Shape, Shapes

STEPS_TAKEN = 1000
_WEIGHT_SCALE, _GRAD_SCALE = 0.02, 1e-3


class Layout(enum.Enum):
    CONTIGUOUS = enum.auto()
    CHANNELS_LAST = enum.auto()
    TRANSPOSED = enum.auto()
    TRANSPOSED_GRADS = enum.auto()
    EXPANDED_GRADS = enum.auto()
    SLICED_WEIGHTS = enum.auto()


class Dtypes(NamedTuple):
    weight: torch.dtype
    grad: torch.dtype
    moment: torch.dtype


class Workload:
    """Weights, gradients and moments as in the middle of training.

    Contestants that use the same dtypes share the same tensors, so none has better luck with pages or caches.
    """

    def __init__(self, shapes: Shapes, layout: Layout = Layout.CONTIGUOUS, device: str = "cpu") -> None:
        self.shapes, self.layout, self.device = shapes, layout, device
        self._seeds = itertools.count()
        self._params: dict[tuple[torch.dtype, torch.dtype], list[Tensor]] = {}
        self._moments: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = {}

    def weights(self, dtype: torch.dtype) -> list[Tensor]:
        """New parameters, without gradients."""
        return [torch.nn.Parameter(self._weight(shape, dtype)) for shape in self.shapes]

    def params(self, dtypes: Dtypes) -> list[Tensor]:
        key = dtypes.weight, dtypes.grad
        if key not in self._params:
            self._params[key] = self.weights(dtypes.weight)
            for param, shape in zip(self._params[key], self.shapes, strict=True):
                param.grad_dtype = dtypes.grad  # type: ignore[attr-defined,unused-ignore]
                param.grad = self._grad(shape, dtypes.grad)
        return self._params[key]

    def moments(self, dtype: torch.dtype) -> list[tuple[Tensor, Tensor]]:
        if dtype not in self._moments:
            self._moments[dtype] = [
                (self._normal(shape, dtype, _GRAD_SCALE / 4), self._normal(shape, dtype, _GRAD_SCALE).square_())
                for shape in self.shapes
            ]
        return self._moments[dtype]

    def _weight(self, shape: Shape, dtype: torch.dtype) -> Tensor:
        if self.layout is Layout.SLICED_WEIGHTS:
            return self._normal((*shape, 2), dtype, _WEIGHT_SCALE)[..., 0]
        return self._normal(shape, dtype, _WEIGHT_SCALE)

    def _grad(self, shape: Shape, dtype: torch.dtype) -> Tensor:
        if self.layout is Layout.TRANSPOSED_GRADS:
            return self._normal(shape[::-1], dtype, _GRAD_SCALE).t()
        if self.layout is Layout.EXPANDED_GRADS:
            return self._normal((*shape[:-1], 1), dtype, _GRAD_SCALE).expand(shape)
        return self._normal(shape, dtype, _GRAD_SCALE)

    def _normal(self, shape: Shape, dtype: torch.dtype, std: float) -> Tensor:
        drawn = torch.float32 if dtype == torch.float64 else dtype
        values = random.normal(shape, std=std, seed=next(self._seeds), dtype=drawn, device="cpu").to(self.device, dtype)
        if self.layout is Layout.CHANNELS_LAST and len(shape) == 4:
            return values.to(memory_format=torch.channels_last)
        if self.layout is Layout.TRANSPOSED:
            return values.view(shape[::-1]).t()
        return values


class IdleWorkload(Workload):
    """As a rare token's embedding: one gradient, then STEPS_TAKEN of zeros, which leave subnormal first moments."""

    def _grad(self, shape: Shape, dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype)

    def moments(self, dtype: torch.dtype) -> list[tuple[Tensor, Tensor]]:
        """A copy for each contestant, since one that flushes subnormals would cure them for the rest."""
        # Elements are independent, so torch takes those steps on a sample, which is then repeated.
        sample = torch.nn.Parameter(self._normal((256,), dtype, _WEIGHT_SCALE))
        sample.grad = self._normal((256,), dtype, _GRAD_SCALE)
        optimizer = torch.optim.AdamW([sample])
        for _ in range(1 + STEPS_TAKEN):
            optimizer.step()
            sample.grad.zero_()

        def repeated(key: str, shape: Shape) -> Tensor:
            values: Tensor = optimizer.state[sample][key]
            return values[torch.arange(torch.Size(shape).numel()) % len(values)].view(shape)

        return [(repeated("exp_avg", shape), repeated("exp_avg_sq", shape)) for shape in self.shapes]
