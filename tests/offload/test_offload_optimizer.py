"""With `offload=True` it stays an ordinary optimizer."""

import copy
import pickle
import signal
from unittest import mock

import pytest
import torch
from devices import (
    assert_same_bits,
    assert_state_on_the_cpu,
    needs_cuda,
    queue_grads,
    real,
    train_both,
    twins,
    weights_on,
)

import goptim
from goptim._runtime import library
from goptim._step.offload import pipeline, ring
from goptim._step.offload import step as offload
from support import assert_close, assert_same, handling, native, params_of, through_disk

COUNTERS = ("step", "quant_version")
LEAN = dict(rounding="compensated", state_dtype=torch.int8)


def in_bfloat16(device):
    return weights_on(device, torch.bfloat16)


def backward(gpu, optimizer, scale=lambda loss: loss):
    """Its gradients are exact, so that every device gives the same."""
    gpu.stall()
    scale(sum((param * param).sum() for param in params_of(optimizer))).backward()


def on_the_host(optimizer):
    return [(p.detach().cpu().clone(), copy.deepcopy(optimizer.state.get(p, {}))) for p in params_of(optimizer)]


def test_accumulation_and_a_scheduler(gpu):
    optimizers = twins(gpu)
    for optimizer in optimizers:
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=4)
        for _ in range(2):
            backward(gpu, optimizer)
            backward(gpu, optimizer)
            with native():
                optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            scheduler.step()
    assert_same_bits(*optimizers)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_max_grad_norm(gpu, dtype):
    """The device sums the norm in its own order. Given the factor, the bits are the CPU's."""
    offloaded, oracle = twins(gpu, build=lambda device: weights_on(device, dtype), eps=0.1)
    offloaded.max_grad_norm = 2.0
    for optimizer in (offloaded, oracle):
        queue_grads(gpu, params_of(optimizer), 0)
    with (
        native(),
        mock.patch.object(offload.Offload, "write", autospec=True, side_effect=offload.Offload.write) as step,
    ):
        offloaded.step()
    norm = torch.cat([param.grad.double().flatten() for param in params_of(oracle)]).norm()
    factor = step.call_args.args[1].grad_scale
    assert_close(offloaded.grad_norm, norm)
    assert factor == pytest.approx(2 / norm.item(), rel=2e-6)
    oracle._advance(None, factor)
    assert_same_bits(offloaded, oracle)


@pytest.mark.parametrize("clip", [torch.nn.utils.clip_grad_norm_, goptim.clip_grad_norm_], ids=["torch", "goptim"])
def test_clip_grad_norm(gpu, clip):
    offloaded, oracle = twins(gpu, eps=0.1)
    queue_grads(gpu, params_of(offloaded), 0)
    assert clip(params_of(offloaded), 1.0) > 1
    with native():
        offloaded.step()
    for clipped, param in zip(params_of(offloaded), params_of(oracle), strict=True):
        param.grad = clipped.grad.cpu()
    assert_close(torch.cat([param.grad.flatten() for param in params_of(oracle)]).norm(), torch.ones(()))
    oracle.step()
    assert_same_bits(offloaded, oracle)


def test_a_non_finite_norm_skips_the_step(gpu):
    optimizer = goptim.AdamW(weights_on(gpu.device), offload=True, max_grad_norm=1)
    train_both(gpu, [optimizer], steps=1)
    before = on_the_host(optimizer)
    queue_grads(gpu, params_of(optimizer), 1)
    params_of(optimizer)[-1].grad[-1:].fill_(torch.inf)
    with pytest.warns(RuntimeWarning, match="non-finite"):
        optimizer.step()
    assert_same(on_the_host(optimizer), before)
    assert optimizer.skipped_steps == 1


@pytest.mark.parametrize("fused", [None, True])
def test_grad_scaler(gpu, fused):
    optimizers = twins(gpu, fused=fused, eps=0.1)
    for optimizer in optimizers:
        scaler = torch.amp.GradScaler(params_of(optimizer)[0].device.type, init_scale=64)
        for overflows in (False, True, False):
            backward(gpu, optimizer, scaler.scale)
            if overflows:
                params_of(optimizer)[1].grad.fill_(torch.inf)
            with native(rows=0 if overflows else None):
                scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert scaler.get_scale() == 32
    assert_same_bits(*optimizers)


def test_step_in_backward(any_gpu):
    optimizers = twins(any_gpu, build=in_bfloat16, **LEAN)
    for optimizer in optimizers:
        goptim.step_in_backward(optimizer)
        for _ in range(2):
            with native():
                backward(any_gpu, optimizer)
        assert all(param.grad is None for param in params_of(optimizer))
    assert_same_bits(*optimizers)


@pytest.mark.parametrize("options", [{}, LEAN], ids=["plain", "lean"])
def test_checkpoints_move_to_and_from_a_run_without_offload(gpu, options):
    first, second = twins(gpu, build=in_bfloat16, **options), twins(gpu, build=in_bfloat16, **options)
    train_both(gpu, first)
    for source, target in zip(first, reversed(second), strict=True):
        target.load_state_dict(through_disk(source.state_dict()))
        for saved, param in zip(params_of(source), params_of(target), strict=True):
            param.detach().copy_(saved.detach())
    assert_state_on_the_cpu(second[0])
    train_both(gpu, (first[1], second[0], second[1]), first=2)
    assert_same_bits(second[0], first[1])
    assert_same_bits(second[1], first[1])


@needs_cuda
def test_a_backward_pass_on_a_side_stream_joins_its_uploads():
    with real() as gpu:
        offloaded, oracle = twins(gpu)
        handle, side = goptim.step_in_backward(offloaded), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            gpu.stall()
            loss = sum((param * param).sum() for param in params_of(offloaded))
        loss.backward()
        handle.remove()
        backward(gpu, oracle)
        oracle.step()
        assert_same_bits(offloaded, oracle)


def test_checkpoints_move_to_and_from_torch_on_the_device(gpu):
    ours = goptim.AdamW(weights_on(gpu.device), offload=True)
    theirs = torch.optim.AdamW(weights_on(gpu.device))
    for seed, (source, target) in enumerate([(theirs, ours), (ours, theirs)]):
        for optimizer in (source, target):
            queue_grads(gpu, params_of(optimizer), seed)
            optimizer.step()
        target.state.clear()
        target.load_state_dict(source.state_dict())
        assert_state_on_the_cpu(ours)
    assert theirs.state[params_of(theirs)[1]]["exp_avg"].device == gpu.device
    for got, want in zip(params_of(ours), params_of(theirs), strict=True):
        assert_close(got, want)
        assert_close(ours.state[got]["exp_avg_sq"], theirs.state[want]["exp_avg_sq"])


def test_loading_puts_nothing_on_the_device(simulation):
    offloaded, oracle = twins(simulation, build=in_bfloat16, **LEAN)
    train_both(simulation, [oracle])
    simulation.simulator.peak = before = simulation.simulator.allocated
    offloaded.load_state_dict(oracle.state_dict())
    assert simulation.simulator.peak == before
    assert_same(list(offloaded.state.values()), list(oracle.state.values()))


@pytest.mark.parametrize("options", [{}, LEAN], ids=["plain", "lean"])
def test_the_next_step_brings_back_state_that_a_framework_moved(gpu, options):
    optimizers = twins(gpu, build=in_bfloat16, **options)
    train_both(gpu, optimizers)
    for state in optimizers[0].state.values():
        state.update({key: value.to(gpu.device) for key, value in state.items()})
    train_both(gpu, optimizers, first=2)
    assert_same_bits(*optimizers)


def test_lean_state_costs_about_four_host_bytes_a_parameter(gpu):
    optimizer = goptim.AdamW(weights_on(gpu.device, torch.bfloat16, [(128, 128)]), offload=True, **LEAN)
    train_both(gpu, [optimizer], steps=1)
    (state,) = optimizer.state.values()
    assert 4 < sum(value.nbytes for value in state.values()) / 128**2 < 4.1


def test_the_option_survives_copies_and_is_no_key_of_a_group(simulation):
    optimizer = goptim.AdamW(weights_on("cpu"), offload=True)
    assert copy.deepcopy(optimizer).offload is pickle.loads(pickle.dumps(optimizer)).offload is True
    assert "offload" not in optimizer.state_dict()["param_groups"][0]


def test_cpu_weights_step_where_they_are(simulation):
    optimizers = [goptim.AdamW(weights_on("cpu"), offload=offload) for offload in (True, False)]
    train_both(simulation, optimizers)
    assert_same_bits(*optimizers)
    assert simulation.simulator.pinned_bytes == 0


def test_a_group_may_keep_its_state_on_the_device(gpu):
    kept, offloaded = weights_on(gpu.device, shapes=[(5,), (5,)])
    optimizer = goptim.AdamW([{"params": [kept], "offload": False}, {"params": [offloaded]}], offload=True)
    queue_grads(gpu, [kept, offloaded], 0)
    with pytest.warns(UserWarning, match="torch's code"):
        optimizer.step()
    assert [optimizer.state[param]["exp_avg"].device.type for param in (kept, offloaded)] == [gpu.device.type, "cpu"]


def test_explain(gpu):
    routes = list(goptim.explain(goptim.AdamW(weights_on(gpu.device), offload=True)))
    assert {route.backend for route in routes} == {goptim.info().isa}


def test_a_stale_graph_is_noticed(gpu):
    (weight,) = weights_on(gpu.device, shapes=[(5,)])
    loss = (weight * weight).sum()
    train_both(gpu, [goptim.AdamW([weight], offload=True)], steps=1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_buffer_made_in_inference_mode_is_usable_outside_it(gpu):
    with torch.inference_mode():
        assert not ring.shared.buffer(0).view(torch.float32, 0, (1,), (1,)).is_inference()


def test_a_signal_finds_the_whole_step_done(gpu):
    offloaded, oracle = twins(gpu)
    upload = pipeline._upload

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        upload(*arguments)

    with handling(), mock.patch.object(pipeline, "_upload", interrupted), pytest.raises(KeyboardInterrupt):
        train_both(gpu, [offloaded], steps=1)
    train_both(gpu, [oracle], steps=1)
    assert_same_bits(offloaded, oracle)


def put(key, value):
    return lambda optimizer, param: optimizer.state[param].update({key: value})


FAULTS = {
    "short state": (put("exp_avg", torch.zeros(4499)), r"parameter 5: exp_avg has shape \[4499\].*\[4500\]"),
    "long state": (put("exp_avg", torch.zeros(4501)), r"parameter 5: exp_avg has shape \[4501\].*\[4500\]"),
    "reshaped state": (put("exp_avg", torch.zeros(45, 100)), r"parameter 5: exp_avg has shape \[45, 100\]"),
    "negative counter": (put("step", torch.tensor(-3.0)), "parameter 5: .*step"),
    "expanded state": (put("exp_avg", torch.zeros(1).expand(4500)), "parameter 5: .*exp_avg"),
    "bad rate": (lambda optimizer, _: optimizer.param_groups[1].update(lr=torch.nan), "lr is"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_last_parameter_changes_nothing(gpu, fault):
    weights, (damage, message) = weights_on(gpu.device), FAULTS[fault]
    groups = [{"params": [*weights[:4], *weights_on("cpu", shapes=[(3,)])]}, {"params": weights[5:]}]
    optimizer = goptim.AdamW(groups, offload=True)
    train_both(gpu, [optimizer], steps=1)
    damage(optimizer, weights[5])
    before = on_the_host(optimizer)
    with pytest.raises((RuntimeError, ValueError), match=message):
        train_both(gpu, [optimizer], steps=1)
    assert_same(on_the_host(optimizer), before)


def test_the_check_does_not_touch_the_devices_memory(simulation):
    """The simulated device's memory can be read from the host, and a real one's cannot."""
    describe, unmapped = library.describe, 4096

    def out_of_reach(tensor, device):
        address, *layout = describe(tensor, device)
        return (address if tensor.is_cpu else unmapped, *layout)

    optimizers = twins(simulation, build=lambda device: weights_on(device, torch.bfloat16, [(4500,)]), **LEAN)
    with mock.patch.object(library, "describe", side_effect=out_of_reach) as described:
        train_both(simulation, optimizers)
    assert described.called
    assert_same_bits(*optimizers)


def test_an_expanded_weight_is_refused(gpu):
    weight = torch.nn.Parameter(torch.ones(1).to(gpu.device).expand(5))
    optimizer = goptim.AdamW([weight], offload=True)
    with pytest.raises(RuntimeError, match="parameter 0: the weight is expanded"):
        train_both(gpu, [optimizer], steps=1)
    assert not optimizer.state


@pytest.mark.parametrize("option", ["capturable", "differentiable"])
def test_options_that_need_torchs_path_are_refused(gpu, option):
    with pytest.raises((ValueError, RuntimeError), match=f"offload=True.*{option}=True"):
        train_both(gpu, [goptim.AdamW(weights_on(gpu.device), offload=True, **{option: True})])


def test_offload_must_be_true_or_false():
    with pytest.raises(ValueError, match="Invalid offload: 'cpu'"):
        goptim.AdamW(weights_on("cpu"), offload="cpu")


@pytest.mark.parametrize("moved", [False, True])
def test_schedule_frees_train_and_eval(gpu, moved):
    optimizers = twins(gpu, "AdamWScheduleFree", in_bfloat16, lr=0.1, rounding="compensated")
    train_both(gpu, optimizers, steps=3)
    for state in optimizers[0].state.values() if moved else ():
        state.update({key: state[key].to(gpu.device) for key in ("z", "compensation")})
    for switch in ("eval", "train"):
        before = on_the_host(optimizers[0])[-1][0]
        for optimizer in optimizers:
            with native():
                getattr(optimizer, switch)()
        assert_same_bits(*optimizers)
        assert not torch.equal(params_of(optimizers[0])[-1].cpu(), before)


@pytest.mark.filterwarnings("ignore:goptim steps")
@pytest.mark.parametrize("rule", ["AdamW", "AdamWScheduleFree"])
@pytest.mark.parametrize("moves_later", [False, True], ids=["on the device", "moved after the load"])
def test_a_resume_without_offload_leaves_out_what_needs_it(gpu, rule, moves_later):
    saved, _ = twins(gpu, rule, build=in_bfloat16, **LEAN)
    train_both(gpu, [saved])
    params = in_bfloat16("cpu" if moves_later else gpu.device)
    plain = getattr(goptim, rule)(params)
    with pytest.warns(UserWarning) as caught:
        plain.load_state_dict(through_disk(saved.state_dict()))
        if moves_later:  # as a trainer moves them
            for param in params:
                torch.utils.swap_tensors(param, torch.nn.Parameter(param.detach().to(gpu.device)))
                state = plain.state[param]
                state |= {key: value.to(gpu.device) for key, value in state.items() if key not in COUNTERS}
        if rule == "AdamWScheduleFree":
            plain.eval()
            plain.train()
        for _ in range(2):
            backward(gpu, plain)
            plain.step()
    (message,) = (str(warning.message) for warning in caught if "checkpoint" in str(warning.message))
    assert "state_dtype=torch.int8" in message
    assert "rounding='compensated'" in message
    assert (plain.state_dtype, plain.rounding, plain.offload) == (None, "auto", False)
    assert {state["exp_avg_sq"].dtype for state in plain.state.values()} == {torch.float32}
