"""Lets CPU tensors pose as mps ones, in a process whose library was built with the stand-in for Metal."""

import contextlib
import ctypes
import importlib
from pathlib import Path

import pytest
import torch

import shim
from goptim._runtime import library as _library
from goptim._runtime import loader as _loader
from goptim._runtime import metal as _metal
from goptim._runtime.torch_private import EXTENSION_PATH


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

    def _after_torchs_queue(self, call, tensors_of):
        def checked(*arguments, **options):
            posing = not _metal._check_lock.locked()  # the self-check also steps on the CPU
            if any(isinstance(tensor, tuple) or (posing and tensor.is_mps) for tensor in tensors_of(arguments[0])):
                assert self._synchronized
                self._synchronized = False
            return call(*arguments, **options)

        return checked

    @staticmethod
    def _poses(handle):
        return shim.ask("get_dim", handle) and shim.ask("get_numel", handle) and not _metal._check_lock.locked()

    def _device_type(self, handle):
        return shim.constant("device_type_mps" if self._poses(handle) else "device_type_cpu")

    def _data_ptr(self, handle):
        """As on a Mac, it is the buffer's identity plus the tensor's offset."""
        data = shim.ask("get_data_ptr", handle)
        if not self._poses(handle):
            return data
        element_size = ctypes.CDLL(EXTENSION_PATH).aoti_torch_dtype_element_size(
            shim.ask("get_dtype", handle, ctypes.c_int32)
        )
        offset = shim.ask("get_storage_offset", handle) * element_size
        return self._buffer(data - offset, shim.ask("get_storage_size", handle)) + offset

    @contextlib.contextmanager
    def posing(self):
        """Every tensor with elements and dimensions is on mps. Step counters have no dimension."""
        describe = _metal.describe

        def with_buffer(tensor):
            address, size, *view = describe(tensor)
            buffer = _library._Address(self._buffer(address, size))
            buffer.storage = address.storage
            return buffer, size, *view

        queries = {
            "get_device_type": shim.answering(ctypes.c_int32, self._device_type),
            "get_data_ptr": shim.answering(ctypes.c_int64, self._data_ptr),
        }
        with pytest.MonkeyPatch.context() as patch, shim.rebound(**queries):
            patch.setattr(torch.Tensor, "is_mps", property(lambda t: t.ndim > 0 and t.numel() > 0), raising=False)
            patch.setattr(torch.Tensor, "is_cpu", property(lambda t: not t.is_mps), raising=False)
            patch.setattr(torch.backends.mps, "is_available", lambda: True)
            patch.setattr(torch.mps, "synchronize", lambda: setattr(self, "_synchronized", True))
            patch.setattr(_metal, "_DEVICE", "cpu")
            patch.setattr(_metal, "describe", with_buffer)
            for name, tensors_of in {
                "step": lambda sections: [row.weight for section in sections for row in section.rows],
                "sum_squares": list,
                "fill": lambda out: [out],
            }.items():
                patch.setattr(_library, name, self._after_torchs_queue(getattr(_library, name), tensors_of))
            yield "cpu"
        assert not self._runtime.standin_take_violations()
