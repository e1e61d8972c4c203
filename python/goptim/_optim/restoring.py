"""Which of a checkpoint's options an optimizer takes on.

Nobody asked for a restored option in this run, so one that cannot work here is left out, where a given one is an error.
"""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from .._runtime.library import Row
from .._runtime.torch_private import is_tracing
from .._state import checkpoints, compensation, note
from .._state.options import DEFAULTS, OF_WHOLE_OPTIMIZER, Options, overridden
from .._state.settings import Group
from .._step import clip
from .._step.route import Way, Work, route
from .options import WithOptions

_NEVER_RESTORED = ("offload",)  # it suits a machine, not a run
_WHOLE_GROUP = -1

Gradient = Callable[[Tensor], Tensor | None]


def _present(param: Tensor) -> Tensor | None:
    return param.grad


def expected(param: Tensor) -> Tensor | None:
    """A weight stands in for a gradient that is yet to come."""
    return param if param.requires_grad and param.grad is None else param.grad


class Restoring(WithOptions):
    _in_backward: Any = None
    _pristine = True  # until the first step or load
    _given_keys: frozenset[str] = frozenset()  # of the groups, as the program added them

    def _leave_out_unusable(self, gradient: Gradient = _present) -> bool:
        """Drops the restored options that can no longer work, as when the model has moved. Says if there were any."""
        before = self._restored
        if before:
            self._restore(before, self.param_groups, gradient)
        if self._restored == before:
            return False
        for param, settings in self._groups().each():
            if compensation.is_held(self.state.get(param, {})):
                compensation.conform(self.state[param], param, settings)
        return True

    def _review_restored(self) -> None:
        """Runs before every step, so it must usually be quick."""
        if self._pristine and self.state:  # ZeroRedundancyOptimizer loads by filling in the state
            filled = checkpoints.held_by(self)
            groups = checkpoints.merged_groups(filled, self, self._given_keys)
            self._restore(note.evident_options(filled), groups)
            checkpoints.translate_in_place(self, groups, self._groups().settings)
        self._pristine = False
        if "max_grad_norm" in self._restored and self._obstacle_to_clipping():
            self._leave_out_unusable()

    def _restore(self, saved: Mapping[str, Any], groups: list[Group], gradient: Gradient = expected) -> None:
        """Takes on the saved options that were not given and can work with these groups, in place of earlier ones."""
        given = {*vars(self), *_NEVER_RESTORED, *["state_dtype"] * self._moments_like_weight}
        wanted, reasons = note.understood({name: value for name, value in saved.items() if name not in given})
        offered = self._family.option_keys.difference(self._family.lacks)
        reasons |= {name: f"{type(self).__name__} has no such option" for name in wanted if name not in offered}
        if "max_grad_norm" in wanted.keys() - reasons and (reason := self._obstacle_to_clipping()):
            reasons["max_grad_norm"] = reason
        reasons |= self._unsteppable(_without(wanted, reasons), groups, gradient)
        if reasons:
            listed = "; and ".join(f"{name}={note.described(saved[name])} ({why})" for name, why in reasons.items())
            warnings.warn(f"the checkpoint's run had {listed}. That cannot work here, so it is left out", stacklevel=2)
        self._restored = _without(wanted, reasons)

    def _obstacle_to_clipping(self) -> str | None:
        if self._in_backward:
            return "step_in_backward never has every gradient at once"
        if is_tracing():
            return "the step is being traced"
        return clip.partition_refusal(param for group in self.param_groups for param in group["params"])

    def _unsteppable(self, wanted: Mapping[str, Any], groups: list[Group], gradient: Gradient) -> dict[str, str]:
        """The options that would make a step refuse a parameter that it otherwise takes, each with the refusal."""
        kept = {name: value for name, value in wanted.items() if name in OF_WHOLE_OPTIMIZER}
        if kept == wanted or not self._refusals(wanted, groups, gradient):
            return {}
        reasons, before = {}, self._refusals(kept, groups, gradient)
        for name in reversed(Options._fields):  # `lazy` first, since a format may need it
            if name in wanted.keys() - kept:
                after = self._refusals(kept | {name: wanted[name]}, groups, gradient)
                if new := after.keys() - before:
                    reasons[name] = after[min(new)]
                else:
                    kept[name], before = wanted[name], after
        return reasons

    def _refusals(
        self, restored: Mapping[str, Any], groups: list[Group], gradient: Gradient
    ) -> dict[tuple[int, int], str]:
        """Why a step with these options restored would fail, by the index of the group and of the parameter in it."""
        reader = self._groups()
        reader.options = overridden(overridden(DEFAULTS, restored), vars(self))
        refusals = {}
        for number, group in enumerate(groups):
            pairs = ((param, gradient(param)) for param in group["params"])
            rows = [Row(index, param, grad, None) for index, (param, grad) in enumerate(pairs) if grad is not None]
            try:
                read = reader.settings(group)
                runs = read.family.split(read, rows)
            except ValueError as error:
                refusals[number, _WHOLE_GROUP] = str(error)
                continue
            for settings, alike in runs:
                routes = {(number, row.position): route(Work.of(row, settings)) for row in alike}
                refusals |= {place: way.reason for place, way in routes.items() if way.way is Way.REFUSED}
        return refusals


def _without(options: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}
