"""Overrides an operator's CPU kernel with a Python function, for some dtypes and sizes alone.

A kernel registered with `torch.library` would take every call through Python, and torch would warn of it. So the
function is registered for a twin of the operator, and the gate of gate/routes.c takes the place of torch's kernel in
the dispatch table. It chooses between the two on each call.
"""

import atexit
import functools
import importlib
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import torch

from .._runtime import torch_dispatch
from .._runtime.torch_dispatch import CPU_KEYS, KernelWords, Operator, without_dispatch, without_torch_function

_UNKNOWN_TORCH = "this version of torch has a dispatcher that goptim does not know"

Kernel = Callable[..., Any]
Shortcut = Callable[[int, Kernel], int]
"""Makes a gate that needs no boxing, from torch's unboxed kernel and the twin's. Returns its address, or 0 for none."""


class UnavailableError(Exception):
    """The operator is as it was. The message says why."""


class Operands(NamedTuple):
    """The arguments that the gate looks at, which are plain `Tensor`s in the operator's schema.

    A call's *work* is the product of all their sizes, without the first one's `shared` dimensions. So it counts the
    elements of one operand, or the multiplications in a product of two.
    """

    first: int = 0
    number: int = 1
    shared: tuple[int, ...] = ()


class Threshold(NamedTuple):
    """A call is overridden if its work is at least `least`, plus `per_element` for each element of its operands."""

    least: int = 0
    per_element: int = 0


class Override:
    """Make one for an operator, and keep it: it can be opened and closed any number of times, while other threads run.

    `kernel` gets the operator's arguments, less those at their defaults. The operators that it calls skip autograd,
    autocast and modes. If it returns NotImplemented, having changed nothing, torch's kernel runs and raises any error.
    """

    def __init__(self, name: str, kernel: Kernel, operands: Operands, shortcut: Shortcut | None = None) -> None:
        self._name, self._kernel, self._operands, self._shortcut = name, kernel, operands, shortcut
        self._unboxed_gate = 0
        self._twin: Operator | None = None
        self._original: Any = None
        self._slot: KernelWords | None = None
        self._gate = 0

    def open(self, thresholds: Mapping[torch.dtype, Threshold]) -> None:
        """For these dtypes of the first operand, in place of any before. Raises UnavailableError if it cannot."""
        self.close()
        try:
            self._open(thresholds)
        except ImportError as error:
            raise UnavailableError(f"goptim._gate cannot be loaded: {error}") from error
        except (AttributeError, OSError, RuntimeError, TypeError) as error:
            raise UnavailableError(f"{_UNKNOWN_TORCH} ({error})") from error

    def close(self) -> None:
        slot, self._slot = self._slot, None
        if slot is not None and slot.boxed == self._gate:  # or the program has registered a kernel since
            words = self._original.words
            slot.unboxed, slot.symbolic, slot.boxed = words.unboxed, words.symbolic, words.boxed

    def dispatch(self, *args: Any, **kwargs: Any) -> Any:
        """For a kernel that has just changed the thresholds: has the gate choose again."""
        name, _, overload = self._name.partition(".")
        return getattr(getattr(torch.ops.aten, name), overload or "default")(*args, **kwargs)

    def original(self, *args: Any, **kwargs: Any) -> Any:
        """For a kernel: runs torch's own."""
        return self._original.kernel.call_boxed(CPU_KEYS, *args, **kwargs)

    def _open(self, thresholds: Mapping[torch.dtype, Threshold]) -> None:
        set_route = gate_module().set_route
        operator = Operator.named(f"aten::{self._name}")
        words = operator.words
        first_words = words if self._twin is None else self._original.words
        if not (words.unboxed or words.symbolic) or bytes(words) != bytes(first_words):
            raise UnavailableError(f"the program has its own kernel for {self._name}")
        if self._twin is None:
            self._original, self._twin = operator, self._register_twin(operator)
        slot = operator.slot_like(self._twin)
        if slot is None:
            raise UnavailableError(_UNKNOWN_TORCH)
        first, number, shared = self._operands
        self._gate = set_route(
            operator.address,
            words.boxed,
            (self._twin.words.boxed, self._twin.words.functor, self._twin.handle_address),
            len(operator.handle.schema().arguments),
            (first, number, sum(1 << dim for dim in shared)),
            {torch_dispatch.shim_code(dtype): threshold for dtype, threshold in thresholds.items()},
        )
        # Each word is written whole, and the slot holds a working kernel after each.
        self._slot = slot
        slot.boxed = self._gate
        slot.unboxed, slot.symbolic = self._unboxed_gate, 0

    def _register_twin(self, operator: Operator) -> Operator:
        def call(*args: Any, **kwargs: Any) -> Any:
            with without_torch_function(), without_dispatch():
                result = self._kernel(*args, **kwargs)
            return self.original(*args, **kwargs) if result is NotImplemented else result

        torch_dispatch.hide_from_dynamo(call)
        name, signature = self._name.replace(".", "_as_"), str(operator.handle.schema()).partition("(")[2]
        _twins().define(f"{name}({signature}")
        _twins().impl(name, call, "CPU")
        if self._shortcut:
            self._unboxed_gate = self._shortcut(operator.words.unboxed, call)
        atexit.register(self.close)  # before torch drops the twin
        return Operator.named(f"goptim::{name}")


@functools.cache
def gate_module() -> ModuleType:
    module = importlib.import_module("goptim._gate")
    module.bind_torch(torch_dispatch.symbol_address)
    return module


@functools.cache
def _twins() -> Any:
    return torch.library.Library("goptim", "FRAGMENT")
