"""Muon: two kernels, with torch's matrix products between them."""

import pytest
import torch

import goptim
from goptim._rules import muon
from support import (
    Subclass,
    assert_close,
    assert_same,
    clones,
    counting,
    parameter,
    params_of,
    random_params,
    refused,
    set_grads,
    snapshot,
    through_disk,
    train,
)

SHAPES = [(24, 40), (40, 24), (1, 9), (16, 16)]
OPTIONS = [{}, {"nesterov": False, "momentum": 0.5}, {"adjust_lr_fn": "match_rms_adamw", "ns_steps": 3}]


def matrices(dtype=torch.float32):
    return random_params(dtype, shapes=SHAPES)


def assert_moved_alike(ours, theirs, start, share):
    for got, want, first in zip(params_of(ours), params_of(theirs), start, strict=True):
        assert (got - want).norm() <= share * (want - first).norm()


@pytest.mark.parametrize("in_bfloat16", [False, True])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_it_follows_torch_and_swaps_checkpoints(options, in_bfloat16, monkeypatch, kernel):
    monkeypatch.setattr(muon, "has_instructions", lambda _: in_bfloat16)
    start = matrices()
    ours, theirs = (library.Muon(clones(start), lr=0.02, **options) for library in (goptim, torch.optim))
    for seed in range(3):
        train(ours, 1, seed)
        train(theirs, 1, seed)
        for got, want in zip(params_of(ours), params_of(theirs), strict=True):
            assert ours.state[got].keys() == theirs.state[want].keys()
            assert_close(ours.state[got]["momentum_buffer"], theirs.state[want]["momentum_buffer"])
        saved = [through_disk(optimizer.state_dict()) for optimizer in (ours, theirs)]
        ours.load_state_dict(saved[1])
        theirs.load_state_dict(saved[0])
    assert_moved_alike(ours, theirs, start, 0.05)  # torch's products have 8 bits


@pytest.mark.parametrize("shape", SHAPES)
def test_in_float32_it_is_the_polynomial_of_the_singular_values(shape, monkeypatch, kernel):
    monkeypatch.setattr(muon, "has_instructions", lambda _: False)
    weight = parameter(torch.ones(shape), torch.randn(shape))
    with torch.autocast("cpu"):
        goptim.Muon([weight], lr=0.5, weight_decay=0.2).step()
    left, values, right = torch.linalg.svd(weight.grad.double() / weight.grad.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    want = 0.9 - 0.5 * max(1, shape[0] / shape[1]) ** 0.5 * (left * values) @ right
    torch.testing.assert_close(weight.detach().double(), want, rtol=0, atol=5e-5)


@pytest.mark.parametrize("rounding", ["stochastic", "compensated"])
def test_small_updates_add_up_and_resume_exactly(rounding, kernel):
    def build():
        weight = parameter(torch.ones(32, 32, dtype=torch.bfloat16), 0)
        return weight, goptim.Muon([weight], lr=1e-3, weight_decay=1, rounding=rounding, state_dtype=torch.bfloat16)

    (weight, optimizer), (twin, resumed) = build(), build()
    for _ in range(50):
        optimizer.step()
    twin.detach().copy_(weight.detach())
    resumed.load_state_dict(through_disk(optimizer.state_dict()))
    for _ in range(50):
        optimizer.step()
        resumed.step()
    assert optimizer.state[weight]["step"] == 100
    assert abs(weight.float().mean() - 0.999**100) < 0.004
    assert_same(snapshot(resumed), snapshot(optimizer))


def test_clipping_the_loss_scale_and_a_skip(kernel):
    params = matrices()
    ours, plain = goptim.Muon(params, max_grad_norm=0.5), goptim.Muon(clones(params))
    set_grads(params, 0, 8)
    set_grads(params_of(plain), 0)
    norm = torch.nn.utils.clip_grad_norm_(params_of(plain), 0.5)
    ours.step(div_scale=8)
    plain.step()
    assert_close(ours.grad_norm, norm)
    assert_close(ours.state[params[0]]["momentum_buffer"], plain.state[params_of(plain)[0]]["momentum_buffer"])
    before = snapshot(ours)
    params[-1].grad[0, 0] = torch.inf
    with pytest.warns(RuntimeWarning, match="skipped"):
        ours.step()
    assert_same(snapshot(ours), before)


def test_a_transposed_weight_and_step_in_backward_give_the_same_bits(kernel):
    params = matrices()
    late = goptim.Muon(clones(params))
    early = goptim.Muon([parameter(param.detach().t().contiguous().t()) for param in params])
    goptim.step_in_backward(early)
    for optimizer in (early, late):
        sum(param.square().sum() for param in params_of(optimizer)).backward()
        optimizer.step()
    assert_same(snapshot(early), snapshot(late))


@pytest.mark.filterwarnings("ignore:goptim steps")
def test_torchs_path_gives_torchs_bits():
    params = matrices()
    ours = goptim.Muon([parameter(param.detach().clone().as_subclass(Subclass)) for param in params])
    theirs = torch.optim.Muon(params)
    with counting() as count:
        train(ours, 2)
    train(theirs, 2)
    assert count.rows == 0
    assert_same([param.as_subclass(torch.Tensor) for param in params_of(ours)], params)


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (
            lambda o, last: o.state[last].update(momentum_buffer=torch.ones(3)),
            RuntimeError,
            "parameter 3: momentum_buf",
        ),
        (lambda o, _: o.param_groups[0].update(ns_steps=100), ValueError, "less than 100"),
        (lambda o, _: o.param_groups[0].update(lr=torch.nan), ValueError, "lr is nan"),
        (lambda o, _: o.add_param_group({"params": [parameter(torch.ones(3), 1)]}), RuntimeError, "2D"),
    ],
)
def test_bad_input_stops_the_whole_step(damage, error, message):
    params = matrices()
    optimizer = goptim.Muon(params)
    train(optimizer, 1)
    damage(optimizer, params[-1])
    with refused(optimizer, error, message):
        optimizer.step()
