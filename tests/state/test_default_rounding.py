"""`rounding="auto"`: whatever is stored in 16 bits rounds stochastically, and no state shows it."""

import copy
import pickle

import pytest
import torch

import goptim
from support import (
    NARROW,
    VARIANTS,
    Subclass,
    assert_same,
    build,
    clones,
    native,
    parameter,
    random_params,
    set_grads,
    snapshot,
    train,
)


def weights(optimizer):
    return [weight for weight, _ in snapshot(optimizer)]


@pytest.mark.parametrize(("rule", "options"), VARIANTS, ids=str)
def test_it_has_the_bits_of_stochastic_and_the_keys_of_nearest(rule, options):
    params = random_params(torch.bfloat16)
    default = build(rule, clones(params), **options)
    stochastic, nearest = (build(rule, clones(params), rounding=mode, **options) for mode in ("stochastic", "nearest"))
    with native():
        for optimizer in (default, stochastic, nearest):
            train(optimizer, 3)
    assert default.rounding == "auto"
    assert_same(weights(default), weights(stochastic))
    assert not torch.equal(weights(default)[2], weights(nearest)[2])
    saved, plain = default.state_dict(), nearest.state_dict()
    assert saved.keys() == plain.keys()
    assert saved["param_groups"] == plain["param_groups"]
    assert {at: state.keys() for at, state in saved["state"].items()} == {
        at: state.keys() for at, state in plain["state"].items()
    }


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("rule", ["SGD", "Lion", "AdamW"])
def test_small_updates_add_up(rule, dtype, kernel):
    weight = parameter(torch.ones(20_000, dtype=dtype), 1)
    optimizer = build(rule, [weight], lr=1e-4, weight_decay=0)
    for _ in range(100):
        optimizer.step()
    assert weight.detach().double().mean().item() == pytest.approx(0.99, abs=2e-4)
    assert weight.detach().double().std() < 0.01


@pytest.mark.parametrize("options", [{}, {"rounding": "stochastic"}, {"state_dtype": torch.int8}], ids=str)
@pytest.mark.parametrize("rule", ["Lion", "AdamW"])
def test_replicas_agree_in_any_order(rule, options, kernel):
    params = random_params(torch.bfloat16, shapes=[(5000,), (70, 70), (9,)])
    replica = clones(params)
    optimizers = build(rule, params, **options), build(rule, replica[::-1], **options)
    for seed in range(3):
        for own, optimizer in zip((params, replica), optimizers, strict=True):
            set_grads(own, seed)
            optimizer.step()
    assert_same(replica, params)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))])
@pytest.mark.parametrize("rule", ["SGD", "Lion"])
def test_a_copy_goes_on_with_the_same_bits(rule, duplicate, kernel):
    optimizer = build(rule, random_params(torch.bfloat16))
    train(optimizer, 2)
    twin = duplicate(optimizer)
    for one in (optimizer, twin):
        train(one, 2, first=2)
    assert_same(snapshot(twin), snapshot(optimizer))


def test_stepping_in_backward_counts_iterations(kernel):
    params = random_params(torch.bfloat16)
    plain, hooked = goptim.SGD(params), goptim.SGD(clones(params))
    goptim.step_in_backward(hooked)
    for _ in range(3):
        for optimizer in (plain, hooked):
            sum(param.square().sum() for param in optimizer.param_groups[0]["params"]).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same(snapshot(hooked), snapshot(plain))


def test_a_skipped_step_is_not_counted(kernel):
    params = random_params(torch.bfloat16)
    plain, skipping = (goptim.SGD(clones(params), max_grad_norm=1) for _ in range(2))
    with pytest.warns(RuntimeWarning, match="skipped"):
        train(skipping, 1, scale=float("inf"))
    for optimizer in (plain, skipping):
        train(optimizer, 2)
    assert_same(snapshot(skipping), snapshot(plain))


def test_functional_has_it_too(kernel):
    weight, moments = torch.ones(20_000, dtype=torch.bfloat16), torch.zeros(2, 20_000)
    goptim.functional.adam_step(
        [weight], [torch.ones_like(weight)], [moments[0]], [moments[1]], [torch.zeros(())], lr=1e-3
    )
    assert weight.double().mean().item() == pytest.approx(0.999, abs=1e-4)


@pytest.mark.filterwarnings("ignore:goptim steps")
@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [(Subclass, {}, "Subclass"), (torch.Tensor, {"differentiable": True}, "differentiable=True")],
)
def test_where_the_step_must_be_torchs_it_means_nearest(kind, options, cause):
    weight = torch.ones(1000, dtype=torch.bfloat16).as_subclass(kind)
    weight.grad = torch.ones_like(weight)
    optimizer = goptim.SGD([weight], lr=1e-3, **options)
    optimizer.step()
    assert (weight == 1).all()
    assert "means nearest" in (note := repr(goptim.explain(optimizer)).splitlines()[-1])
    assert cause in note
    optimizer.rounding = "stochastic"
    with pytest.raises(RuntimeError, match="rounding='stochastic' needs"):
        optimizer.step()


@pytest.mark.filterwarnings("ignore:goptim steps")
def test_sparse_momentum_keeps_small_updates():
    tables = [parameter(torch.ones(4, 20_000, dtype=dtype)) for dtype in (torch.bfloat16, torch.float32)]
    optimizers = goptim.SGD(tables[:1], 1e-4, momentum=0.5), torch.optim.SGD(tables[1:], 1e-4, momentum=0.5)
    for rows in [[0], [2, 0, 2], [1]] * 3:
        for table, optimizer in zip(tables, optimizers, strict=True):
            optimizer.zero_grad()
            torch.nn.functional.embedding(torch.tensor(rows), table, sparse=True).sum().backward()
            optimizer.step()
    buffers = [optimizer.state[table]["momentum_buffer"] for table, optimizer in zip(tables, optimizers, strict=True)]
    assert (buffers[0].is_sparse, buffers[0].dtype) == (True, torch.bfloat16)
    torch.testing.assert_close(buffers[0].to_dense().float(), buffers[1].to_dense(), rtol=2**-6, atol=0)
    torch.testing.assert_close(tables[0].detach().float().mean(1), tables[1].detach().mean(1), rtol=0, atol=1e-4)
