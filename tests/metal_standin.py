"""Lets CPU tensors pose as mps ones, in a process whose library was built with the stand-in for Metal."""

import contextlib
import ctypes
import importlib
from pathlib import Path

import pytest
import torch

from goptim._runtime import library as _library
from goptim._runtime import loader as _loader
from goptim._runtime import metal as _metal


class StandIn:
    def __init__(self, folder):
        importlib.import_module("torch._dynamo")  # optimizers import it lazily, and it inspects what `posing` patches
        ctypes.CDLL(_loader.runtime().native.__file__).goptim_standin_start(bytes(folder))
        (path,) = Path(folder).glob("*.so")
        self._runtime = ctypes.CDLL(str(path))
        self._runtime.standin_wrap.restype = ctypes.c_void_p
        self._runtime.standin_take_violations.restype = ctypes.c_char_p
        self._buffers = {}
        self._synchronized = False

    def fail(self, stage):
        self._runtime.standin_fail(stage.encode())

    def commits(self):
        return self._runtime.standin_count(b"commit")

    def _buffer(self, *memory):
        if memory not in self._buffers:
            self._buffers[memory] = self._runtime.standin_wrap(*map(ctypes.c_void_p, memory)) or 0
        return self._buffers[memory]

    def _as_on_a_mac(self, call, tensors_of):
        """The extension module reads no mps tensor itself, and torch's queue must have been drained."""

        def checked(*arguments, **options):
            tensors = tensors_of(arguments[0])
            if any(isinstance(tensor, tuple) for tensor in tensors):
                assert self._synchronized
                self._synchronized = False
            elif not _metal._check_lock.locked() and any(tensor.is_mps for tensor in tensors):
                raise _library.TensorError("not a CPU tensor")
            return call(*arguments, **options)

        return checked

    @contextlib.contextmanager
    def posing(self):
        """Every tensor with elements and dimensions is on mps. Step counters have no dimension."""
        describe = _metal.describe

        def with_buffer(tensor):
            address, size, *view = describe(tensor)
            buffer = _library._Address(self._buffer(address, size))
            buffer.storage = address.storage
            return buffer, size, *view

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.Tensor, "is_mps", property(lambda t: t.ndim > 0 and t.numel() > 0), raising=False)
            patch.setattr(torch.backends.mps, "is_available", lambda: True)
            patch.setattr(torch.mps, "synchronize", lambda: setattr(self, "_synchronized", True))
            patch.setattr(_metal, "_DEVICE", "cpu")
            patch.setattr(_metal, "describe", with_buffer)
            for name, tensors_of in {
                "step": lambda sections: [row[1] for section in sections for row in section.rows],
                "sum_squares": list,
                "fill": lambda out: [out],
            }.items():
                patch.setattr(_library, name, self._as_on_a_mac(getattr(_library, name), tensors_of))
            patch.setattr(_library, "are_plain", lambda _: False)
            patch.setattr(_library, "sort", lambda rows, *_: [(at, _library.ODD, row) for at, row in enumerate(rows)])
            yield "cpu"
        assert not self._runtime.standin_take_violations()
