"""Muon."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._runtime.torch_isa import has_instructions
from .._runtime.torch_private import torch_muon
from .._state.settings import Family, TorchBatch
from .torchs import AdamW

ADJUSTMENTS = ("original", "match_rms_adamw", "spectral_unclamped")
_MOST_ITERATIONS = 100


class Muon(Family):
    name = "Muon"
    lacks = ("bias_correction", "offload", "lazy")
    examples = ({}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"})

    def bad_value(self, group: Mapping[str, Any]) -> str | None:
        # Torch finds these out halfway through a step.
        if group["ns_steps"] >= _MOST_ITERATIONS:
            return f"Number of steps must be less than {_MOST_ITERATIONS} for computational efficiency"
        if len(group["ns_coefficients"]) != 3:
            return "Coefficients must be a tuple of exactly 3 values"
        finite = all(map(math.isfinite, (*group["ns_coefficients"], group["eps"], int(group["ns_steps"]))))
        return None if finite else "ns_coefficients and eps must be finite"

    def refusal(self, param: Tensor) -> str | None:
        if param.is_complex():
            return "Muon does not support complex parameters"
        return None if param.dim() == 2 else f"Muon only supports 2D parameters, not shape {list(param.shape)}"

    def direction(self, group: Mapping[str, Any], matrix: Tensor) -> tuple[Tensor, float]:
        dtype = torch.bfloat16 if has_instructions(torch.bfloat16) else torch.float32
        with torch.autocast("cpu", enabled=False):
            direction = _orthogonalised(matrix.to(dtype), group)
        return direction, float(group["lr"]) * _rate_ratio(group["adjust_lr_fn"], *matrix.shape)

    def torch_step(self, batch: TorchBatch) -> None:
        names = ("lr", "weight_decay", "momentum", "nesterov", "ns_coefficients", "ns_steps", "eps", "adjust_lr_fn")
        options = {name: batch.group[name] for name in names}
        torch_muon(batch.params, batch.grads, batch.state["momentum_buffer"], has_complex=False, **options)


class _MuonOnFlattened(Muon):
    """A weight with more than two dimensions steps as a matrix, with a row for each of its first."""

    def refusal(self, param: Tensor) -> str | None:
        if param.dim() < 2:
            return f"a group with use_muon takes weights of two or more dimensions, not shape {list(param.shape)}"
        return super().refusal(param) if param.is_complex() else None

    def direction(self, group: Mapping[str, Any], matrix: Tensor) -> tuple[Tensor, float]:
        direction, step_size = super().direction(group, matrix.flatten(1))
        return direction.view(matrix.shape), step_size

    def torch_step(self, batch: TorchBatch) -> None:
        for weight, grad, momentum in zip(batch.params, batch.grads, batch.state["momentum_buffer"], strict=True):
            flat_weight, flat_momentum = weight.flatten(1), momentum.flatten(1)  # copies, unless the layout allows
            state = {"momentum_buffer": [flat_momentum]}
            super().torch_step(batch._replace(params=[flat_weight], grads=[grad.flatten(1)], state=state))
            if weight.dim() > 2:
                weight.copy_(flat_weight.view(weight.shape))
                momentum.copy_(flat_momentum.view(weight.shape))


class MuonAndAdamW(Family):
    name = "Muon and AdamW"
    lacks = Muon.lacks
    _halves = (AdamW(), _MuonOnFlattened())

    def of_group(self, group: Mapping[str, Any]) -> Family:
        return self._halves[bool(group["use_muon"])]


def _orthogonalised(matrix: Tensor, group: Mapping[str, Any]) -> Tensor:
    """Overwrites the matrix. The Gram matrix is taken along the shorter side, and the result keeps the layout."""
    linear, cubic, quintic = group["ns_coefficients"]
    tall = matrix.shape[0] > matrix.shape[1]
    matrix.div_(torch.linalg.vector_norm(matrix).clamp(min=group["eps"]))
    spare = torch.empty_like(matrix)
    for _ in range(int(group["ns_steps"])):
        gram = matrix.T @ matrix if tall else matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        factors = (matrix, polynomial) if tall else (polynomial, matrix)
        matrix, spare = torch.addmm(matrix, *factors, beta=linear, out=spare), matrix
    return matrix


def _rate_ratio(adjustment: str | None, rows: int, columns: int) -> float:
    aspect = rows / max(columns, 1)
    ratios = {
        "original": math.sqrt(max(1, aspect)),
        "match_rms_adamw": 0.2 * math.sqrt(max(rows, columns)),
        "spectral_unclamped": math.sqrt(aspect),
    }
    return ratios.get(adjustment or "original", 1.0)
