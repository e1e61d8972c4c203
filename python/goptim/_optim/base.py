"""What the optimizers share: their options, the step, and loading checkpoints whole."""

import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar, overload

import torch
from torch import Tensor

from .._runtime import library
from .._runtime.tensors import refuse_tracing
from .._runtime.torch_private import check_graph_capture, is_observed, outside_graph
from .._state import checkpoints
from .._state.settings import (
    Family,
    Group,
    Settings,
    checked_flag,
    checked_max_grad_norm,
    checked_rounding,
    checked_seed,
    checked_state_dtype,
    unscaling_factor,
)
from .._step import clip
from .._step.scaler import Scaler, unscale
from .._step.step import Caller, Run, advance, torch_path_warning
from . import hazards

Loss = TypeVar("Loss")
Arguments = ParamSpec("Arguments")
Selection = Sequence[tuple[Group, int, Sequence[Tensor]]]
"""Runs of parameters, each with its group and the position of its first parameter in the optimizer."""

OPTIMIZERS: dict[str, type["NativeOptimizer"]] = {}
"""The public classes by name. `check`, `bench`, `patch` and the tests take their lists from it."""

OPTION_DEFAULTS = {
    "state_dtype": None,
    "bias_correction": True,
    "max_grad_norm": None,
    "rounding": "nearest",
    "seed": 0,
    "offload": False,
    "lazy": False,
}
_PICKLED = (*OPTION_DEFAULTS, "grad_norm", "skipped_steps", "_moments_like_weight")


class InBackward(Protocol):
    """What an optimizer tells the hooks that step it in the backward pass."""

    def attach(self) -> None: ...

    def check_step(self, scaled: bool) -> None: ...


def lean(plain: Callable[Arguments, Loss], observed: Callable[Arguments, Loss]) -> Callable[Arguments, Loss]:
    """Torch's wrapper takes longer than a small network's step, so it runs only if a hook or a profiler watches."""

    @functools.wraps(plain)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Loss:
        optimizer: Any = args[0]
        if torch.compiler.is_compiling() or is_observed(optimizer):
            return observed(*args, **kwargs)
        return plain(*args, **kwargs)

    return wrapper


class NativeOptimizer(Family, torch.optim.Optimizer):
    """The step of every goptim optimizer. A subclass fills in `Family`, and also inherits from torch's class."""

    state_dtype: torch.dtype | None
    bias_correction: bool
    max_grad_norm: float | None
    rounding: str
    seed: int
    offload = False
    lazy = False
    grad_norm: Tensor | None = None
    """The norm of the gradients before the last step clipped them, if `max_grad_norm` is set."""

    skipped_steps = 0
    """How many steps a non-finite norm has skipped."""

    _moments_like_weight = False
    _warned = False
    _in_backward: InBackward | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # A user's subclass is not listed, nor is a class that only gives a rule another constructor.
        repeats_another = any(issubclass(cls, listed) for listed in OPTIMIZERS.values())
        if cls.__module__.startswith(f"{__package__}.") and not cls.__name__.startswith("_") and not repeats_another:
            OPTIMIZERS[cls.__name__] = cls

    @staticmethod
    def profile_hook_step(func: Callable[Arguments, Loss]) -> Callable[Arguments, Loss]:
        return lean(func, torch.optim.Optimizer.profile_hook_step(func))

    def _set_options(
        self,
        state_dtype: torch.dtype | None,
        max_grad_norm: float | None,
        rounding: str,
        seed: int,
        *,
        bias_correction: bool = True,
        offload: bool = False,
        lazy: bool = False,
    ) -> None:
        # Attributes rather than defaults: a key in the groups would break loading torch's distributed checkpoints.
        self.state_dtype = checked_state_dtype(state_dtype)
        self.max_grad_norm = checked_max_grad_norm(max_grad_norm)
        self.rounding = checked_rounding(rounding)
        self.seed = checked_seed(seed)
        self.bias_correction = bias_correction
        self.offload = checked_flag("offload", offload)
        self.lazy = checked_flag("lazy", lazy)

    def _settings(self, group: Group) -> Settings:
        if "max_grad_norm" in group or "seed" in group:
            self._check_shared_options(group)
        rule = self._rule(group)
        state_dtype = checked_state_dtype(group.get("state_dtype", self.state_dtype))
        if state_dtype == torch.int8 and not rule.int8:
            raise ValueError(f"{type(self).__name__} does not offer state_dtype=torch.int8: use bfloat16")
        bias_correction = group.get("bias_correction", self.bias_correction)
        if not bias_correction and not any(value.name == "bias_correction" for value in rule.values):
            raise ValueError(f"{type(self).__name__} has no bias correction to turn off")
        rounding = checked_rounding(group.get("rounding", self.rounding))
        offload = checked_flag("offload", group["offload"]) if "offload" in group else self.offload
        lazy = checked_flag("lazy", group["lazy"]) if "lazy" in group else self.lazy
        if lazy and not rule.lazy:
            raise ValueError(f"{type(self).__name__} cannot be lazy: its rule must step every row")
        if offload and not rule.element_wise:
            raise ValueError(f"{type(self).__name__} needs whole tensors, so it cannot work with offload=True")
        like_weight = self._moments_like_weight
        return Settings(type(self), rule, group, state_dtype, bias_correction, rounding, like_weight, offload, lazy)

    def _check_shared_options(self, group: Group) -> None:
        # ZeroRedundancyOptimizer, SAM and skorch copy their keywords into the groups.
        max_norm = checked_max_grad_norm(group.get("max_grad_norm", self.max_grad_norm))
        if "max_grad_norm" in group and max_norm is not None:
            clip.refuse_partitions(())
        if (
            max_norm != checked_max_grad_norm(self.max_grad_norm)
            or checked_seed(group.get("seed", self.seed)) != self.seed
        ):
            raise ValueError(
                "max_grad_norm and seed apply to the whole optimizer, so a parameter group cannot set them "
                "to other values than the optimizer's"
            )

    def _everything(self) -> Selection:
        selection, position = [], 0
        for group in self.param_groups:
            selection.append((group, position, group["params"]))
            position += len(group["params"])
        return selection

    def _named(self) -> Iterator[tuple[int, str, Tensor, Settings]]:
        """Each parameter with its position, its name (or that position) and its settings."""
        for group, first, params in self._everything():
            settings, names = self._settings(group), group.get("param_names", ())
            for index, param in enumerate(params):
                name = names[index] if index < len(names) else str(first + index)
                yield first + index, name, param, self._for_param(settings, param)

    def _name_of(self, position: int) -> str:
        names = (name for at, name, _, _ in self._named() if at == position)
        return f"parameter {next(names, position)}"

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._settings(self.defaults | param_group)
        super().add_param_group(param_group)
        if self._in_backward:
            self._in_backward.attach()

    @overload
    def step(self, closure: None = None, *, div_scale: float | Tensor | None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], Loss], *, div_scale: float | Tensor | None = None) -> Loss: ...

    def step(
        self, closure: Callable[[], Loss] | None = None, *, div_scale: float | Tensor | None = None
    ) -> Loss | None:
        """Updates every parameter that has a gradient.

        Args:
            closure: reevaluates the model and returns the loss, which `step` then returns.
            div_scale: the loss scale, by which gradients are divided as they are read. None or -1 for none.
        """
        grad_scale = unscaling_factor(div_scale)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step_eagerly(grad_scale)
        return loss

    @outside_graph
    def _step_eagerly(self, grad_scale: float) -> None:
        # GradScaler sets these two around the step of a fused=True optimizer.
        found_inf, loss_scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        if self._in_backward:
            self._in_backward.check_step(scaled=found_inf is not None or grad_scale != 1)
        max_norm = checked_max_grad_norm(self.max_grad_norm)
        if isinstance(found_inf, Tensor) and max_norm is None and grad_scale == 1 and self._is_fused_on_device():
            self._advance(self._everything(), grad_scale, scaler=Scaler(loss_scale, found_inf))
            return
        if found_inf is not None and float(found_inf):
            return
        if max_norm is not None:
            refuse_tracing("max_grad_norm")
            clip.refuse_partitions(self._params())
        norm = self._advance(self._everything(), grad_scale * unscaling_factor(loss_scale), max_norm)
        if norm is not None:
            self.grad_norm = clip.reported(norm)
            if not math.isfinite(norm.value):
                self.skipped_steps += 1
                clip.warn_of_skip(norm, self.skipped_steps)
        if loss_scale is not None:
            unscale(self._params(), loss_scale)

    def _params(self) -> Iterator[Tensor]:
        return (param for group in self.param_groups for param in group["params"])

    def _is_fused_on_device(self) -> bool:
        """Whether torch's fused kernels take the whole step."""
        groups = self.param_groups
        fused = all(group.get("fused") and not group.get("offload", self.offload) for group in groups)
        return fused and not any(param.is_cpu or param.is_mps for param in self._params())

    def _runs(self, selection: Selection) -> list[Run]:
        return [
            Run(self._settings(group), library.collect(params, self.state, first)) for group, first, params in selection
        ]

    def _advance(
        self, selection: Selection, grad_scale: float, max_norm: float | None = None, scaler: Scaler | None = None
    ) -> library.Norm | None:
        differentiable = bool(self.defaults.get("differentiable"))
        caller = Caller(self.state, self._name_of, self._on_torch_path, differentiable, scaler, self._warn_of_hazards)
        return advance(self._runs(selection), caller, grad_scale, checked_seed(self.seed), max_norm)

    def _start_backward_pass(self) -> None:
        """Tells a rule that counts iterations that `step_in_backward` begins another."""

    def _refuse_capture(self) -> None:
        """As in torch, only the classes that have `capturable` need it."""
        if all("capturable" in group for group in self.param_groups):
            check_graph_capture(self)

    def _on_torch_path(self, position: int, reason: str) -> None:
        self._refuse_capture()
        if not self._warned:
            warnings.warn(torch_path_warning(self._name_of(position), reason), stacklevel=2)
            self._warned = True

    def _warn_of_hazards(self, param: Tensor, settings: Settings) -> None:
        hazards.warn(param, settings, vars(self).setdefault("_hazards", set()))

    def _given_options(self) -> dict[str, Any]:
        """Those of goptim's options that are not at their defaults."""
        options = {option: getattr(self, option) for option in OPTION_DEFAULTS}
        return {option: value for option, value in options.items() if value != OPTION_DEFAULTS[option]}

    def state_dict(self) -> dict[str, Any]:
        """Torch's keys. goptim's options are only noted beside them, so that a load can warn if one is missing."""
        return checkpoints.with_options(super().state_dict(), self._given_options())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a copy of a checkpoint from goptim, torch or DeepSpeed. Moments take this optimizer's `state_dtype`."""

        def seal(_: torch.optim.Optimizer, checkpoint: dict[str, Any]) -> dict[str, Any]:
            return checkpoints.sealed(checkpoint, self.param_groups, self._settings)

        unset = [option for option in OPTION_DEFAULTS if option not in self._given_options()]
        checkpoints.warn_of_dropped_options(state_dict, self.param_groups, unset)
        # As the last hook, it sees what the user's hooks made of the checkpoint.
        with self.register_load_state_dict_pre_hook(seal):
            super().load_state_dict(state_dict)
        for _, _, param, settings in self._named():
            if self.state.get(param):
                self._warn_of_hazards(param, settings)

    def __repr__(self) -> str:
        name, _, groups = super().__repr__().partition("\n")
        package = "goptim." if type(self).__module__.startswith(f"{__package__}.") else ""
        lines = [f"goptim's {option}: {value}" for option, value in self._given_options().items()]
        return "\n".join([package + name, *lines, groups])

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in _PICKLED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        checkpoints.unseal(state["state"])
        super().__setstate__(state)
        if self.defaults.get("fused"):
            self._step_supports_amp_scaling = True
