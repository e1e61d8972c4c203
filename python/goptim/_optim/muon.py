"""Muon."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._runtime.rules import RULES, Rule
from .._runtime.torch_private import has_bfloat16_instructions, torch_muon
from .._state.settings import TorchBatch
from .base import NativeOptimizer

_MOST_ITERATIONS = 100


class Muon(NativeOptimizer, torch.optim.Muon):
    """Momentum, orthogonalised by Newton-Schulz (Jordan et al., 2024), as `torch.optim.Muon`.

    It has the options of `AdamW`, and takes only matrices. With gradient g::

        b = momentum * b + (1 - momentum) * g
        x = momentum * b + (1 - momentum) * g if nesterov else b
        x = x / max(norm(x), eps)
        x = a1 * x + (a2 * s + a3 * s @ s) @ x, with s = x @ x.T    # ns_steps times, with ns_coefficients
        w = w * (1 - lr * weight_decay) - adjusted_lr * x

    The products are torch's, so their last bits depend on the machine. Torch makes them in bfloat16. On a CPU with
    no bfloat16 instructions goptim makes them in float32, which is faster there and more exact.

    Example:
        >>> import goptim, torch
        >>> weight = torch.zeros(2, 2, requires_grad=True)
        >>> optimizer = goptim.Muon([weight], lr=0.1)
        >>> weight.diagonal().sum().backward()
        >>> optimizer.step()
        >>> weight.detach().round(decimals=1).abs()
        tensor([[0.1000, 0.0000],
                [0.0000, 0.1000]])
    """

    _sparse_error = "Muon does not support sparse gradients"
    _examples = ({}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"})

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        state_dtype: torch.dtype | None = None,
        max_grad_norm: float | None = None,
        rounding: str = "nearest",
        seed: int = 0,
    ) -> None:
        self._set_options(state_dtype, max_grad_norm, rounding, seed)
        torch.optim.Muon.__init__(
            self, params, lr, weight_decay, momentum, nesterov, ns_coefficients, eps, ns_steps, adjust_lr_fn
        )

    @staticmethod
    def _rule(group: Mapping[str, Any]) -> Rule:
        return RULES["muon"]

    @classmethod
    def _values(cls, group: Mapping[str, Any]) -> dict[str, Any]:
        # Torch finds these out halfway through a step.
        if group["ns_steps"] >= _MOST_ITERATIONS:
            raise ValueError(f"Number of steps must be less than {_MOST_ITERATIONS} for computational efficiency")
        if len(group["ns_coefficients"]) != 3:
            raise ValueError("Coefficients must be a tuple of exactly 3 values")
        if not all(map(math.isfinite, (*group["ns_coefficients"], group["eps"], int(group["ns_steps"])))):
            raise ValueError("ns_coefficients and eps must be finite")
        return super()._values(group)

    @staticmethod
    def _refusal(param: Tensor) -> str | None:
        if param.is_complex():
            return "Muon does not support complex parameters"
        return None if param.dim() == 2 else f"Muon only supports 2D parameters, not shape {list(param.shape)}"

    @staticmethod
    def _direction(group: Mapping[str, Any], matrix: Tensor) -> tuple[Tensor, float]:
        dtype = torch.bfloat16 if has_bfloat16_instructions() else torch.float32
        with torch.autocast("cpu", enabled=False):
            direction = _orthogonalised(matrix.to(dtype), group)
        return direction, float(group["lr"]) * _rate_ratio(group["adjust_lr_fn"], *matrix.shape)

    @staticmethod
    def _torch_step(batch: TorchBatch) -> None:
        names = ("lr", "weight_decay", "momentum", "nesterov", "ns_coefficients", "ns_steps", "eps", "adjust_lr_fn")
        options = {name: batch.group[name] for name in names}
        torch_muon(batch.params, batch.grads, batch.state["momentum_buffer"], has_complex=False, **options)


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
