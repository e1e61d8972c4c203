"""LAMB."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._rules import lamb
from .written import Optimizer, check_not_negative, peak_rate


class Lamb(Optimizer):
    """Layer-wise adaptive moments (You et al., 2020), as `timm.optim.Lamb`, with the options of `AdamW`.

    With Adam's direction u, for each tensor::

        u = u + weight_decay * w
        w = w - lr * norm(w) / norm(u) * u

    The ratio of the norms is 1 if either is 0, and also without weight decay, unless `always_adapt` is set.

    Args:
        bias_correction: a key of each group, which counts its steps under "step".
        grad_averaging: whether the first moment takes `1 - beta1` of the gradient, rather than all of it.
        max_grad_norm: the limit of the gradients' global norm, or None.
        trust_clip: keeps the ratio at most 1.
        caution: moves only the elements whose direction agrees with the gradient.
        decoupled_decay: shrinks the weight by `lr * weight_decay` instead of adding to u.
        corrected_weight_decay: also scales that by `lr` over the constructor's `lr`.
        foreach: chooses timm's implementation, not its result, so it changes nothing here.

    Example:
        >>> import goptim, torch
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = goptim.Lamb([weight], lr=0.1)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 0.9000])
    """

    _family_type = lamb.Lamb
    slots, counter, update = lamb.Lamb.slots, lamb.Lamb.counter, lamb.Lamb.update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        grad_averaging: bool = True,
        max_grad_norm: float | None = 1.0,
        trust_clip: bool = False,
        always_adapt: bool = False,
        caution: bool = False,
        decoupled_decay: bool = False,
        corrected_weight_decay: bool = False,
        foreach: bool | None = None,
        **options: Any,
    ) -> None:
        check_not_negative(lr=lr, eps=eps, weight_decay=weight_decay)
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"Invalid betas: {betas}. Each of the two must be in [0, 1)")
        defaults = dict(
            lr=lr,
            bias_correction=bias_correction,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            grad_averaging=grad_averaging,
            max_grad_norm=max_grad_norm,
            trust_clip=trust_clip,
            always_adapt=always_adapt,
            caution=caution,
            decoupled_decay=decoupled_decay,
            corrected_weight_decay=corrected_weight_decay,
            max_lr_snapshot=peak_rate(lr, corrected_weight_decay),
            foreach=foreach,
        )
        super().__init__(params, defaults, **options)
        self._groups().call()  # which checks the limit

    @property
    def bias_correction(self) -> bool:
        return bool(self.defaults["bias_correction"])

    @property
    def max_grad_norm(self) -> float | None:
        limit: float | None = self.defaults["max_grad_norm"]
        return limit

    @max_grad_norm.setter
    def max_grad_norm(self, limit: float | None) -> None:
        self.defaults["max_grad_norm"] = limit
