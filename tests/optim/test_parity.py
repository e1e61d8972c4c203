"""Runs beside torch's per-tensor loop: options, dtypes and hyperparameters."""

import copy
import itertools
import math

import numpy as np
import pytest
import torch

import goptim
from support import (
    FLOATS,
    MOMENT_SETS,
    RULES,
    assert_close,
    assert_follows,
    assert_same,
    assert_step_matches_torch,
    clones,
    native,
    pair,
    parameter,
    params_of,
    random_params,
    reference,
    set_grads,
    snapshot,
    train,
)

CONFIGURATIONS = [
    *((rule, {}) for rule in RULES),
    *((rule, {"weight_decay": 0.125, "maximize": True}) for rule in RULES),
    *((rule, {"betas": (0.0, 0.0), "eps": 0.1}) for rule in RULES),
    *((rule, {"betas": (0.3, 0.6), "weight_decay": 0.1}) for rule in RULES),
    ("Adam", {"amsgrad": True, "weight_decay": 0.1, "betas": (0.9, 0.5)}),
    ("AdamW", {"amsgrad": True, "maximize": True, "betas": (0.9, 0.5)}),
    ("Adam", {"decoupled_weight_decay": True, "weight_decay": 0.1}),
]


@pytest.mark.parametrize(("rule", "options"), CONFIGURATIONS, ids=str)
def test_float32(rule, options, device, kernel):
    ours, theirs = pair(rule, random_params(device=device), lr=0.01, **options)
    for optimizer in (ours, theirs):
        train(optimizer, 5)
    assert_follows(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64, torch.complex128], ids=str)
@pytest.mark.parametrize(("rule", "options"), CONFIGURATIONS, ids=str)
def test_float64_and_complex(rule, options, dtype, kernel):
    ours, theirs = pair(rule, random_params(dtype), lr=0.01, **options)
    for optimizer in (ours, theirs):
        train(optimizer, 5)
    assert_follows(ours, theirs)
    assert all(state["exp_avg"].dtype == dtype for state in ours.state.values())


@pytest.mark.parametrize("state_dtype", [*FLOATS, torch.float64, torch.int8], ids=str)
@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_complex_is_pairs_of_reals(dtype, state_dtype, kernel):
    weight = parameter(torch.randn(4100, dtype=dtype))
    pairs = parameter(torch.view_as_real(weight.detach()).clone())
    optimizers = [goptim.AdamW([p], state_dtype=state_dtype, max_grad_norm=1) for p in (weight, pairs)]
    for seed in range(3):
        set_grads([weight], seed)
        pairs.grad = torch.view_as_real(weight.grad)
        for optimizer in optimizers:
            optimizer.step()
    assert_same(torch.view_as_real(weight), pairs)


@pytest.mark.parametrize(("rule", "options"), [*CONFIGURATIONS[3:6], CONFIGURATIONS[-2]], ids=str)
def test_every_mix_of_dtypes(rule, options, device, kernel):
    dtypes = FLOATS if device.type == "mps" else (*FLOATS, torch.float64)
    for weights, grads, moments in itertools.product(dtypes, repeat=3):
        param = parameter(torch.randn(1100).to(device, weights))
        optimizer = getattr(goptim, rule)([param], lr=0.1, state_dtype=moments, **options)
        param.grad_dtype = grads
        for _ in range(2):
            param.grad = torch.randn(1100).to(device, grads)
            assert_step_matches_torch(optimizer)
        assert optimizer.state[param]["exp_avg"].dtype == moments


@pytest.mark.parametrize("rule", RULES)
def test_a_thousand_steps_err_no_more_than_torch(rule, device, kernel):
    params = random_params(shapes=[(300,)], device=device)
    ours, theirs = pair(rule, params, weight_decay=0.01)
    exact = reference(rule, [parameter(params[0].detach().cpu().double())], weight_decay=0.01)
    weights = [params_of(optimizer)[0] for optimizer in (ours, theirs, exact)]
    for grad in torch.randn(1000, 300):
        for weight, optimizer in zip(weights, (ours, theirs, exact), strict=True):
            weight.grad = grad.to(weight)
            optimizer.step()
    got, want, truth = (weight.detach().cpu().double() for weight in weights)
    assert (got - want).abs().max() < 2e-6
    assert (got - truth).norm() < 1.2 * (want - truth).norm()


@pytest.mark.parametrize("rule", RULES)
def test_training_a_model_through_closures(rule, device, kernel):
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1)).to(device)
    inputs = torch.randn(32, 8).to(device)

    def losses(model, library):
        optimizer = getattr(library, rule)(model.parameters(), lr=0.01)

        def closure():
            optimizer.zero_grad()
            loss = (model(inputs) - inputs[:, :1]).square().mean()
            loss.backward()
            return loss

        with torch.no_grad():
            return torch.stack([optimizer.step(closure) for _ in range(20)])

    got, want = losses(copy.deepcopy(model), goptim), losses(model, torch.optim)
    assert_close(got, want)
    assert got[-1] < got[0] / 4


@pytest.mark.parametrize("rule", RULES)
def test_groups_change_between_steps(rule, device, kernel):
    ours, theirs = pair(rule, random_params(device=device))
    late = torch.randn(9).to(device)
    for optimizer in (ours, theirs):
        train(optimizer, 2)
        optimizer.add_param_group({"params": parameter(late.clone()), "lr": 0.1, "maximize": True})
        optimizer.param_groups[0].update(lr=0.02, betas=(0.6, 0.7), eps=0.01, weight_decay=0.3)
        train(optimizer, 2)
        optimizer.param_groups[1]["lr"] = -0.01  # a schedule may overshoot zero
        train(optimizer, 1)
    assert_follows(ours, theirs)


@pytest.mark.parametrize(
    "options",
    [
        {"lr": torch.tensor(0.25)},
        {"lr": torch.tensor([0.25], dtype=torch.float64)},
        {"lr": np.float32(0.25), "weight_decay": np.int64(1)},
        {"betas": (torch.tensor(0.0), torch.tensor(0.75))},
        {"betas": [0, 0.75], "weight_decay": 1},
        {"foreach": True},
        {"fused": True},
    ],
    ids=str,
)
def test_other_spellings_give_the_same_bits(options, device):
    plain = {"lr": 0.25, "betas": (0.0, 0.75), "weight_decay": 1.0}
    params = random_params(device=device)
    spelled, clean = goptim.AdamW(clones(params), **plain | options), goptim.AdamW(params, **plain)
    for optimizer in (spelled, clean):
        with native():
            train(optimizer, 2)
    assert_same(snapshot(spelled), snapshot(clean))


def test_a_tensor_rate_is_read_on_every_step(device, kernel):
    weight, lr = parameter(torch.ones(2, device=device), 1), torch.tensor(0.1)
    optimizer = goptim.Adam([weight], lr=lr)
    optimizer.step()
    lr.fill_(0.05)
    optimizer.step()
    assert_close(weight, torch.full((2,), 0.85))


@pytest.mark.parametrize("rounding", ["nearest", "stochastic", "compensated"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("rule", RULES)
def test_a_zero_rate_leaves_the_weights(rule, dtype, rounding, kernel):
    info = torch.finfo(dtype)
    values = torch.cat([torch.randn(500), torch.tensor([0, info.tiny / 4, -info.tiny, info.max])]).to(dtype)
    weight = parameter(values.clone())
    optimizer = getattr(goptim, rule)([weight], lr=0, weight_decay=0.1, rounding=rounding)
    train(optimizer, 3)
    assert_same(weight.detach(), values)
    assert optimizer.state[weight]["exp_avg"].any()


@pytest.mark.parametrize("scale", [1024, 3.0, 0.125, torch.tensor(65536.0), None, -1], ids=str)
@pytest.mark.parametrize("rule", RULES)
def test_div_scale_unscales_before_weight_decay(rule, scale, device, kernel):
    ours, theirs = pair(rule, random_params(device=device), lr=0.1, weight_decay=0.1, eps=0.1)
    for seed in range(3):
        set_grads(params_of(ours), seed, 1 if scale in (None, -1) else float(scale))
        ours.step(div_scale=scale)
    train(theirs, 3)
    assert_follows(ours, theirs)


@pytest.mark.parametrize(("rule", "options"), MOMENT_SETS, ids=str)
def test_non_finite_values_spread_as_in_torch(rule, options, kernel):
    special = [math.nan, math.inf, -math.inf, 1e30, 0, 1]
    weights, grads = torch.tensor(list(itertools.product(special, special))).t().contiguous()
    ours, theirs = pair(rule, [parameter(weights, grads)], **options)
    for optimizer in (ours, theirs):
        optimizer.step()
        train(optimizer, 1)
    torch.testing.assert_close(params_of(ours), params_of(theirs), equal_nan=True)


def test_adamax_without_eps_leaves_a_weight_whose_gradient_is_zero(device, kernel):
    ours, theirs = pair("Adamax", [parameter(torch.ones(2).to(device), torch.tensor([0.0, 1]).to(device))], eps=0)
    ours.step()
    theirs.step()
    assert_close(params_of(ours)[0], torch.tensor([1, 0.998]))
    assert params_of(theirs)[0][0].isnan()
