"""`rounding="compensated"`: two more bytes a weight stand in for a float32 master."""

import pytest
import torch

import goptim
from support import NARROW, RULES, assert_close, assert_same, parameter, set_grads, train


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("rule", RULES)
def test_the_model_holds_the_nearest_value_to_a_float32_run(rule, dtype, device, kernel):
    weight = parameter((torch.randn(3000) * torch.logspace(-4, 1, 3000)).to(device, dtype))
    master, plain = parameter(weight.detach().float()), parameter(weight.detach().clone())
    optimizers = [
        getattr(goptim, rule)([param], lr=1e-4, weight_decay=0.1, rounding=rounding)
        for param, rounding in ((weight, "compensated"), (master, "nearest"), (plain, "nearest"))
    ]
    for seed in range(200):
        set_grads([weight, plain], seed // 50)
        master.grad = weight.grad.float()
        for optimizer in optimizers:
            optimizer.step()
    assert_close(weight, master)
    assert (weight == master.to(dtype)).float().mean() > 0.999
    assert (plain == master.to(dtype)).float().mean() < 0.5


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_it_adds_two_bytes_a_weight(dtype, device, kernel):
    weight = parameter(torch.ones(5, 7, dtype=dtype, device=device), 1)
    optimizer = goptim.AdamW([weight], rounding="compensated")
    optimizer.step()
    assert optimizer.state[weight].keys() == {"step", "exp_avg", "exp_avg_sq", "compensation"}
    assert optimizer.state[weight]["compensation"].nbytes == 2 * weight.numel()


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_weight_decay_too_small_for_one_step_adds_up(dtype, device, kernel):
    weight = parameter(torch.ones(70, dtype=dtype, device=device), 0)
    optimizer = goptim.AdamW([weight], lr=1e-3, weight_decay=0.1, rounding="compensated")
    for _ in range(200):
        optimizer.step()
    assert_same(weight.detach(), torch.full((70,), 0.9999**200, dtype=dtype))


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_weights_that_the_user_overwrites_stay_as_written(dtype, kernel):
    written = torch.cat([torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype), torch.ones(1000, dtype=dtype)])
    weight = parameter(torch.randn(len(written), dtype=dtype))
    optimizer = goptim.Adam([weight], rounding="compensated")
    train(optimizer, 3)
    weight.detach().copy_(written)
    optimizer.param_groups[0]["lr"] = 0
    optimizer.step()
    assert_same(weight.detach(), written)


def test_it_may_be_turned_on_and_off_in_a_run(kernel):
    weight = parameter(torch.ones(70, dtype=torch.bfloat16), 1)
    optimizer = goptim.Adam([weight], lr=1e-3)
    for rounding, want in (("nearest", 1), ("compensated", 0.95), ("nearest", 0.95)):
        optimizer.rounding = rounding
        for _ in range(50):
            optimizer.step()
        assert_same(weight.detach(), torch.full((70,), want, dtype=torch.bfloat16))
