"""Adafactor with the arguments of the transformers package."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._rules import transformers_adafactor
from .base import NativeOptimizer


class TransformersAdafactor(NativeOptimizer):
    """Adafactor (Shazeer and Stern, 2018), as `transformers.Adafactor`, with the options of `Adafactor`.

    With gradient g at step t, where rms is the root of the mean square::

        beta2 = 1 - t**decay_rate
        r = beta2 * r + (1 - beta2) * mean(g * g + eps[0], dim=-1)
        c = beta2 * c + (1 - beta2) * mean(g * g + eps[0], dim=-2)
        u = g / sqrt(outer(r, c) / mean(r))
        m = beta1 * m + (1 - beta1) * size * u / max(1, rms(u) / clip_threshold)
        w = w * (1 - size * weight_decay) - m

    `size` is the rate, times max(eps[1], rms(w)) with `scale_parameter`. Trainer's `optim="adafactor"` gives an `lr`,
    and turns off both `scale_parameter` and `relative_step`.

    Args:
        beta1: None counts as 0, and keeps no m. Otherwise m is in `state_dtype`, as is a vector's whole second moment.
        relative_step: makes the rate min(0.01, t**-0.5) instead of `lr`, which must be None.
        warmup_init: puts 1e-6 * t in the place of that 0.01.

    Example:
        >>> import goptim, torch
        >>> weight = torch.ones(2, 2, requires_grad=True)
        >>> optimizer = goptim.TransformersAdafactor([weight])
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()[0]
        tensor([0.9900, 0.9900])
    """

    _family = transformers_adafactor.TransformersAdafactor()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        **options: Any,
    ) -> None:
        if relative_step and lr is not None:
            raise ValueError("relative_step=True chooses the rate, so it takes no lr: pass relative_step=False")
        if warmup_init and not relative_step:
            raise ValueError("warmup_init=True warms up the relative step, so it needs relative_step=True")
        self._set_options(options)
        numbers = dict(lr=lr, eps=eps, clip_threshold=clip_threshold, decay_rate=decay_rate, beta1=beta1)
        flags = dict(scale_parameter=scale_parameter, relative_step=relative_step, warmup_init=warmup_init)
        super().__init__(params, {**numbers, "weight_decay": weight_decay, **flags})

    @staticmethod
    def _get_lr(param_group: Mapping[str, Any], param_state: Mapping[str, Any]) -> float | Tensor:
        """The size of a parameter's last step, which transformers' AdafactorSchedule asks for by this name."""
        return transformers_adafactor.step_size(param_group, param_state["step"], param_state["RMS"])
