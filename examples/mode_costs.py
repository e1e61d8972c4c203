"""The memory and the step time of each mode, on a wide transformer: the demo's fits in a CPU's cache."""

import functools
import statistics
import time

import torch
from char_model import Transformer, batches, load_text
from modes import MODES, Mode
from torch import Tensor

from goptim._bench import memory, timing
from goptim._cli.process import in_new_process

DEPTH = 6
_ROUNDS = 11


def _excerpt() -> Tensor:
    """A batch of one, so that activations hide little."""
    return next(batches(load_text()[0], seed=0))[:1]


def _peak_bytes(mode: Mode, width: int) -> int:
    torch.set_default_dtype(mode.dtype)
    batch = _excerpt()

    def train(width: int) -> None:
        model = Transformer(0, width, DEPTH)
        optimizer = mode.optimizer(model, 0)
        for _ in range(2):  # the state exists from the second on
            model(batch).backward()
            optimizer.step()
            optimizer.zero_grad()

    train(64)  # loads the code, which should not count
    before = memory.resident_bytes()
    return memory.peak_bytes(lambda: train(width)) - before


def peak_megabytes(name: str, width: int) -> float | None:
    """How far training, in the mode's own dtype, raises a new process's resident memory. None except on Linux."""
    return in_new_process(functools.partial(_peak_bytes, MODES[name], width)) / 1e6 if memory.MEASURABLE else None


class Stepper:
    """Replays gradients through a backward pass, and times the optimizer wherever it runs."""

    def __init__(self, mode: Mode, width: int, grads: list[Tensor]) -> None:
        model = Transformer(0, width, DEPTH).to(mode.dtype)
        self.params, self.grads = list(model.parameters()), [grad.to(mode.dtype) for grad in grads]
        self.seconds = self.started = 0.0
        # Hooks run in the order of their registration, so these two enclose step_in_backward's.
        for param in self.params:
            param.register_post_accumulate_grad_hook(self._start)
        self.optimizer = mode.optimizer(model, 0)
        for param in self.params:
            param.register_post_accumulate_grad_hook(self._stop)

    def _start(self, _: object = None) -> None:
        self.started = time.perf_counter()

    def _stop(self, _: object = None) -> None:
        self.seconds += time.perf_counter() - self.started

    def __call__(self) -> float:
        self.seconds = 0.0
        self.optimizer.zero_grad()
        torch.autograd.backward(self.params, self.grads)
        self._start()
        self.optimizer.step()
        self._stop()
        return self.seconds

    def bytes_per_parameter(self) -> float:
        """Of the weights, the gradients and the state that a step leaves."""
        grads = [param.grad for param in self.params if param.grad is not None]
        state = [tensor for state in self.optimizer.state.values() for tensor in state.values()]
        return sum(tensor.nbytes for tensor in (*self.params, *grads, *state)) / sum(p.numel() for p in self.params)


def step_costs(names: list[str], width: int) -> dict[str, dict[str, float]]:
    """The median time of a step, with the modes interleaved, and the bytes per parameter."""
    model = Transformer(0, width, DEPTH)
    grads = list(torch.autograd.grad(model(_excerpt()), list(model.parameters())))
    steppers = {name: Stepper(MODES[name], width, grads) for name in names}
    for stepper in steppers.values():
        stepper()
    times = timing.interleave(steppers, dict.fromkeys(names, _ROUNDS))
    return {
        name: {
            "step_ms": 1e3 * statistics.median(times[name].values()),
            "bytes_per_parameter": stepper.bytes_per_parameter(),
        }
        for name, stepper in steppers.items()
    }
