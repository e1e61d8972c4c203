"""What offload and torch's path ask of the devices and of the host."""

import contextlib
import types
import warnings
from unittest import mock

import pytest
import torch
from devices import assert_same_bits, queue_grads, train_both, twins, weights_on

import goptim
from goptim._step import sort, torch_path
from goptim._step.offload import step as offload
from goptim._step.offload.link import Link
from support import native, parameter, params_of, refused

pytestmark = pytest.mark.filterwarnings("ignore:goptim steps")


def test_a_step_on_the_second_device_leaves_the_first_alone(simulation):
    params = weights_on(simulation.devices[1])
    optimizer = goptim.AdamW(params, offload=True)
    queue_grads(simulation, params, 0)
    simulation.simulator.contexts.clear()
    with native():
        optimizer.step()
    assert simulation.simulator.contexts == {simulation.devices[1]}


def test_a_capture_on_any_device_of_the_step_is_refused(simulation):
    optimizer = goptim.AdamW([param for device in simulation.devices for param in weights_on(device)], offload=True)
    queue_grads(simulation, params_of(optimizer), 0)
    simulation.simulator.capturing = simulation.devices[1]
    with refused(optimizer, RuntimeError, "a graph cannot capture it"):
        optimizer.step()


def test_the_link_asks_the_weights_device_whether_it_captures():
    current = [0]

    @contextlib.contextmanager
    def device_index(index):
        current.append(index)
        yield
        current.pop()

    module = types.SimpleNamespace(is_current_stream_capturing=lambda: current[-1] == 1)
    with (
        mock.patch.object(torch.accelerator, "device_index", device_index),
        mock.patch.object(torch, "get_device_module", lambda _: module),
    ):
        assert [Link().is_capturing(torch.device("cuda", index)) for index in (0, 1)] == [False, True]


@pytest.mark.parametrize("options", [{}, {"state_dtype": torch.int8, "rounding": "compensated"}], ids=str)
def test_offloaded_rows_that_are_ready_are_routed_once_for_each_kind(gpu, options):
    optimizers = twins(gpu, build=lambda device: weights_on(device, torch.bfloat16, [(7,), (4500,)] * 4), **options)
    train_both(gpu, optimizers, 1)
    with mock.patch.object(sort, "route", wraps=sort.route) as routed:
        train_both(gpu, optimizers, 1, first=1)
    assert routed.call_count == (2 if options else 1)
    assert_same_bits(*optimizers)


def test_the_stride_of_a_dimension_of_size_1_does_not_break_the_batch():
    weights = [torch.empty(8, 1, 3, 3, device="meta").contiguous(memory_format=torch.channels_last) for _ in range(3)]
    weights.append(torch.empty(8, 1, 4, device="meta").transpose(0, 2))
    params = [
        parameter(
            weight, torch.empty_strided(weight.shape, (weight.stride(0), 77, *weight.stride()[2:]), device="meta")
        )
        for weight in weights
    ]
    optimizer = goptim.AdamW(params, fused=True)
    with mock.patch.object(torch_path, "_call_torch", wraps=torch_path._call_torch) as batches:
        optimizer.step()
        with mock.patch.object(sort, "route", wraps=sort.route) as routed:
            optimizer.step()
    assert (batches.call_count, routed.call_count) == (2, 1)


@pytest.mark.parametrize(("launched", "threads", "count"), [(True, 1, 1), (True, 2, 0), (False, 1, 0)])
def test_torchruns_one_thread_gets_one_warning(simulation, monkeypatch, launched, threads, count):
    monkeypatch.setattr("os.environ", {"LOCAL_RANK": "0"} if launched else {})
    monkeypatch.setattr("os.cpu_count", lambda: 8)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    offload._warn_of_launchers_thread.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train_both(simulation, twins(simulation))
    assert sum("OMP_NUM_THREADS" in str(warning.message) for warning in caught) == count
