"""Small inputs whose results are known. Unless a test says otherwise: weight 1, gradient 1, lr 0.1, no decay."""

import subprocess
import sys

import pytest
import torch

import goptim
from support import FLOATS, RULES, assert_close, assert_same, native, parameter, reference, snapshot, through_disk

AFTER_ONE_STEP = {torch.float64: 0.9, torch.float32: 0.9, torch.float16: 0.89990234375, torch.bfloat16: 0.8984375}


def make(rule, params, **options):
    return getattr(goptim, rule)(params, **{"lr": 0.1, "weight_decay": 0} | options)


def ones(shape=(), grad=1, **where):
    return parameter(torch.ones(shape, **where), grad)


def assert_all(tensor, value, within=1e-7):
    assert ((tensor.detach().cpu().double() - value).abs() <= within).all(), tensor


@pytest.mark.parametrize("dtype", AFTER_ONE_STEP, ids=str)
@pytest.mark.parametrize("rule", RULES)
def test_every_length_leaves_the_sentinels_around_it(rule, dtype, device):
    if (device.type, dtype) == ("mps", torch.float64):
        pytest.skip("mps has no float64")
    second = "exp_inf" if rule == "Adamax" else "exp_avg_sq"
    wide = torch.promote_types(dtype, torch.float32)
    lengths = torch.arange(258).view(-1, 1)
    inside = ((torch.arange(301) >= 3) & (torch.arange(301) < 3 + lengths)).to(device)
    weights, grads = (torch.where(inside, 1, 7).to(dtype) for _ in range(2))
    firsts, seconds = (torch.where(inside, 0, 7).to(wide) for _ in range(2))
    params = [parameter(weights[n, 3 : 3 + n], grads[n, 3 : 3 + n]) for n in range(258)]
    optimizer = make(rule, params, rounding="nearest")
    for n, param in enumerate(params):
        moments = {"exp_avg": firsts[n, 3 : 3 + n], second: seconds[n, 3 : 3 + n]}
        optimizer.state[param] = {"step": torch.tensor(0.0), **moments}
    with native(rows=258):
        optimizer.step()
    assert_all(weights[inside], AFTER_ONE_STEP[dtype])
    assert_all(firsts[inside], 0.1)
    assert_all(grads[inside], 1, within=0)
    for buffer in (weights, grads, firsts, seconds):
        assert_all(buffer[~inside], 7, within=0)


@pytest.mark.parametrize("shape", [(), (0,), (2, 3), (3, 0, 2), (1,) * 12 + (2,)], ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("rule", RULES)
def test_shapes(rule, dtype, shape, device, kernel):
    weight = ones(shape, dtype=dtype, device=device)
    optimizer = make(rule, [weight], rounding="nearest")
    optimizer.step()
    assert_all(weight, AFTER_ONE_STEP[dtype])
    assert optimizer.state[weight]["step"] == 1
    assert optimizer.state[weight]["exp_avg"].shape == shape


@pytest.mark.parametrize("rule", RULES)
def test_second_step_at_a_new_rate_beside_a_frozen_parameter(rule, device, kernel):
    frozen, weight = ones(grad=None, device=device).requires_grad_(False), ones(device=device)
    optimizer = make(rule, [frozen, weight])
    optimizer.step()
    optimizer.param_groups[0]["lr"] = 0.05
    optimizer.step()
    assert_all(weight, 0.85)
    assert frozen == 1
    assert frozen not in optimizer.state


def test_adamax_second_gradient(device, kernel):
    weight = ones(device=device)
    optimizer = make("Adamax", [weight])
    optimizer.step()
    weight.grad.fill_(0.5)
    optimizer.step()
    assert_all(weight, 0.8262, within=5e-5)
    assert_all(optimizer.state[weight]["exp_avg"], 0.14)
    assert_all(optimizer.state[weight]["exp_inf"], 0.999)


@pytest.mark.parametrize(("rule", "want"), [("Adam", 0.6838), ("AdamW", 0.6838), ("Adamax", 0.99)])
def test_without_bias_correction(rule, want, device, kernel):
    weight = ones(device=device)
    make(rule, [weight], bias_correction=False).step()
    assert_all(weight, want, within=5e-5)


@pytest.mark.parametrize("rule", RULES)
def test_gradient_stored_transposed(rule, device, kernel):
    weight = ones((2, 2), torch.tensor([[1.0, -1], [1, -1]], device=device).t(), device=device)
    make(rule, [weight]).step()
    assert_close(weight, torch.tensor([[0.9, 0.9], [1.1, 1.1]]))


@pytest.mark.parametrize("rule", RULES)
def test_equal_parameters_in_two_groups_stay_equal(rule, device, kernel):
    optimizer = make(rule, [{"params": [ones(5, device=device)]} for _ in range(2)])
    for _ in range(3):
        optimizer.step()
    assert_same(*snapshot(optimizer))
    assert_all(snapshot(optimizer)[0][0], 0.7, within=2e-7)


@pytest.mark.parametrize("rule", RULES)
def test_small_float16_gradient(rule, device, kernel):
    weight = ones(grad=1e-4, dtype=torch.float16, device=device)
    make(rule, [weight]).step()
    assert_all(weight, 0.8999, within=5e-5)


@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
@pytest.mark.parametrize("rule", RULES)
def test_float16_moments_that_underflow_do_not_blow_up(rule, rounding, device, kernel):
    weight = ones(64, grad=1e-3, device=device)
    optimizer = make(rule, [weight], lr=1e-3, state_dtype=torch.float16, rounding=rounding)
    for _ in range(100):
        before = weight.detach().clone()
        optimizer.step()
        assert_all(weight - before, 0, within=1.001e-3)
        weight.grad.zero_()
    assert (weight < 0.9991).all()


def test_complex_weight_with_l2_decay(kernel):
    weight = parameter(torch.tensor(1 + 1j), 1 + 1j)
    make("Adam", [weight], weight_decay=0.2).step()
    assert_close(weight, torch.tensor(0.9 + 0.9j))


@pytest.mark.parametrize("torch_first", [True, False])
@pytest.mark.parametrize("rule", RULES)
def test_checkpoint_crosses_to_and_from_torch(rule, torch_first, device, kernel):
    weight = ones(device=device)
    ours, theirs = make(rule, [weight]), reference(rule, [weight], lr=0.1, weight_decay=0)
    first, second = (theirs, ours) if torch_first else (ours, theirs)
    first.step()
    second.load_state_dict(through_disk(first.state_dict()))
    second.step()
    assert_all(weight, 0.8, within=2e-7)
    assert second.state[weight]["step"] == 2


@pytest.mark.parametrize("rule", RULES)
def test_bfloat16_weight_keeps_float32_moments_through_a_checkpoint(rule, device, kernel):
    weight = ones(dtype=torch.bfloat16, device=device)
    saved, loaded = make(rule, [weight]), make(rule, [weight])
    saved.step()
    loaded.load_state_dict(through_disk(saved.state_dict()))
    assert loaded.state[weight]["exp_avg"].dtype == torch.float32
    assert_same(snapshot(loaded), snapshot(saved))


@pytest.mark.parametrize(("rounding", "want"), [("nearest", 1), ("stochastic", 0.9), ("compensated", 0.9)])
@pytest.mark.parametrize("rule", RULES)
def test_bfloat16_weight_under_small_steps(rule, rounding, want, device, kernel):
    weight = ones(1000, dtype=torch.bfloat16, device=device)
    optimizer = make(rule, [weight], lr=1e-3, rounding=rounding)
    for _ in range(100):
        optimizer.step()
    assert_all(weight.float().mean(), want, within=2e-3)


def test_negative_rate_is_one_value_error_and_nothing_else():
    script = "import goptim, torch; goptim.AdamW([torch.ones(1)], lr=-1)"
    lines = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr.splitlines()
    unindented = [line for line in lines if not line.startswith(" ")]
    assert unindented == ["Traceback (most recent call last):", "ValueError: Invalid learning rate: -1"]
