"""A step on the group and the state of a `torch.optim.LBFGS`. Only the recursion differs from torch's arithmetic."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS

from .._runtime import loader, recursion
from .._runtime.tensors import PLAIN_TYPES
from .._runtime.torch_private import lbfgs_params, replaces_flat_methods
from . import line_search
from .flat import flat_view

_LEAST_CURVATURE = 1e-10  # torch's: a step with less does not join the history


def obstacle(params: list[Tensor]) -> str | None:
    """Why no kernel will take the recursion for these weights."""
    for param in params:
        if not param.is_cpu:
            return f"a weight is on {param.device.type}"
        if type(param) not in PLAIN_TYPES:
            return f"a weight is a {type(param).__name__}"
        if param.dtype.to_real() not in (torch.float32, torch.float64):
            return f"a weight is {param.dtype}"
    return loader.obstacle() if params else "it has no parameters"


def fault(optimizer: LBFGS) -> str | None:
    """What is wrong with the optimizer's group or state, if anything is."""
    if len(optimizer.param_groups) != 1:
        return f"LBFGS takes one parameter group, but has {len(optimizer.param_groups)}"
    group, params = optimizer.param_groups[0], lbfgs_params(optimizer)
    if group["line_search_fn"] not in (None, "strong_wolfe"):
        return f"Invalid line_search_fn: {group['line_search_fn']!r}. Use None or 'strong_wolfe'"
    if not group["history_size"] >= 1:
        return f"Invalid history_size: {group['history_size']}. It must be at least 1"
    state = optimizer.state.get(params[0], {}) if params else {}
    if not state.get("n_iter"):
        return None
    if state.get("d") is None:
        return "the state of LBFGS counts iterations, but has no direction 'd'"
    size = sum(param.numel() * (2 if param.is_complex() else 1) for param in params)
    if state["d"].numel() != size and not replaces_flat_methods(optimizer):
        return f"the state of LBFGS is for {state['d'].numel()} weights, but the parameters have {size}"
    return None


class Step:
    """One call of `step`, on an optimizer that has parameters and no `fault`. Gradients must be off."""

    def __init__(self, optimizer: LBFGS, closure: Callable[[], Any]) -> None:
        self._weights, self._closure = flat_view(optimizer), torch.enable_grad()(closure)
        self._group = dict(optimizer.param_groups[0])  # the closure's changes wait for the next step
        self._state = optimizer.state[lbfgs_params(optimizer)[0]]
        self._evaluations = 0
        self._alphas: Tensor | Sequence[Tensor] = ()
        self.reason = ""
        """Why torch's operators ran a recursion, if they did."""

    def run(self) -> Any:
        """Returns what the closure first did."""
        group, state = self._group, self._state
        state.setdefault("func_evals", 0)
        state.setdefault("n_iter", 0)
        first_result = self._evaluate()
        iterations, finished = 0, self._is_flat()
        while iterations < group["max_iter"] and not finished:
            iterations += 1
            finished = not self._advance(last=iterations == group["max_iter"]) or self._should_stop()
        if len(self._alphas):
            state["al"][: len(self._alphas)] = self._alphas
        return first_result

    def _evaluate(self) -> Any:
        result = self._closure()
        self._loss = -float(result) if self._group.get("maximize") else float(result)
        self._grad = self._weights.gradient()
        self._count(1)
        return result

    def _count(self, evaluations: int) -> None:
        self._evaluations += evaluations
        self._state["func_evals"] += evaluations

    def _advance(self, last: bool) -> bool:
        """One iteration. Returns whether another may follow."""
        state, lr = self._state, self._group["lr"]
        length = lr.squeeze() if isinstance(lr, Tensor) else lr
        direction = self._grad.neg()
        if state["n_iter"]:
            history = recursion.History(state["old_stps"], state["old_dirs"], state["ro"])
            self._remember(history)
            self._precondition(direction, history)
        else:
            state.update(old_dirs=[], old_stps=[], ro=[], H_diag=1)
            shortening = self._grad.abs().sum().reciprocal()
            length = length * (shortening if shortening < 1 else 1.0)
        state.update(d=direction, t=length, prev_flat_grad=self._grad.clone(), prev_loss=self._loss)
        state["n_iter"] += 1

        slope = self._grad.dot(direction)
        if float(slope) > -self._group["tolerance_change"]:
            return False
        if self._group["line_search_fn"]:
            self._search(slope)
        self._weights.move(state["t"], direction)
        if not (self._group["line_search_fn"] or last):
            self._evaluate()
        return not last

    def _remember(self, history: recursion.History) -> None:
        """Adds the last iteration to the history."""
        state, size = self._state, int(self._group["history_size"])
        if "al" not in state:
            state["al"] = [None] * size
        step, change = state["d"] * state["t"], self._grad - state["prev_flat_grad"]
        curvature = change.dot(step)
        if float(curvature) > _LEAST_CURVATURE:
            for entries, newest in zip(history, (step, change, curvature.reciprocal()), strict=True):
                entries.append(newest)
                del entries[:-size]
            state["H_diag"] = curvature / change.dot(change)

    def _precondition(self, direction: Tensor, history: recursion.History) -> None:
        scale = self._state["H_diag"]
        if history.steps:
            self._alphas = direction.new_empty(len(history.steps))
            self.reason = self.reason or recursion.by_kernel(direction, self._alphas, history, scale)
        if self.reason or not history.steps:
            self._alphas = recursion.by_torch(direction, history, scale)

    def _search(self, slope: Tensor) -> None:
        state, evaluate = self._state, functools.partial(self._weights.evaluate_along, self._closure)
        line = line_search.Line(self._weights.copy(), state["t"], state["d"], self._loss, self._grad, slope)
        most_trials = self._group["max_eval"] - self._evaluations
        self._loss, self._grad, state["t"], evaluations = line_search.search(evaluate, line, most_trials)
        self._count(evaluations)

    def _is_flat(self) -> bool:
        return bool(float(self._grad.abs().max()) <= self._group["tolerance_grad"])

    def _should_stop(self) -> bool:
        state, least = self._state, self._group["tolerance_change"]
        return bool(
            self._evaluations >= self._group["max_eval"]
            or self._is_flat()
            or float(state["d"].abs().max()) * abs(float(state["t"])) <= least
            or abs(self._loss - state["prev_loss"]) < least
        )
