"""The private parts of torch behind its masks: a generator's lock and twister, and a way into `bernoulli_`."""

import contextlib
import ctypes
import functools
import re
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .torch_dispatch import CPU_KEYS, symbol_address, word_at

_SEARCHED = 512  # bytes from the start of a generator, whose twister alone is longer
_SEED = 0x1F2E3D4C5B6A7988

_BERNOULLI, _DETOUR = "aten::bernoulli_.float", "CustomRNGKeyId"
# at::_ops::bernoulli__float::redispatch, with libstdc++'s std::optional or with libc++'s.
_REDISPATCH = "_ZN2at4_ops16bernoulli__float10redispatchEN3c1014DispatchKeySetERNS_6TensorEd{}"
_OPTIONAL_GENERATORS = ("St8optionalINS_9GeneratorEE", "NSt3__18optionalINS_9GeneratorEEE")


class GeneratorLayout(NamedTuple):
    class_word: int  # the first of every generator of this C++ class
    mutex: int  # an offset in bytes
    twister: int

    def addresses(self, generator: torch.Generator) -> tuple[int, int] | None:
        """Of its mutex and its twister, or None for another kind of generator, such as a GPU's."""
        start = _address(generator)
        return (start + self.mutex, start + self.twister) if word_at(start) == self.class_word else None


def find_layout(idle_mutex: bytes) -> GeneratorLayout | None:
    """None if this build's generator is not as rng/twister.go describes it, or has no such mutex before its device."""
    generator = torch.Generator("cpu").manual_seed(_SEED)
    start = _address(generator)
    memory = ctypes.string_at(start, _SEARCHED)
    device, keys = struct.pack("bb", 0, -1), struct.pack("Q", CPU_KEYS.raw_repr())
    mutex = _find(memory, idle_mutex + device, 6, keys)
    seed_left_and_seeded, next_and_first_word = struct.pack("Qi?", _SEED, 1, True), struct.pack("II", 0, _SEED % 2**32)
    twister = _find(memory, seed_left_and_seeded, 3, next_and_first_word)
    return None if mutex is None or twister is None else GeneratorLayout(word_at(start), mutex, twister)


def add_detour(kernel: Callable[..., Any]) -> tuple[int, int] | None:
    """Registers a kernel for `bernoulli_` under a key that none of torch's own tensors and generators has.

    Returns the address of the operator's `redispatch` and the keys that take it there, or None with nothing done.
    """
    private: Any = torch._C
    for optional in _OPTIONAL_GENERATORS:
        with contextlib.suppress(AttributeError, RuntimeError):  # no such symbol, or no such key
            redispatch = symbol_address(_REDISPATCH.format(optional))
            keys = private.DispatchKeySet(private._dispatch_key_parse(_DETOUR)).raw_repr()
            if not private._dispatch_has_kernel_for_dispatch_key(_BERNOULLI, _DETOUR):
                _kernels().impl(_BERNOULLI, kernel, _DETOUR)
                return redispatch, keys
    return None


@functools.cache
def _kernels() -> Any:
    return torch.library.Library("aten", "IMPL")


def _find(memory: bytes, before: bytes, padding: int, after: bytes) -> int | None:
    match = re.search(re.escape(before) + b"." * padding + re.escape(after), memory, re.DOTALL)
    return None if match is None else match.start()


def _address(generator: Any) -> int:
    return int(generator._cdata)
