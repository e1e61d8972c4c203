"""Stochastic rounding on torch's path, on the simulated device or a real one."""

import math

import hypothesis
import pytest
import torch
from devices import queue_grads, weights_on
from hypothesis import strategies as st

import goptim
from goptim._step import noise
from support import NARROW, assert_same, counting, parameter, params_of

pytestmark = pytest.mark.filterwarnings("ignore:goptim steps", "ignore:float16 moments")

COUNT = 1 << 14


def words_for(values, key):
    return noise.hashed(torch.ones_like(values), [len(values)], [key])


@hypothesis.given(st.floats(-6e4, 6e4, width=32), st.sampled_from(NARROW), st.integers(-(2**31), 2**31 - 1))
def test_a_value_becomes_a_neighbour_and_is_right_on_average(value, dtype, key):
    hypothesis.assume(abs(value) > 1e-30)
    values = torch.full((COUNT,), value)
    got = noise.rounded(values, dtype, words_for(values, key), None)
    assert_same(got.to(dtype).float(), got)
    nearest = values[0].to(dtype)
    other = torch.nextafter(nearest, torch.tensor(math.copysign(math.inf, value - nearest.item()), dtype=dtype))
    assert set(got.tolist()) <= {nearest.item(), other.item()}
    assert abs(got.double().mean() - value) <= 2.5 * abs(other.item() - nearest.item()) / math.sqrt(COUNT)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_a_value_of_the_dtype_stays(dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).float()
    assert_same(noise.rounded(values, dtype, words_for(values, 1), None), values)


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize("rounding", ["auto", "stochastic"])
@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("rule", [goptim.SGD, goptim.AdamW])
def test_small_updates_add_up_independently(gpu, rule, dtype, rounding, strided):
    spacing, steps, chance = torch.finfo(dtype).eps, 12, 0.25
    memory = torch.full((COUNT, 1 + strided), 1.875, dtype=dtype).to(gpu.device)
    weight = parameter(memory[:, 0], 1)
    optimizer = rule([weight], lr=chance * spacing, weight_decay=0, rounding=rounding)
    with counting() as count:
        for _ in range(steps):
            optimizer.step()
    assert (count.rows, count.by_torch) == (0, steps)
    moves, variance = (1.875 - weight.detach().cpu().double()) / spacing, steps * chance * (1 - chance)
    assert moves.mean().item() == pytest.approx(steps * chance, abs=4.5 * math.sqrt(variance / COUNT))
    assert moves.var().item() == pytest.approx(variance, rel=0.06)
    counted = rule is goptim.AdamW or rounding == "stochastic"
    assert optimizer.state.get(weight, {}).get("step") == (steps if counted else None)


def test_replicas_agree_in_any_order_and_seeds_differ(gpu):
    results = []
    for order, seed in [(1, 0), (-1, 0), (1, 1)]:
        params = weights_on(gpu.device, torch.bfloat16)
        optimizer = goptim.AdamW(params[::order], state_dtype=torch.bfloat16, seed=seed)
        for step in range(2):
            queue_grads(gpu, params, step)
            optimizer.step()
        results.append([param.detach().cpu() for param in params_of(optimizer)[::order]])
    assert_same(results[1], results[0])
    assert not torch.equal(results[2][-1], results[0][-1])


def test_a_small_second_moment_stays_above_zero(gpu):
    weight = parameter(torch.ones(1000, dtype=torch.float16).to(gpu.device), 1e-4)
    optimizer = goptim.Adam([weight], state_dtype=torch.float16)
    optimizer.step()
    assert (optimizer.state[weight]["exp_avg_sq"].cpu() > 0).all()


def test_a_captured_step_rounds_to_nearest(simulation):
    weight = parameter(torch.ones(1000, dtype=torch.bfloat16).to(simulation.device), 1)
    optimizer = goptim.SGD([weight], lr=1e-3)
    simulation.simulator.capturing = True
    optimizer.step()
    assert (weight.detach().cpu() == 1).all()
    assert "a graph is being captured" in repr(goptim.explain(optimizer))
