"""Adam, AdamW, and Adam with DeepSpeed's constructor."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._rules import torchs
from .base import NativeOptimizer

Betas = tuple[float | Tensor, float | Tensor]


def _float_betas(betas: Betas) -> Any:
    """Torch's Adam refuses any number but a Python float, even 0."""
    return tuple(beta if isinstance(beta, Tensor) else float(beta) for beta in betas)


class AdamW(NativeOptimizer, torch.optim.AdamW):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019), as `torch.optim.AdamW`.

    With gradient g at step t::

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g * g
        w = w * (1 - lr * weight_decay) - lr * (m / (1 - beta1**t)) / (sqrt(v / (1 - beta2**t)) + eps)

    It takes torch's arguments, and these. A parameter group may override all but `max_grad_norm` and `seed`.

    Args:
        state_dtype: of the moments: float32, bfloat16, float16, or int8 for block-quantised.
            None means float32, or float64 for float64 weights.
        bias_correction: whether to divide the moments by `1 - beta**t`.
        rounding: of 16-bit weights and moments: "stochastic", "compensated" or "nearest". "auto" is stochastic,
            except where the step must be torch's exactly, and adds nothing to the state.
        max_grad_norm: clips the gradients' global L2 norm inside the step, and leaves that norm in `grad_norm`.
        seed: of stochastic rounding.
        lazy: whether a sparse gradient steps only its rows, rather than being refused.
        offload: whether the state of weights on a GPU lives, and steps, on the CPU.

    Example:
        >>> import goptim, torch
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = goptim.AdamW([weight], lr=0.1, weight_decay=0)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 0.9000])
    """

    _family = torchs.AdamW()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Any,
    ) -> None:
        self._construct(torch.optim.AdamW, locals(), betas=_float_betas(betas))


class Adam(NativeOptimizer, torch.optim.Adam):
    """Adam (Kingma and Ba, 2015), as `torch.optim.Adam`.

    It is `AdamW`, with the same further options, except that weight decay is added to the gradient
    (`g = g + weight_decay * w`) unless `decoupled_weight_decay` is set.
    """

    _family = torchs.Adam()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Any,
    ) -> None:
        self._construct(torch.optim.Adam, locals(), betas=_float_betas(betas))


class CPUAdam(Adam):
    """`Adam` with the constructor of DeepSpeed's `DeepSpeedCPUAdam`, whose checkpoints it loads.

    Args:
        adamw_mode: whether weight decay is decoupled.
        fp32_optimizer_states: if False, moments take the weight's dtype.
        adam_options: goptim's options, as on `AdamW`.
    """

    def __init__(
        self,
        model_params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
        **adam_options: Any,
    ) -> None:
        self._moments_like_weight = not fp32_optimizer_states
        mode: dict[str, Any] = dict(decoupled_weight_decay=adamw_mode, bias_correction=bias_correction)
        super().__init__(model_params, lr, betas, eps, weight_decay, amsgrad, **mode, **adam_options)
        # DeepSpeed keeps this option in the groups.
        self.defaults["bias_correction"] = bias_correction
        for group in self.param_groups:
            group.setdefault("bias_correction", bias_correction)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # As in DeepSpeed, the constructor's adamw_mode decides, whatever a checkpoint says.
        for group in self.param_groups:
            group["decoupled_weight_decay"] = self.defaults["decoupled_weight_decay"]
