"""Every wait in the pipeline is needed, and the faults that other offloading optimizers have shipped are absent."""

import ast
import inspect
from unittest import mock

import pytest
import torch
from devices import (
    BUFFER_BYTES,
    DEPTH,
    assert_same_bits,
    queue_grads,
    simulated,
    train_both,
    twins,
    weights_on,
)
from simulated import Stream

import goptim
from goptim._step.offload import pipeline, ring
from support import assert_same, native, params_of


def training(gpu):
    optimizers = twins(gpu)
    train_both(gpu, optimizers)
    assert_same_bits(*optimizers)


def failing_halfway(gpu):
    """As when a strided copy finds no memory for its temporary. The gradients may then be freed."""
    optimizer = goptim.AdamW(weights_on(gpu.device), offload=True)
    queue_grads(gpu, params_of(optimizer), 0)
    with (
        mock.patch.object(pipeline, "_upload", side_effect=torch.OutOfMemoryError),
        pytest.raises(torch.OutOfMemoryError),
    ):
        optimizer.step()
    assert not any(stream.queue for stream in gpu.simulator.streams if stream not in gpu.simulator.current.values())


def waits(tree):
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)]
    return [call for call in calls if getattr(call.value.func, "attr", "").startswith(("wait", "synchronize"))]


WAITS = [ast.unparse(wait) for wait in waits(ast.parse(inspect.getsource(pipeline)))]


def run_pipeline_without(removed):
    tree = ast.parse(inspect.getsource(pipeline))
    for wait in waits(tree):
        if ast.unparse(wait) == removed:
            wait.value = ast.Constant(None)
    with mock.patch.dict(vars(pipeline)):
        exec(compile(ast.fix_missing_locations(tree), pipeline.__file__, "exec"), vars(pipeline))
        for scenario in (training, failing_halfway):
            with simulated() as gpu:
                scenario(gpu)


def test_the_pipeline_passes_with_all_its_waits():
    assert len(set(WAITS)) == len(WAITS) == 5
    run_pipeline_without(None)


@pytest.mark.parametrize("wait", WAITS)
def test_the_pipeline_fails_without_any_one_wait(wait):
    with pytest.raises(AssertionError):
        run_pipeline_without(wait)


def test_the_next_forward_pass_waits_for_the_upload(any_gpu):
    offloaded, oracle = twins(any_gpu)
    for seed in range(2):
        train_both(any_gpu, (offloaded, oracle), steps=1, first=seed)
        doubled = [param.detach() * 2 for param in reversed(params_of(offloaded))]
        assert_same([value.cpu() for value in doubled], [p.detach() * 2 for p in reversed(params_of(oracle))])


def test_weights_loaded_later_are_not_overwritten(any_gpu):
    optimizers = twins(any_gpu)
    train_both(any_gpu, optimizers)
    for optimizer in optimizers:
        for param in params_of(optimizer):
            param.data.copy_(torch.full_like(param, 3))  # this bumps no version
    train_both(any_gpu, optimizers, first=2)
    assert_same_bits(*optimizers)


def test_a_missing_gradient_does_not_reuse_an_old_one(any_gpu):
    optimizers = twins(any_gpu)
    train_both(any_gpu, optimizers)
    for optimizer in optimizers:
        queue_grads(any_gpu, params_of(optimizer)[::2], 2)
        with native():
            optimizer.step()
    assert_same_bits(*optimizers)
    assert [state["step"] for state in optimizers[0].state.values()] == [3, 2] * 3


def test_a_gradient_that_is_still_being_cast(any_gpu):
    optimizers = twins(any_gpu, build=lambda device: weights_on(device, torch.bfloat16))
    for optimizer in optimizers:
        queue_grads(any_gpu, params_of(optimizer), 0)
        for param in params_of(optimizer):
            wide, param.grad = param.grad.float() * 1.25, None
            param.grad_dtype = torch.float32
            param.grad = wide
        with native():
            optimizer.step()
    assert_same_bits(*optimizers)


def test_the_host_sees_the_gradient_as_the_device_clipped_it(any_gpu):
    optimizers = twins(any_gpu, eps=0.1)
    for optimizer in optimizers:
        queue_grads(any_gpu, params_of(optimizer), 0)
        torch.nn.utils.clip_grad_value_(params_of(optimizer), 0.125, foreach=False)
        with native():
            optimizer.step()
    assert_same_bits(*optimizers)


def test_pinned_memory_is_bounded_and_not_rounded_up(simulation):
    for shapes in ([(50_000,)], [(100,)] * 100):
        train_both(simulation, [goptim.AdamW(weights_on(simulation.device, shapes=shapes), offload=True)], steps=1)
    assert simulation.simulator.pinned_bytes == DEPTH * BUFFER_BYTES
    assert ring.BUFFER_BYTES.bit_count() == 1
    assert ring.DEPTH * ring.BUFFER_BYTES <= 256e6


@pytest.mark.parametrize("buffers", [0, 1])
def test_it_works_where_pinning_fails(buffers):
    with simulated(pinnable=buffers * BUFFER_BYTES) as gpu:
        training(gpu)
    assert gpu.simulator.pinned_bytes == buffers * BUFFER_BYTES


def test_steps_make_no_new_streams_and_leave_nothing_on_the_device(simulation):
    optimizer = goptim.AdamW(weights_on(simulation.device), offload=True)
    weights = simulation.simulator.allocated
    for seed in range(3):
        queue_grads(simulation, params_of(optimizer), seed)
        simulation.simulator.peak = before = simulation.simulator.allocated
        optimizer.step()
        assert simulation.simulator.peak == before
        optimizer.zero_grad()
    assert simulation.simulator.allocated == weights
    assert len(simulation.simulator.streams) == 3  # the current one, down and up


@pytest.mark.parametrize("seed", [None, 0, 1])
def test_no_gradient_is_freed_while_its_copy_is_in_flight(seed):
    with simulated(seed) as gpu:
        training(gpu)  # it frees them straight after each step
    assert gpu.simulator.freed_in_flight == 0


def test_the_simulated_device_poisons_what_is_freed_in_flight(simulation):
    simulator, host = simulation.simulator, torch.zeros(4)
    side = simulator.new_stream(simulation.device)
    simulator.copy(side, [host], [torch.ones(4).to(simulation.device)])
    side.record_event().synchronize()
    assert host.isnan().all()
    assert simulator.freed_in_flight == 1


def test_the_step_follows_whichever_stream_is_current(simulation):
    optimizers = twins(simulation)
    with simulation.simulator.on(Stream(simulation.simulator, simulation.device)):
        train_both(simulation, optimizers)
        assert_same_bits(*optimizers)


def test_copies_overlap_the_kernels(simulation):
    """While a chunk steps, later ones are queued to come down, and the host has not waited for the last upload."""
    optimizer = goptim.AdamW(weights_on(simulation.device, shapes=[(20_000,)]), offload=True)
    streams, pending, upload = ring.shared.streams(simulation.device), [], pipeline._upload

    def watched(*arguments):
        pending.append(bool(streams.down.queue and streams.up.queue))
        upload(*arguments)

    with mock.patch.object(pipeline, "_upload", watched):
        train_both(simulation, [optimizer], steps=1)
    assert len(pending) > 2 * DEPTH
    assert all(pending[1:-1])
