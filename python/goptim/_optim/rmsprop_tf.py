"""TensorFlow's RMSprop."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._rules import rmsprop_tf
from .written import Optimizer, check_not_negative, peak_rate


class RMSpropTF(Optimizer):
    """RMSprop as TensorFlow has it, and as `timm.optim.RMSpropTF`, with the options of `AdamW`.

    The mean square starts at 1, and eps is under the root::

        v = alpha * v + (1 - alpha) * g**2
        m = momentum * m + lr * g / sqrt(v + eps)
        w = w - m

    Args:
        centered: subtracts the square of the gradient's mean from v. Both means then stay in float32.
        decoupled_decay: shrinks the weight by `lr * weight_decay` instead of adding to the gradient.
        corrected_weight_decay: also scales that by `lr` over the constructor's `lr`.
        lr_in_momentum: if False, `lr` multiplies m instead, as in torch.
        caution: moves only the elements whose momentum agrees with the gradient.
        foreach: chooses timm's implementation, not its result, so it changes nothing here.

    Example:
        >>> import goptim, torch
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = goptim.RMSpropTF([weight], lr=0.1)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 0.9000])
    """

    _family_type = rmsprop_tf.RMSpropTF
    slots, update = rmsprop_tf.RMSpropTF.slots, rmsprop_tf.RMSpropTF.update

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.9,
        eps: float = 1e-10,
        weight_decay: float = 0,
        momentum: float = 0.0,
        centered: bool = False,
        decoupled_decay: bool = False,
        corrected_weight_decay: bool = False,
        lr_in_momentum: bool = True,
        caution: bool = False,
        foreach: bool | None = None,
        **options: Any,
    ) -> None:
        check_not_negative(lr=lr, eps=eps, momentum=momentum, weight_decay=weight_decay, alpha=alpha)
        defaults = dict(
            lr=lr,
            momentum=momentum,
            alpha=alpha,
            eps=eps,
            centered=centered,
            weight_decay=weight_decay,
            decoupled_decay=decoupled_decay,
            corrected_weight_decay=corrected_weight_decay,
            max_lr_snapshot=peak_rate(lr, corrected_weight_decay),
            lr_in_momentum=lr_in_momentum,
            caution=caution,
            foreach=foreach,
        )
        super().__init__(params, defaults, **options)
