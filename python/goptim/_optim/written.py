"""The base class of optimizers whose rule is written in Python."""

import contextlib
import inspect
from collections.abc import Callable
from types import MappingProxyType
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._program.written import Counter, Slots, Written
from .._state.options import OF_WHOLE_OPTIMIZER
from .._state.settings import Group
from .base import NativeOptimizer


class _Described:
    """Describes the class or the instance afresh on each use, so that neither can change behind its back."""

    def __get__(self, optimizer: "Optimizer | None", cls: "type[Optimizer]") -> Written:
        source = cls if optimizer is None else optimizer
        family = cls._family_type()
        family.name, family.slots, family.counter = cls.__name__, source.slots, source.counter
        family.update = source.update
        if own := getattr(optimizer, "defaults", {}).keys() & OF_WHOLE_OPTIMIZER:  # they are the rule's to read
            family.option_keys = family.option_keys - own
        return family


class Optimizer(NativeOptimizer):
    """An optimizer whose rule is ordinary torch code, and runs as a fused kernel with no compiler.

    A subclass declares its `slots`, and defines `update(weight, grad, state, group, step)`, which changes `state` and
    returns the new weight. Every step calls that once for each group, with placeholders for tensors, and the kernels
    then apply what it did to every parameter. The manual's page "Write your own optimizer" lists the operations.

    Args:
        params: as for torch's optimizers.
        defaults: the hyperparameters, which `update` finds in `group`.
        options: `state_dtype`, `max_grad_norm`, `rounding`, `seed`, `offload` and `lazy`, as for `AdamW`.

    Example:
        >>> import goptim, torch
        >>> class Signum(goptim.Optimizer):
        ...     slots = {"momentum": goptim.Slot()}
        ...
        ...     @staticmethod
        ...     def update(weight, grad, state, group, step):
        ...         state["momentum"] = state["momentum"].lerp(grad, 0.1)
        ...         return weight - group["lr"] * state["momentum"].sign()
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = Signum([weight], dict(lr=0.1))
        >>> (weight * torch.tensor([5.0, -0.01])).sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 1.1000])
    """

    slots: Slots = MappingProxyType({})
    """Each tensor of a parameter's state by its key, or a function of the group that gives such a dict."""

    counter: Counter = "state"
    """Where the steps are counted, under the key "step": in each parameter's "state", in each "group", or nowhere."""

    _family_type: ClassVar[type[Written]] = Written
    _family = _Described()

    @staticmethod
    def _missing(*_: Any) -> Tensor:
        raise NotImplementedError

    update: Callable[..., Tensor] = _missing

    def __init_subclass__(cls, **keywords: Any) -> None:
        """A function that takes no `self` is static, whether or not it says so."""
        for name, arguments in (("slots", 1), ("update", 5)):
            member = vars(cls).get(name)
            if (
                inspect.isfunction(member)
                and _takes(member, arguments)
                and "self" not in inspect.signature(member).parameters
            ):
                setattr(cls, name, staticmethod(member))
        super().__init_subclass__(**keywords)

    def __init__(self, params: ParamsT, defaults: dict[str, Any], **options: Any) -> None:
        name = type(self).__name__
        if self.counter not in ("state", "group", None):
            raise ValueError(f'Invalid {name}.counter: {self.counter!r}. Use "state", "group" or None')
        if self.update is Optimizer._missing or not _takes(self.update, 5):
            raise TypeError(f"{name} needs a method update(weight, grad, state, group, step)")
        self._set_options(options)
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            self._refuse_steps_in_parts(self.param_groups[-1])
        except ValueError:
            self.param_groups.pop()
            raise

    def _refuse_steps_in_parts(self, group: Group) -> None:
        """Only a recording shows whether the rule takes sums."""
        groups = self._groups()
        options = groups.settings(group).options
        if options.lazy or options.offload:
            # The rule may read what its constructor has yet to set. The first step records it again.
            with contextlib.suppress(AttributeError):
                groups.expected_runs()


def _takes(function: Callable[..., Any], arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*range(arguments))
    except TypeError:
        return False
    return True


def check_not_negative(**values: float | Tensor) -> None:
    """Of a constructor's arguments."""
    for name, value in values.items():
        if isinstance(value, torch.Tensor) and value.numel() != 1:
            raise ValueError(f"{name} must be a number, or a tensor with one element")
        if not value >= 0:
            raise ValueError(f"Invalid {name}: {value}. It must be at least 0")


def peak_rate(lr: float | Tensor, corrected_weight_decay: bool) -> float:
    """What timm's groups keep as `max_lr_snapshot`."""
    if corrected_weight_decay and not lr > 0:
        raise ValueError(f"corrected_weight_decay divides by the constructor's lr, which must be above 0, not {lr}")
    return float(lr.detach() if isinstance(lr, Tensor) else lr)
