"""Subnormals, tiny eps, and moments at the ends of a 16-bit range."""

import pytest
import torch

import goptim
from support import NARROW, RULES, assert_close, pair, parameter, params_of

TINY = torch.finfo(torch.float32).tiny


@pytest.mark.parametrize("rule", ["AdamW", "Adamax"])
def test_moments_reach_zero_where_torchs_stay_subnormal(rule, kernel):
    ours, theirs = pair(rule, [parameter(torch.ones(70), 1)], weight_decay=0)
    for optimizer in (ours, theirs):
        for _ in range(1000):
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    (got,), (want,) = (optimizer.state.values() for optimizer in (ours, theirs))
    assert not got["exp_avg"].any()
    assert ((want["exp_avg"] > 0) & (want["exp_avg"] < TINY)).all()
    assert_close(*params_of(ours), *params_of(theirs))


@pytest.mark.parametrize(("eps", "kept"), [(1e-8, False), (1e-12, False), (1e-13, True)])
def test_a_subnormal_weight_is_flushed_unless_eps_is_tiny(eps, kept, kernel):
    weight = parameter(torch.full((70,), TINY / 4), 0)
    goptim.Adam([weight], eps=eps).step()
    assert (weight == (TINY / 4 if kept else 0)).all()


@pytest.mark.parametrize("eps", [0, 1e-30])
@pytest.mark.parametrize(("rule", "grad"), [("Adam", 1e-18), ("AdamW", 1e-18), ("Adamax", 5e-38)])
def test_subnormal_moments_count_when_eps_is_tiny(rule, grad, eps, kernel):
    ours, theirs = pair(rule, [parameter(torch.ones(70), grad)], lr=0.1, eps=eps)
    for optimizer in (ours, theirs):
        optimizer.step()
        optimizer.step()
    assert_close(*params_of(ours), *params_of(theirs))


def test_each_group_decides_for_itself_whether_to_flush(kernel):
    params = [parameter(torch.ones(70), 1e-18) for _ in range(3)]
    goptim.Adam([{"params": p, "eps": eps} for p, eps in zip(params, [1e-8, 0, 1e-8], strict=True)], lr=0.1).step()
    assert_close(torch.stack(params)[:, 0], torch.tensor([1, 0.9, 1]))


def test_subnormal_gradients_count_when_div_scale_enlarges_them(kernel):
    weight = parameter(torch.ones(70), 2.0**-130)
    goptim.Adam([weight], lr=0.1).step(div_scale=2.0**-126)
    assert_close(weight, torch.full((70,), 0.9))


@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
@pytest.mark.parametrize("state_dtype", NARROW, ids=str)
@pytest.mark.parametrize("rule", RULES)
def test_narrow_moments_never_blow_an_update_up(rule, state_dtype, rounding, kernel):
    weight = parameter(torch.zeros(2000), torch.logspace(-17, 2, 2000))
    optimizer = getattr(goptim, rule)([weight], lr=1, weight_decay=0, state_dtype=state_dtype, rounding=rounding)
    # Unbiased rounding may lift a first moment that is under float16's smallest value to Adamax's denominator.
    lifted = (rule, state_dtype, rounding) == ("Adamax", torch.float16, "stochastic")
    for step in range(1, 51):
        weight.detach().zero_()
        optimizer.step()
        assert weight.abs().max() <= (1 / (1 - 0.9**step) if lifted else 1.001)
        assert optimizer.state[weight]["exp_inf" if rule == "Adamax" else "exp_avg_sq"].all()
        weight.grad.zero_()


def test_a_float16_second_moment_that_overflows_stops_its_weight(kernel):
    weight = parameter(torch.ones(2), torch.tensor([1e4, 1]))
    optimizer = goptim.Adam([weight], lr=0.25, state_dtype=torch.float16)
    optimizer.step()
    optimizer.step()
    assert optimizer.state[weight]["exp_avg_sq"].isinf().tolist() == [True, False]
    assert weight.tolist() == pytest.approx([0.75, 0.5], abs=1e-3)


@pytest.mark.parametrize("stepped_in", [torch.float16, torch.float32], ids=["by the kernel", "by the loader"])
def test_subnormal_float16_moments_round_first_down_and_second_up(stepped_in, kernel):
    spacing = 2.0**-24
    weight = parameter(torch.ones(3), torch.tensor([19 * spacing, -19 * spacing, (1100 * spacing) ** 0.5]))
    saved, optimizer = (
        goptim.Adam([weight], state_dtype=dtype, rounding="nearest") for dtype in (stepped_in, torch.float16)
    )
    saved.step()
    optimizer.load_state_dict(saved.state_dict())
    assert optimizer.state[weight]["exp_avg"][:2].tolist() == [spacing, -spacing]  # from 1.9 spacings
    assert optimizer.state[weight]["exp_avg_sq"].tolist() == [spacing, spacing, 2 * spacing]  # the last from 1.1


@pytest.mark.parametrize(
    ("rounding", "want"), [("nearest", 1), ("stochastic", 0.999**200), ("compensated", 0.999**200)]
)
def test_a_bfloat16_second_moment_decays_only_if_rounded_stochastically(rounding, want, kernel):
    weight = parameter(torch.ones(2000), 1000**0.5)
    optimizer = goptim.Adam([weight], state_dtype=torch.bfloat16, rounding=rounding)
    for _ in range(201):
        optimizer.step()
        weight.grad.zero_()
    assert optimizer.state[weight]["exp_avg_sq"].float().mean() == pytest.approx(want, abs=0.003)
