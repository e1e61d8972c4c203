"""LARS."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._rules import lars
from .written import Optimizer, check_not_negative


class Lars(Optimizer):
    """Layer-wise adaptive rate scaling (You et al., 2017), as `timm.optim.Lars`, with the options of `AdamW`.

    For each tensor, SGD's step on this gradient::

        trust = trust_coeff * norm(w) / (norm(g) + weight_decay * norm(w) + eps)
        g = trust * (g + weight_decay * w)

    The trust is 1 if either norm is 0, and also without weight decay, unless `always_adapt` is set.

    Args:
        trust_clip: LARC, whose trust is `min(trust / lr, 1)`.
        foreach: chooses timm's implementation, not its result, so it changes nothing here.

    Example:
        >>> import goptim, torch
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = goptim.Lars([weight], trust_coeff=0.1, always_adapt=True)
        >>> (50 * weight).sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 0.9000])
    """

    _family_type = lars.Lars
    slots, counter, update = lars.Lars.slots, lars.Lars.counter, lars.Lars.update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        trust_coeff: float = 0.001,
        eps: float = 1e-8,
        trust_clip: bool = False,
        always_adapt: bool = False,
        foreach: bool | None = None,
        **options: Any,
    ) -> None:
        check_not_negative(lr=lr, momentum=momentum, weight_decay=weight_decay)
        if nesterov and (momentum == 0 or dampening != 0):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")
        defaults = dict(
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            trust_coeff=trust_coeff,
            eps=eps,
            trust_clip=trust_clip,
            always_adapt=always_adapt,
            foreach=foreach,
        )
        super().__init__(params, defaults, **options)
