"""What the optimizers share: their options, the step, and loading checkpoints whole."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar, overload

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from .._runtime import library as _library
from .._runtime.tensors import is_tracing, refuse_tracing
from .._state import slots as _state
from .._state.settings import Rule, Settings, check_options, checked_max_grad_norm, checked_seed, unscaling_factor
from .._step import clip as _clip
from .._step import step as _step
from .._step.route import Work

if TYPE_CHECKING:
    from .backward import BackwardSteps

Loss = TypeVar("Loss")
Group = dict[str, Any]
Selection = Sequence[tuple[Group, int, Sequence[Tensor]]]
"""Runs of parameters, each with its group and the position of its first parameter in the optimizer."""

_PICKLED = ("state_dtype", "bias_correction", "rounding", "max_grad_norm", "seed", "grad_norm", "_moments_like_weight")


@dataclass
class _Sealed:
    """Carries a parameter's state through torch's loader, which would cast its tensors to the weight's dtype."""

    state: _state.State


class NativeOptimizer(torch.optim.Optimizer):
    """The step of every goptim optimizer. A subclass names its rule, and also inherits from torch's class."""

    state_dtype: torch.dtype | None
    bias_correction: bool
    max_grad_norm: float | None
    rounding: str
    seed: int
    grad_norm: Tensor | None = None
    """The norm of the gradients before the last step clipped them, if `max_grad_norm` is set."""

    _moments_like_weight = False
    _warned = False
    _in_backward: "BackwardSteps | None" = None

    def _rule(self, group: Group) -> Rule:
        raise NotImplementedError

    def _set_options(
        self,
        state_dtype: torch.dtype | None,
        bias_correction: bool,
        max_grad_norm: float | None,
        rounding: str,
        seed: int,
    ) -> None:
        # Attributes rather than defaults: a key in the groups would break loading torch's distributed checkpoints.
        check_options(state_dtype, rounding)
        self.state_dtype, self.bias_correction, self.rounding = state_dtype, bias_correction, rounding
        self.max_grad_norm = None if max_grad_norm is None else checked_max_grad_norm(max_grad_norm)
        self.seed = checked_seed(seed)

    def _settings(self, group: Group) -> Settings:
        state_dtype, rounding = group.get("state_dtype", self.state_dtype), group.get("rounding", self.rounding)
        check_options(state_dtype, rounding)
        # ZeroRedundancyOptimizer copies its keywords into the groups.
        if "max_grad_norm" in group or ("seed" in group and checked_seed(group["seed"]) != self.seed):
            if "max_grad_norm" in group:
                _clip.refuse_partitions(())
            raise ValueError(
                "max_grad_norm and seed apply to the whole optimizer, so a parameter group cannot set them"
            )
        bias_correction = group.get("bias_correction", self.bias_correction)
        return Settings(self._rule(group), group, state_dtype, bias_correction, rounding, self._moments_like_weight)

    def _everything(self) -> Selection:
        selection, position = [], 0
        for group in self.param_groups:
            selection.append((group, position, group["params"]))
            position += len(group["params"])
        return selection

    def _named(self, selection: Selection) -> Iterator[tuple[int, str, Tensor, Settings]]:
        """Each parameter with its position, its name (or that position) and its settings."""
        starts = {id(group): start for group, start, _ in self._everything()}
        for group, first, params in selection:
            settings, names = self._settings(group), group.get("param_names", ())
            for position, param in enumerate(params, first):
                index = position - starts[id(group)]
                yield position, names[index] if index < len(names) else str(position), param, settings

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._settings(param_group)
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

    @_disable_dynamo
    def _step_eagerly(self, grad_scale: float) -> None:
        # GradScaler sets these two around the step of a fused=True optimizer.
        found_inf, loss_scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        if self._in_backward:
            self._in_backward.check_step(scaled=found_inf is not None or grad_scale != 1)
        if found_inf is not None and float(found_inf):
            return
        grad_scale *= unscaling_factor(loss_scale)
        scale: float | None = grad_scale
        if self.max_grad_norm is not None:
            refuse_tracing("max_grad_norm")
            _clip.refuse_partitions(param for group in self.param_groups for param in group["params"])
            grads = [param.grad for param in self._with_grads()]
            self.grad_norm, scale = _clip.clip(grads, grad_scale, checked_max_grad_norm(self.max_grad_norm))
        if scale is not None:
            self._advance(self._everything(), scale)
        if loss_scale is not None:
            self._unscale_grads(float(loss_scale))

    def _with_grads(self) -> list[Any]:
        return [param for group in self.param_groups for param in group["params"] if param.grad is not None]

    def _unscale_grads(self, loss_scale: float) -> None:
        """Leaves the gradients unscaled, as torch's fused kernel does."""
        with torch.no_grad():
            for param in dict.fromkeys(self._with_grads()):
                if 0 in param.grad.stride():
                    param.grad = param.grad / loss_scale
                else:
                    param.grad.div_(loss_scale)

    def _advance(self, selection: Selection, grad_scale: float) -> None:
        seed = checked_seed(self.seed)
        try:
            if not is_tracing() and (groups := self._ready_rows(selection)) is not None:
                return _library.step(groups, grad_scale, seed)
        except (_library.TensorError, TypeError):
            pass  # Nothing was written. The general path prepares the tensors, or names what is wrong.
        stateless = [param for _, _, params in selection for param in params if param not in self.state]
        try:
            works = [
                Work(position, f"parameter {name}", param, param.grad, self.state[param], settings)
                for position, name, param, settings in self._named(selection)
                if param.grad is not None
            ]
            with torch.set_grad_enabled(bool(self.defaults.get("differentiable"))):
                self._warned |= _step.step(works, grad_scale, seed, warn=not self._warned)
        finally:
            for param in stateless:
                if not self.state[param]:
                    del self.state[param]

    def _ready_rows(self, selection: Selection) -> list[_library.Group] | None:
        """The hot path: the tensors as they stand, for the library to check. None if some state needs work first."""
        groups, state_of = [], self.state.get
        for group, first, params in selection:
            settings = self._settings(group)
            if settings.needs_torch():
                return None
            usual = (
                settings.state_dtype is None and settings.rounding != "compensated" and len(settings.rule.moments) == 2
            )
            second, keys = settings.rule.moments[1], () if usual else _state.row_keys(settings)
            rows: list[_library.Row] = []
            for position, param in enumerate(params, first):
                if (grad := param.grad) is None:
                    continue
                if not (state := state_of(param)):
                    return None
                if usual:
                    rows.append((position, param, grad, state.get("step"), state.get("exp_avg"), state.get(second)))
                elif _state.has_requested_format(state, param, settings):
                    rows.append((position, param, grad, *map(state.get, keys)))
                else:
                    return None
            groups.append((settings.hyper(), rows))
        return groups

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a copy of a checkpoint from goptim, torch or DeepSpeed. Moments take this optimizer's `state_dtype`."""
        # As the last hook, it sees what the user's hooks made of the checkpoint.
        with self.register_load_state_dict_pre_hook(lambda _, checkpoint: self._sealed(checkpoint)):
            super().load_state_dict(state_dict)

    def _sealed(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        saved_groups, states = checkpoint["param_groups"], dict(checkpoint["state"])
        if [len(group["params"]) for group in saved_groups] != [len(group["params"]) for group in self.param_groups]:
            return checkpoint  # for torch to refuse
        # What a checkpoint from another optimizer does not mention stays as it is.
        saved_groups = [group | saved for saved, group in zip(saved_groups, self.param_groups, strict=True)]
        for saved, group in zip(saved_groups, self.param_groups, strict=True):
            settings = self._settings(saved)
            for key, param in zip(saved["params"], group["params"], strict=True):
                if state := checkpoint["state"].get(key):
                    with _step.blaming(f"parameter {key}"):
                        states[key] = _Sealed(_state.loaded(state, param, settings))
        return checkpoint | {"state": states, "param_groups": saved_groups}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in _PICKLED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for param, value in state["state"].items():
            if isinstance(value, _Sealed):
                state["state"][param] = value.state
        super().__setstate__(state)
        if self.defaults.get("fused"):
            self._step_supports_amp_scaling = True
