"""The devices that the offload tests run on, and the comparison that most of them make."""

import contextlib
import ctypes
import inspect
import types
from unittest import mock

import pytest
import torch
from simulated import TYPE, DeviceTensor, Simulator

import goptim
import shim
from goptim._cli.optimizers import OPTIMIZERS
from goptim._runtime import library
from goptim._step.offload import ring
from goptim._step.offload.link import Link, accelerator
from support import assert_same, native, params_of, set_grads

RULES = [name for name, rule in OPTIMIZERS.items() if "offload" in inspect.signature(rule).parameters]
REAL = accelerator()
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

# Small enough that the shapes below are packed, cut, and go round the ring several times.
BUFFER_BYTES, DEPTH = 8192, 3
SHAPES = ((), (7,), (0, 3), (67, 131), (2, 3, 4, 5), (4500,))


def _data_ptr(handle):
    """A simulated tensor has no memory of its own, and the sort asks only whether it has any."""
    on_cpu = shim.ask("get_device_type", handle, ctypes.c_int32) == shim.constant("device_type_cpu")
    return shim.ask("get_data_ptr", handle) if on_cpu else 1


def _sort_as_plain(rows, *arguments, sort=library.sort, data_ptr=shim.answering(ctypes.c_int64, _data_ptr)):  # noqa: B008
    """So that simulated rows that are ready take the quick way, as a real device's do."""
    if any(row.weight.device.type != TYPE for row in rows):
        return sort(rows, *arguments)
    with shim.rebound((torch.Tensor, DeviceTensor), get_data_ptr=data_ptr):
        return sort(rows, *arguments)


@contextlib.contextmanager
def simulated(seed=None, **limits):
    simulator = Simulator(seed, **limits)
    with (
        mock.patch.object(ring, "shared", ring.Ring(simulator, BUFFER_BYTES, DEPTH)),
        mock.patch.object(library, "sort", _sort_as_plain),
        simulator.running(),
    ):
        devices = [torch.device(TYPE, index) for index in range(2)]
        yield types.SimpleNamespace(device=devices[0], devices=devices, simulator=simulator, stall=lambda: None)


@contextlib.contextmanager
def real():
    devices = [torch.device(REAL.type, index) for index in range(torch.accelerator.device_count())]

    def stall():
        """Keeps the current stream busy, so that a copy which does not wait for it gets ahead."""
        busy = torch.ones(4096, 4096, device=devices[0])
        for _ in range(3):
            busy = busy @ busy

    with mock.patch.object(ring, "shared", ring.Ring(Link(), BUFFER_BYTES, DEPTH)):
        yield types.SimpleNamespace(device=devices[0], devices=devices, simulator=None, stall=stall)


def weights_on(device, dtype=torch.float32, shapes=SHAPES):
    generator = torch.Generator().manual_seed(0)
    wide = torch.promote_types(dtype, torch.float32)
    values = [torch.randn(shape, dtype=wide, generator=generator).to(dtype) for shape in shapes]
    return [torch.nn.Parameter(value.to(device)) for value in values]


def started(optimizer):
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


def twins(gpu, rule="AdamW", build=weights_on, **options):
    """An offloading optimizer on the GPU, and the oracle: the same one on CPU tensors."""
    rule = getattr(goptim, rule)
    optimizers = rule(build(gpu.device), offload=True, **options), rule(build(torch.device("cpu")), **options)
    return tuple(map(started, optimizers))


def queue_grads(gpu, params, seed):
    """Gradients that the device has yet to compute, as after a backward pass."""
    set_grads(params, seed)
    gpu.stall()
    for param in params:
        param.grad = param.grad * 0.5


def train_both(gpu, optimizers, steps=2, first=0):
    for optimizer in optimizers:
        for seed in range(first, first + steps):
            queue_grads(gpu, params_of(optimizer), seed)
            with native():
                optimizer.step()
            optimizer.zero_grad()


def assert_state_on_the_cpu(optimizer):
    tensors = [value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)]
    assert {tensor.device.type for tensor in tensors} <= {"cpu"}


def assert_same_bits(offloaded, oracle):
    assert_state_on_the_cpu(offloaded)
    for got, want in zip(params_of(offloaded), params_of(oracle), strict=True):
        assert_same(got.detach().cpu(), want.detach())
        assert_same(offloaded.state.get(got, {}), oracle.state.get(want, {}))
