"""The two rules that have no counter."""

import copy
import pickle

import pytest
import torch

import goptim
from support import (
    Subclass,
    assert_close,
    assert_follows,
    assert_same,
    clones,
    counting,
    native,
    parameter,
    params_of,
    random_params,
    require_module,
    snapshot,
    through_disk,
    train,
)

CASES = [
    ("SGD", {}),
    ("SGD", {"weight_decay": 0.1, "maximize": True}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.8, "nesterov": True}),
    ("Lion", {"weight_decay": 0.1}),
    ("Lion", {"weight_decay": 0.001, "betas": (1, 0), "decoupled_weight_decay": True}),
]
every_case = pytest.mark.parametrize(("rule", "options"), CASES, ids=str)


def reference(rule, params, **options):
    if rule == "Lion":
        return require_module("lion_pytorch").Lion(params, **options)
    return torch.optim.SGD(params, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@every_case
def test_it_follows_its_reference_and_swaps_checkpoints(rule, options, dtype, kernel):
    params = random_params(dtype)
    ours, theirs = (
        getattr(goptim, rule)(params, lr=0.01, **options),
        reference(rule, clones(params), lr=0.01, **options),
    )
    for first in (0, 3):
        for optimizer in (ours, theirs):
            train(optimizer, 3, first)
        assert_follows(ours, theirs)
        saved = [through_disk(optimizer.state_dict()) for optimizer in (ours, theirs)]
        assert saved[0]["param_groups"] == saved[1]["param_groups"]
        assert saved[0]["state"].keys() == saved[1]["state"].keys()
        ours.load_state_dict(saved[1])
        theirs.load_state_dict(saved[0])


@pytest.mark.filterwarnings("ignore:goptim steps")
@pytest.mark.parametrize("div_scale", [None, 1.0000001])
@pytest.mark.parametrize("kind", ["subclass", "complex"])
@every_case
def test_odd_weights_follow_the_reference(rule, options, kind, div_scale):
    plain = random_params(torch.complex64 if kind == "complex" else torch.float32)
    params = [
        parameter(p.detach().clone().as_subclass(Subclass if kind == "subclass" else torch.Tensor)) for p in plain
    ]
    ours, theirs = getattr(goptim, rule)(params, lr=0.01, **options), reference(rule, plain, lr=0.01, **options)
    with counting() as count:
        for seed in range(3):
            train(theirs, 1, seed)
            for param, twin in zip(params, plain, strict=True):
                param.grad = twin.grad * (div_scale or 1)
            ours.step(div_scale=div_scale)
    assert_follows(ours, theirs)
    assert (count.rows > 0) == (kind == "complex" and rule == "SGD")


@pytest.mark.parametrize(("rule", "options"), [("SGD", {}), ("SGD", {"momentum": 1e-9}), ("Lion", {})], ids=str)
def test_stochastic_rounding_gains_a_saved_step(rule, options, kernel):
    def build():
        weight = parameter(torch.ones(4096, dtype=torch.bfloat16), 1)
        return weight, getattr(goptim, rule)([weight], lr=1e-4, rounding="stochastic", **options)

    (weight, optimizer), (twin, resumed) = build(), build()
    for _ in range(500):
        optimizer.step()
    twin.detach().copy_(weight.detach())
    resumed.load_state_dict(through_disk(optimizer.state_dict()))
    for _ in range(500):
        optimizer.step()
        resumed.step()
    assert optimizer.state[weight]["step"] == 1000
    assert abs(weight.float().mean() - 0.9) < 0.002
    assert (weight < 1).all()
    assert_same(snapshot(resumed), snapshot(optimizer))


@pytest.mark.parametrize("rule", ["SGD", "Lion"])
def test_the_step_appears_when_the_noise_does(rule, kernel):
    weight = parameter(torch.ones(9), 1)
    optimizer = getattr(goptim, rule)([weight], rounding="stochastic")
    optimizer.step()
    assert "step" not in optimizer.state.get(weight, {})
    weight.data, weight.grad = weight.data.bfloat16(), None
    train(optimizer, 2)
    assert optimizer.state[weight]["step"] == 2


def test_a_loaded_buffer_is_not_taken_for_a_new_one(kernel):
    weight = parameter(torch.ones(3, dtype=torch.bfloat16), 1)
    theirs = torch.optim.SGD([weight], momentum=0.5, dampening=0.5)
    theirs.step()
    ours = goptim.SGD([weight], rounding="stochastic")
    ours.load_state_dict(theirs.state_dict())
    ours.step()
    assert_close(ours.state[weight]["momentum_buffer"], torch.ones(3))


def test_a_buffer_of_none_from_an_old_checkpoint_starts_afresh(kernel):
    weight = parameter(torch.ones(3), 2)
    optimizer = goptim.SGD([weight], momentum=0.5, dampening=0.5)
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: {"momentum_buffer": None}}})
    optimizer.step()
    assert_close(optimizer.state[weight]["momentum_buffer"], torch.full((3,), 2))


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@every_case
def test_a_weight_listed_twice_follows_its_reference_from_the_first_step(rule, options, kernel):
    values = torch.randn(100)
    ours = getattr(goptim, rule)([parameter(values.clone())] * 2, lr=0.1, **options)
    theirs = reference(rule, [parameter(values)] * 2, lr=0.1, **options)
    train(ours, 2)
    train(theirs, 2)
    assert_follows(ours, theirs)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))])
def test_a_copy_of_lion_keeps_its_decay(duplicate):
    optimizer = goptim.Lion([parameter(torch.ones(1))], lr=0.1, weight_decay=0.5, decoupled_weight_decay=True)
    twin = duplicate(optimizer)
    (weight,) = params_of(twin)
    weight.grad = torch.zeros(1)
    with native():
        twin.step()
    assert_close(weight, torch.tensor([0.5]))


def test_lion_moves_on_a_subnormal_average(kernel):
    weight = parameter(torch.zeros(64), 0)
    optimizer = goptim.Lion([weight], lr=0.5)
    optimizer.state[weight]["exp_avg"] = torch.full((64,), 1e-42)
    optimizer.step()
    assert (weight == -0.5).all()


@pytest.mark.filterwarnings("ignore:goptim steps")
def test_lion_takes_a_one_element_lr_on_torchs_path():
    weight = torch.ones(3, dtype=torch.complex64)
    weight.grad = torch.ones_like(weight)
    goptim.Lion([weight], lr=torch.tensor([0.25]), weight_decay=1.0).step()
    assert weight.tolist() == [0.5] * 3
