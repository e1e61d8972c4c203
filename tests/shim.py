"""Changes what the extension module's C learns from torch, so that a stand-in's tensors pose as a device's."""

import contextlib
import ctypes
import functools

import torch

from goptim._runtime import loader
from goptim._runtime.torch_private import EXTENSION_PATH, probe_layout

Query = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)
_TORCH = ctypes.CDLL(EXTENSION_PATH)
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_layout = functools.cache(probe_layout)


def ask(name, handle, kind=ctypes.c_int64):
    """Torch's own answer about a tensor."""
    answer = kind()
    assert _TORCH[f"aoti_torch_{name}"](ctypes.c_void_p(handle), ctypes.byref(answer)) == 0
    return answer.value


def constant(name):
    return _TORCH[f"aoti_torch_{name}"]()


def answering(kind, function):
    """A function for `rebound`, from one that takes a tensor's handle."""

    def query(handle, result):
        kind.from_address(result).value = function(handle)
        return 0

    return Query(query)


@functools.cache
def _address(name):
    return ctypes.cast(_TORCH[f"aoti_torch_{name}"], ctypes.c_void_p).value


def _bind(types, queries):
    def address(name):
        return ctypes.cast(queries[name], ctypes.c_void_p).value if name in queries else _address(name)

    loader.loaded().native.bind_torch(address, types, _layout())


@contextlib.contextmanager
def rebound(types=_PLAIN, **queries):
    """Inside it these two types are the plain ones, and these functions take the place of torch's."""
    _bind(types, queries)
    try:
        yield
    finally:
        _bind(_PLAIN, {})
