"""The private parts of torch's dispatcher that overriding an operator needs."""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .torch_private import EXTENSION_PATH

_C: Any = torch._C
_WORD = ctypes.sizeof(ctypes.c_void_p)
_FURTHEST_SLOT = 4096  # bytes from the start of an operator, whose table alone is longer

CPU_KEYS = _C.DispatchKeySet(_C.DispatchKey.CPU)
_SELECT = _C.DispatchKey.BackendSelect
_KEYS_ABOVE_KERNELS = _C._dispatch_keyset_full() - _C._dispatch_keyset_full_after(_SELECT).add(_SELECT)

# Inside both, operators go straight to their kernels, unseen by autograd, autocast, modes and subclasses.
without_dispatch = functools.partial(_C._ExcludeDispatchKeyGuard, _KEYS_ABOVE_KERNELS)
without_torch_function = _C.DisableTorchFunction


class WithoutRandomDraws(TorchDispatchMode):
    """Raises in place of a draw on this thread. Restoring a generator afterwards would rewind other threads' draws."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise RuntimeError("it draws random numbers")
        return func(*args, **kwargs or {})


class KernelWords(ctypes.Structure):
    """The start of a c10::KernelFunction. Torch calls `boxed` when there is neither of the other two functions."""

    _fields_ = tuple((name, ctypes.c_size_t) for name in ("functor", "boxed", "unboxed", "symbolic"))


class Operator(NamedTuple):
    handle: Any  # a c10::OperatorHandle
    kernel: Any  # a copy of its CPU kernel, with `call_boxed`

    @classmethod
    def named(cls, name: str) -> "Operator":
        """For example "aten::mm.out"."""
        base, _, overload = name.partition(".")
        return cls(_C._dispatch_find_schema_or_throw(base, overload), torch.library.get_kernel(name, "CPU"))

    @property
    def handle_address(self) -> int:
        return _wrapped_address(self.handle)

    @property
    def address(self) -> int:
        return word_at(self.handle_address)

    @property
    def words(self) -> KernelWords:
        return KernelWords.from_buffer_copy(KernelWords.from_address(_wrapped_address(self.kernel)))

    def slot_like(self, model: "Operator") -> KernelWords | None:
        """The CPU's slot in this operator's dispatch table, or None if that does not hold its kernel.

        Its place is found by experiment, in a model that has no other kernel than the CPU's.
        """
        wanted = bytes(model.words)
        for offset in range(0, _FURTHEST_SLOT, _WORD):
            if ctypes.string_at(model.address + offset, len(wanted)) == wanted:
                slot = KernelWords.from_address(self.address + offset)
                return slot if bytes(slot) == bytes(self.words) else None
        return None


def word_at(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def _wrapped_address(wrapper: object) -> int:
    """Of the C++ object in an instance of a pybind11 class, whose first field points to it."""
    if type(type(wrapper)).__name__ != "pybind11_type":
        raise TypeError(f"{type(wrapper).__name__} is no pybind11 class")
    return word_at(id(wrapper) + object.__basicsize__)


@functools.cache
def _torch_library() -> ctypes.CDLL:
    return ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else EXTENSION_PATH)


def symbol_address(name: str) -> int:
    return ctypes.cast(_torch_library()[name], ctypes.c_void_p).value or 0


@functools.cache
def shim_code(dtype: torch.dtype) -> int:
    return int(_torch_library()[f"aoti_torch_dtype_{str(dtype).removeprefix('torch.')}"]())


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Keeps torch.compile out of a function and all that it calls, without the seconds that importing it takes."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def convolution_format(image: Tensor, weight: Tensor, *geometry: Any) -> torch.memory_format:
    """The layout of the results of torch's own kernel. `geometry` is what follows the bias in `torch.convolution`."""
    backend = _C._select_conv_backend(image, weight, None, *geometry)
    if image.dim() == 3:  # torch makes it a contiguous image one row high
        image = image.unsqueeze(2) if image.is_contiguous() else image.new_empty(1, 1, 1, 1)
        weight = weight.unsqueeze(2)
    layout: torch.memory_format = _C._conv_determine_backend_memory_format(image, weight, backend)
    return layout


flash_attention = torch._scaled_dot_product_flash_attention_for_cpu
flash_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
