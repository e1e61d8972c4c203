"""L-BFGS."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .._lbfgs import iteration as lbfgs
from .._runtime.tensors import refuse_tracing
from .._runtime.torch_private import lbfgs_params, outside_graph, restore_lbfgs_params

Loss = TypeVar("Loss")


class LBFGS(torch.optim.LBFGS):
    """`torch.optim.LBFGS`, with its arguments, its state and its line search. Each direction takes one native call.

    That holds for float32 and float64 weights on the CPU, real or complex. Torch's operators serve any others, with a
    warning. It has none of goptim's options.

    Example:
        >>> import goptim, torch
        >>> x = torch.zeros(2, requires_grad=True)
        >>> optimizer = goptim.LBFGS([x], line_search_fn="strong_wolfe")
        >>> def closure():
        ...     optimizer.zero_grad()
        ...     loss = (x[0] - 1) ** 2 + 10 * (x[1] + 2) ** 2
        ...     loss.backward()
        ...     return loss
        >>> _ = optimizer.step(closure)
        >>> x.detach().round(decimals=3)
        tensor([ 1., -2.])
    """

    _warned = False

    @outside_graph
    @torch.no_grad()
    def step(self, closure: Callable[[], Loss]) -> Loss:  # type: ignore[override]
        """Runs up to `max_iter` iterations, and returns the loss from before them.

        Args:
            closure: clears the gradients, evaluates the loss, calls `backward` and returns the loss.
        """
        refuse_tracing("LBFGS.step")
        if not callable(closure):
            raise TypeError(f"LBFGS.step needs a closure that evaluates the loss, but got {type(closure).__name__}")
        if fault := lbfgs.fault(self):
            raise RuntimeError(fault)
        if not lbfgs_params(self):
            with torch.enable_grad():
                return closure()
        step = lbfgs.Step(self, closure)
        loss: Loss = step.run()
        if step.reason and not self._warned:
            self._warned = True
            warnings.warn(f"goptim steps LBFGS with torch's code: {step.reason}", stacklevel=2)
        return loss

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        restore_lbfgs_params(self)
