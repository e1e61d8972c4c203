"""The time that an iteration of LBFGS takes outside its closure, once the history is full."""

import functools
import time

import torch
from torch import Tensor

from ... import LBFGS
from .. import timing
from ..case import Bar, Case, Effort
from ..contestants import OURS, TORCH
from ..race import judge, timings
from ..results import Result
from ..shapes import PINN, Shapes, shrunk

_HISTORY, _ITERATIONS, _ROUNDS = 100, 20, 15


class _Descent:
    """Minimises a quadratic that is too ill-conditioned ever to converge."""

    def __init__(self, cls: type[torch.optim.LBFGS], shapes: Shapes, dtype: torch.dtype, search: str | None) -> None:
        self._params = [torch.ones(shape, dtype=dtype, requires_grad=True) for shape in shapes]
        generator = torch.Generator().manual_seed(0)
        self._curvatures = [10 ** (6 - 6 * torch.rand(shape, dtype=dtype, generator=generator)) for shape in shapes]
        self._closure_seconds = 0.0
        self._optimizer = cls(self._params, max_iter=_ITERATIONS, history_size=_HISTORY, line_search_fn=search)

    def _closure(self) -> Tensor:
        start = time.perf_counter()
        self._optimizer.zero_grad()
        pairs = zip(self._curvatures, self._params, strict=True)
        loss = torch.stack([(curvature * param.square()).sum() for curvature, param in pairs]).sum()
        loss.backward()
        self._closure_seconds += time.perf_counter() - start
        return loss

    def __call__(self) -> float:
        """Takes a step, and returns the seconds of each iteration outside the closure."""
        state = self._optimizer.state[self._params[0]]
        before, self._closure_seconds, start = state.get("n_iter", 0), 0.0, time.perf_counter()
        self._optimizer.step(self._closure)
        return (time.perf_counter() - start - self._closure_seconds) / max(int(state["n_iter"] - before), 1)

    def history(self) -> int:
        return len(self._optimizer.state[self._params[0]]["ro"])


def _measure(shapes: Shapes, dtype: torch.dtype, search: str | None, result: Result, effort: Effort) -> None:
    classes = {OURS: LBFGS, TORCH: torch.optim.LBFGS}
    runs = {name: _Descent(cls, shrunk(shapes, effort.shrink), dtype, search) for name, cls in classes.items()}
    timing.interleave(runs, dict.fromkeys(runs, _HISTORY // _ITERATIONS // effort.shrink + 1))
    result.notes.append(f"the history held {runs[OURS].history()} steps, and torch's held {runs[TORCH].history()}")
    times = timing.interleave(runs, dict.fromkeys(runs, effort.rounds or _ROUNDS))
    result.timings = timings(times, dict.fromkeys(runs, 4 * _HISTORY * dtype.itemsize * result.elements))
    result.verdicts.append(judge(Bar(3, (TORCH,)), {row.contestant: row.ratio for row in result.timings}))


def _case(name: str, what: str, shapes: Shapes, dtype: torch.dtype, search: str | None, seconds: float = 4) -> Case:
    title = f"An iteration of LBFGS outside its closure, {what}"
    measure, footprint = functools.partial(_measure, shapes, dtype, search), 5 * _HISTORY * dtype.itemsize
    return Case(name, title, shapes, measure=measure, footprint=footprint, seconds=seconds)


CASES = [
    _case("lbfgs", "fp32, line search", PINN, torch.float32, "strong_wolfe"),
    _case("lbfgs-float64", "fp64, line search", PINN, torch.float64, "strong_wolfe"),
    _case("lbfgs-fixed", "fp32, no line search", PINN, torch.float32, None),
    _case("lbfgs-large", "fp32, line search, 250,000 weights", ((500, 500),), torch.float32, "strong_wolfe", 25),
]
