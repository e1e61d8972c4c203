"""Saving, loading and resuming."""

import copy
import itertools

import pytest
import torch

import goptim
from support import (
    FLOATS,
    MOMENT_SETS,
    RULES,
    assert_close,
    assert_same,
    clones,
    parameter,
    params_of,
    random_params,
    reference,
    refused,
    snapshot,
    through_disk,
    train,
)


@pytest.mark.parametrize("rounding", ["nearest", "stochastic", "compensated"])
@pytest.mark.parametrize("state_dtype", [None, torch.bfloat16, torch.float16, torch.int8], ids=str)
@pytest.mark.parametrize(("rule", "options"), MOMENT_SETS, ids=str)
def test_every_combination_resumes_exactly(rule, options, state_dtype, rounding, device, kernel):
    if (device.type, state_dtype) == ("mps", torch.int8):
        state_dtype = torch.float32
    dtypes = (*FLOATS, torch.complex64, *([torch.float64] if device.type == "cpu" else []))
    for max_grad_norm in (None, 1.0):
        ours = options | {"state_dtype": state_dtype, "rounding": rounding, "max_grad_norm": max_grad_norm, "seed": 9}
        params = [param for dtype in dtypes for param in random_params(dtype, device, [(), (65, 65)])]
        unbroken = getattr(goptim, rule)(params, lr=0.01, weight_decay=0.1, **ours)
        train(unbroken, 2)
        resumed = getattr(goptim, rule)(clones(params), **ours)
        resumed.load_state_dict(through_disk(unbroken.state_dict()))
        assert all(torch.is_tensor(value) for state in resumed.state.values() for value in state.values())
        for optimizer in (unbroken, resumed):
            train(optimizer, 2, first=2)
        assert_same(snapshot(resumed), snapshot(unbroken))


def test_options_in_a_group_travel_with_the_checkpoint(kernel):
    params = random_params(torch.bfloat16, shapes=[(5000,)])
    saved = goptim.AdamW([{"params": params, "state_dtype": torch.int8, "rounding": "compensated"}])
    train(saved, 2)
    loaded = goptim.AdamW(clones(params))
    loaded.load_state_dict(through_disk(saved.state_dict()))
    for optimizer in (saved, loaded):
        train(optimizer, 1, first=2)
    assert_same(snapshot(loaded), snapshot(saved))


def test_options_in_a_group_outlive_a_checkpoint_from_torch(kernel):
    (weight,) = random_params(torch.bfloat16, shapes=[(5000,)])
    theirs = reference("AdamW", [weight])
    train(theirs, 1)
    ours = goptim.AdamW([{"params": [weight], "state_dtype": torch.int8, "rounding": "compensated"}])
    ours.load_state_dict(theirs.state_dict())
    train(ours, 1)
    assert ours.state[weight]["exp_avg"].dtype == torch.int8
    assert ours.state[weight]["compensation"].any()


def test_moments_load_whole_where_torch_would_cast_them(device, kernel):
    weight = parameter(torch.ones(3, dtype=torch.float16, device=device), 1e-3)
    saved, ours, theirs = goptim.AdamW([weight]), goptim.AdamW([weight]), reference("AdamW", [weight])
    saved.step()
    for optimizer in (ours, theirs):
        optimizer.load_state_dict(state_dict=saved.state_dict())
    assert_same(snapshot(ours), snapshot(saved))
    assert ours.state[weight]["exp_avg_sq"].all()
    assert not theirs.state[weight]["exp_avg_sq"].any()


@pytest.mark.parametrize("rounding", ["nearest", "compensated"])
@pytest.mark.parametrize(
    ("saved_as", "loaded_as"), list(itertools.product([None, torch.bfloat16, torch.int8], repeat=2)), ids=str
)
def test_loading_copies_and_leaves_the_checkpoint_alone(saved_as, loaded_as, rounding, kernel):
    params = random_params(torch.bfloat16, shapes=[(5000,), (3,)])
    saved = goptim.AdamW(params, state_dtype=saved_as, rounding="compensated")
    train(saved, 1)
    checkpoint = saved.state_dict()
    before = copy.deepcopy(checkpoint)
    loaded = goptim.AdamW(params, state_dtype=loaded_as, rounding=rounding)
    loaded.load_state_dict(checkpoint)
    assert loaded.state[params[0]]["exp_avg"].dtype == (loaded_as or torch.float32)
    assert ("compensation" in loaded.state[params[0]]) == (rounding == "compensated")
    train(loaded, 2)
    assert_same(checkpoint["state"], before["state"])
    assert checkpoint["param_groups"] == before["param_groups"]


def test_loading_copies_the_containers_that_a_program_keeps_in_the_state(kernel):
    saved = goptim.AdamW(random_params(shapes=[(3,)]))
    train(saved, 1)
    checkpoint, kept = saved.state_dict(), {"norms": [torch.ones(2)], "window": (1, 2)}
    checkpoint["state"][0]["history"] = kept
    here, there = (goptim.AdamW(random_params(shapes=[(3,)], device=device)) for device in ("cpu", "meta"))
    for optimizer in (here, there):
        optimizer.load_state_dict(checkpoint)
    kept["norms"].pop().zero_()
    assert_same(here.state_dict()["state"][0]["history"], {"norms": [torch.ones(2)], "window": (1, 2)})
    assert there.state_dict()["state"][0]["history"]["norms"][0].is_meta


def test_loading_copies_a_sharded_runs_compensation(kernel):
    optimizer = goptim.AdamW(random_params(torch.bfloat16, shapes=[(70,)]), rounding="compensated")
    train(optimizer, 1)
    checkpoint, before = through_disk(optimizer.state_dict()), snapshot(optimizer)
    state = checkpoint["state"][0]
    state["compensation"] = state["compensation"].unsqueeze(-1).view(torch.uint8)
    optimizer.load_state_dict(checkpoint)
    state["compensation"].zero_()
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize("state_dtype", [torch.float16, torch.bfloat16, torch.int8], ids=str)
def test_loading_into_a_narrow_format_keeps_second_moments_positive(state_dtype, kernel):
    weight = parameter(torch.ones(5000), torch.logspace(-20, 0, 5000)[torch.randperm(5000)])
    theirs, ours = reference("Adam", [weight]), goptim.Adam([weight], state_dtype=state_dtype)
    theirs.step()
    ours.load_state_dict(theirs.state_dict())
    assert ours.state[weight]["exp_avg_sq"].all()
    before = weight.detach().clone()
    weight.grad.zero_()
    ours.step()
    assert (weight - before).abs().max() < 1e-3


def test_load_hooks_see_plain_tensors_and_may_edit_them(kernel):
    (weight,) = random_params(torch.bfloat16, shapes=[(3,)])
    optimizer, seen = goptim.AdamW([weight]), []
    train(optimizer, 1)
    checkpoint = copy.deepcopy(optimizer.state_dict())
    optimizer.register_load_state_dict_pre_hook(
        lambda _, saved: saved["state"][0].update(exp_avg=torch.full((3,), 0.1))
    )
    optimizer.register_load_state_dict_post_hook(lambda opt: seen.append(opt.state[weight]["exp_avg"]))
    optimizer.load_state_dict(checkpoint)
    assert_same(seen, [torch.full((3,), 0.1)])


@pytest.mark.parametrize("rule", RULES)
def test_a_checkpoint_with_other_groups_raises_torchs_error(rule):
    optimizer = getattr(goptim, rule)(random_params())
    train(optimizer, 1)
    with refused(optimizer, ValueError, "doesn't match the size"):
        optimizer.load_state_dict(reference(rule, random_params()[:2]).state_dict())


def test_a_checkpoint_of_another_rule_is_refused_by_the_step():
    params = random_params()
    theirs, ours = reference("Adamax", params), goptim.AdamW(params)
    train(theirs, 1)
    ours.load_state_dict(theirs.state_dict())
    with refused(ours, RuntimeError, "exp_avg_sq"):
        ours.step()


def test_a_counter_that_was_cast_to_16_bits_keeps_counting(kernel):
    (weight,) = random_params(torch.bfloat16, shapes=[(3,)])
    optimizer = goptim.AdamW([weight])
    train(optimizer, 1)
    optimizer.state[weight]["step"] = torch.tensor(256, dtype=torch.bfloat16)  # which cannot hold 257
    train(optimizer, 3)
    assert optimizer.state[weight]["step"].item() == 259


def test_adamw_stays_decoupled_after_loading_adam(kernel):
    weight = parameter(torch.ones(3), 0)
    optimizer = goptim.AdamW([weight])
    optimizer.load_state_dict(reference("Adam", [weight], lr=0.1, weight_decay=0.5).state_dict())
    optimizer.step()
    assert_close(params_of(optimizer)[0], torch.full((3,), 0.95))
