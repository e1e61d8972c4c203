"""The step that goptim's optimizers share."""

import functools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Protocol, overload

import torch
from torch import Tensor

from .._runtime.library import Commit, Norm, Refusal
from .._runtime.tensors import refuse_tracing
from .._runtime.torch_private import check_graph_capture, is_under_dynamo, outside_graph
from .._state.options import unscaling_factor
from .._state.settings import Group
from .._step import clip
from .._step.groups import Groups, Selection
from .._step.lean import Arguments, Loss, lean
from .._step.scaler import Scaler, unscale
from .._step.sort import sort
from .._step.step import step, torch_path_warning
from . import slow_passes
from .saving import Saving


class InBackward(Protocol):
    """What an optimizer tells the hooks that step it in the backward pass."""

    def attach(self) -> None: ...

    def check_step(self, scaled: bool) -> None: ...


class NativeOptimizer(Saving):
    """A subclass names its `_family`, and also inherits from torch's class if there is one."""

    skipped_steps = 0
    """How many steps a non-finite norm has skipped."""

    _norm: Norm | None = None
    _warned = False
    _has_begun = False
    _in_backward: InBackward | None = None

    @functools.cached_property
    def grad_norm(self) -> Tensor | None:
        """The norm of the gradients before the last step clipped them, if `max_grad_norm` is set."""
        return None if self._norm is None else clip.reported(self._norm)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"grad_norm": self.grad_norm}

    @staticmethod
    def profile_hook_step(func: Callable[Arguments, Loss]) -> Callable[Arguments, Loss]:
        return lean(func, torch.optim.Optimizer.profile_hook_step(func))

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            options = self._groups().settings(self.defaults | param_group).options
            if options.max_grad_norm and "max_grad_norm" in param_group:  # a wrapper has copied its keywords there
                clip.refuse_partitions(())
        super().add_param_group(param_group)
        self._given_keys = self._given_keys.union(param_group)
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
        # Leaving the graph costs a small network a tenth of its step, even where there is none.
        (self._step_outside_graph if is_under_dynamo() else self._step_eagerly)(grad_scale)
        return loss

    @outside_graph
    def _step_outside_graph(self, grad_scale: float) -> None:
        self._step_eagerly(grad_scale)

    def _step_eagerly(self, grad_scale: float) -> None:
        # GradScaler sets these two around the step of a fused=True optimizer.
        found_inf, loss_scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        try:
            if self._in_backward:
                self._in_backward.check_step(scaled=found_inf is not None or grad_scale != 1)
            if isinstance(found_inf, Tensor) and grad_scale == 1 and self._is_fused_on_device():
                self._advance(None, scaler=Scaler(loss_scale, found_inf))
                return
            if found_inf is not None and float(found_inf):
                return
            norm = self._advance(None, grad_scale * unscaling_factor(loss_scale))
        finally:
            if self._in_backward:
                self._end_iteration()
        if norm is not None:
            self._norm = norm
            self.__dict__.pop("grad_norm", None)
            if not math.isfinite(norm.value):
                self.skipped_steps += 1
                clip.warn_of_skip(norm, self.skipped_steps)
        if loss_scale is not None:
            unscale(self._params(), loss_scale)

    def _params(self) -> Iterator[Tensor]:
        return (param for group in self.param_groups for param in group["params"])

    def _is_fused_on_device(self) -> bool:
        """Whether torch's fused kernels take the whole step."""
        options, groups = self._options(), self.param_groups
        fused = all(group.get("fused") and not group.get("offload", options.offload) for group in groups)
        return fused and not options.max_grad_norm and not any(one.is_cpu or one.is_mps for one in self._params())

    def _advance(
        self, selection: Selection | None, grad_scale: float = 1.0, scaler: Scaler | None = None
    ) -> Norm | None:
        """Steps these parameters, or all. The first step of an iteration also counts it."""
        if not self._has_begun:
            slow_passes.hint(self._params())
            self._has_begun = True
        self._review_restored()
        before = self._clock["before"]
        groups = self._groups(self._clock["count"] + (before is None))
        selection, call = selection or groups.everything(), groups.call(grad_scale)
        call.scaler, call.name_of = scaler, groups.name_of
        call.on_torch_path, call.on_conform = self._on_torch_path, self._warn_of_hazards
        if before is None:
            call.commits = self._counting(groups)
        else:
            selection = [(group | before.get(id(group), {}), first, params) for group, first, params in selection]
        if call.max_norm is not None:
            refuse_tracing("max_grad_norm")
            clip.refuse_partitions(self._params())
        outcome = step(sort(groups.runs(selection)), call)
        if not isinstance(outcome, Refusal):
            return outcome
        if self._leave_out_unusable():  # a refusal has written nothing
            return self._advance(selection, grad_scale, scaler)
        raise outcome.raised(groups.name_of)

    def _counting(self, groups: Groups) -> list[Commit]:
        commits, before = groups.progress(), None
        if isinstance(commits, Refusal):
            raise commits.raised()
        if self._in_backward:
            before = {id(group): {key: group.get(key) for key in items} for group, items, _ in commits}
        commits.append(Commit(self._clock, {"count": groups.iteration, "before": before}))
        return commits

    def _end_iteration(self) -> None:
        """The next step, in `step()` or in a backward pass, begins another."""
        self._clock["before"] = None

    def _on_torch_path(self, position: int, reason: str) -> None:
        if all("capturable" in group for group in self.param_groups):  # as in torch, the others need no such flag
            check_graph_capture(self)
        if not self._warned:
            warnings.warn(torch_path_warning(self._groups().name_of(position), reason), stacklevel=2)
            self._warned = True
