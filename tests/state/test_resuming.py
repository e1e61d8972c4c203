"""A load restores the options that were not given, and the count that keys the noise."""

import copy
import math
import pickle
import warnings
from collections import OrderedDict

import pytest
import torch

import goptim
from goptim._cli.optimizers import OPTIMIZERS
from support import (
    Subclass,
    assert_same,
    build,
    clones,
    native,
    parameter,
    params_of,
    random_params,
    refused,
    set_grads,
    snapshot,
    through_disk,
    train,
)

pytestmark = pytest.mark.filterwarnings("error:.*checkpoint")
SMALLEST = dict(rounding="compensated", state_dtype=torch.int8)
EVERYTHING = SMALLEST | dict(seed=2**63 + 5, max_grad_norm=0.5, bias_correction=False, lazy=True)
DEFAULTS = dict(rounding="auto", state_dtype=None, seed=0, max_grad_norm=None, bias_correction=True, lazy=False)


def trained(rule="AdamW", dtype=torch.bfloat16, **options):
    optimizer = build(rule, random_params(dtype, shapes=[(64, 80), (3, 2)]), **options)
    train(optimizer, 2)
    return optimizer


def resumed(saved, carry=through_disk, **options):
    optimizer = type(saved)(clones(params_of(saved)), **options)
    optimizer.load_state_dict(carry(saved.state_dict()))
    return optimizer


def options_of(optimizer):
    return {name: getattr(optimizer, name) for name in DEFAULTS}


def assert_go_on_alike(*optimizers):
    with native():
        for optimizer in optimizers:
            train(optimizer, 2, first=2)
    assert_same(*map(snapshot, optimizers))


def without_note(checkpoint):
    """As Accelerate's `prepare` rebuilds it."""
    return type(checkpoint)(dict(checkpoint))


def left_out(caught):
    (message,) = (str(warning.message) for warning in caught if "checkpoint" in str(warning.message))
    return message


@pytest.mark.parametrize(
    "options",
    [
        *({name: value} for name, value in EVERYTHING.items()),
        EVERYTHING,
        dict(rounding="nearest", state_dtype=torch.bfloat16),
        dict(rounding="stochastic", max_grad_norm=math.inf),
    ],
    ids=str,
)
def test_a_plain_constructor_resumes_bit_for_bit(options):
    saved = trained(**options)
    plain = resumed(saved)
    assert options_of(plain) == DEFAULTS | options
    assert_go_on_alike(saved, plain)


@pytest.mark.parametrize("name", [name for name, cls in OPTIMIZERS.items() if not cls._family.dense_error])
def test_every_class_resumes_16_bit_weights_bit_for_bit_by_default(name):
    saved = trained(name)
    assert_go_on_alike(saved, resumed(saved))


@pytest.mark.parametrize(("rule", "options"), [("SGD", {}), ("SGD", {"momentum": 0.5}), ("Lion", {})], ids=str)
def test_the_count_travels_in_the_note_and_a_lost_note_leaves_it_alone(rule, options):
    saved = trained(rule, lr=0.01, **options)
    assert not any("step" in state for state in saved.state.values())
    noted, restarted = resumed(saved), resumed(saved, without_note)
    noted.load_state_dict(without_note(noted.state_dict()))
    assert_go_on_alike(saved, noted)
    train(restarted, 2, first=2)
    assert not torch.equal(params_of(restarted)[0], params_of(saved)[0])


def test_a_checkpoint_from_before_the_first_step_rewinds_the_count():
    fresh = goptim.SGD(random_params(torch.bfloat16), lr=0.01)
    rewound = goptim.SGD(clones(params_of(fresh)), lr=0.01)
    train(rewound, 3, scale=0)
    rewound.load_state_dict(fresh.state_dict())
    assert_go_on_alike(fresh, rewound)


def test_16_bit_momentum_of_float32_weights_keeps_its_count():
    saved = trained("SGD", torch.float32, momentum=0.9, state_dtype=torch.bfloat16)
    assert_go_on_alike(saved, resumed(saved))


@pytest.mark.parametrize("rule", ["SGD", "Lion", "AdamW"])
def test_a_run_without_noise_notes_no_count(rule):
    assert vars(trained(rule, torch.float32).state_dict()) == {"goptim_options": {}}
    assert vars(trained(rule, torch.float32, seed=3).state_dict()) == {"goptim_options": {"seed": "3"}}
    assert vars(trained(rule, rounding="nearest").state_dict()) == {"goptim_options": {"rounding": "'nearest'"}}


@pytest.mark.parametrize("name", DEFAULTS)
def test_an_option_that_was_given_wins_even_at_its_default(name):
    saved, default = trained(**EVERYTHING), {name: DEFAULTS[name]}
    assigned_before, assigned_after = goptim.AdamW(clones(params_of(saved))), resumed(saved)
    for optimizer in (assigned_before, assigned_after):
        setattr(optimizer, name, DEFAULTS[name])
        optimizer.load_state_dict(saved.state_dict())
    for optimizer in (resumed(saved, **default), assigned_before, assigned_after):
        assert options_of(optimizer) == EVERYTHING | default


def test_a_groups_own_option_wins():
    saved = trained(**SMALLEST)
    optimizer = goptim.AdamW([dict(params=clones(params_of(saved)), rounding="nearest", state_dtype=None)])
    optimizer.load_state_dict(saved.state_dict())
    state = optimizer.state[params_of(optimizer)[0]]
    assert state["exp_avg"].dtype == torch.float32
    assert "compensation" not in state


def test_cpu_adams_own_word_for_the_format_wins():
    optimizer = resumed(trained("CPUAdam", state_dtype=torch.int8), fp32_optimizer_states=False)
    assert optimizer.state[params_of(optimizer)[0]]["exp_avg"].dtype == torch.bfloat16


def test_offload_is_never_restored():
    assert resumed(trained(offload=True)).offload is False


def test_a_later_note_replaces_what_an_earlier_one_restored():
    optimizer = resumed(trained(**EVERYTHING))
    optimizer.load_state_dict(trained(seed=4).state_dict())
    assert options_of(optimizer) == DEFAULTS | {"seed": 4}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_default_runs_checkpoint_undoes_what_an_earlier_one_restored(dtype):
    saved, optimizer = trained(dtype=dtype), resumed(trained(dtype=dtype, **EVERYTHING))
    optimizer.load_state_dict(through_disk(saved.state_dict()))
    assert options_of(optimizer) == DEFAULTS
    for param, source in zip(params_of(optimizer), params_of(saved), strict=True):
        param.detach().copy_(source)
    assert_go_on_alike(saved, optimizer)


def test_an_option_that_was_just_turned_off_stays_off_though_the_state_still_shows_it():
    saved = trained(**SMALLEST)
    saved.rounding, saved.state_dtype = "auto", None
    plain = resumed(saved)
    assert options_of(plain) == DEFAULTS
    assert_go_on_alike(saved, plain)


@pytest.mark.parametrize("carry", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one)), resumed])
def test_restored_options_travel_on_and_stay_restored(carry):
    optimizer = carry(resumed(trained(**EVERYTHING)))
    assert options_of(optimizer) == EVERYTHING
    optimizer.load_state_dict(trained(seed=4).state_dict())
    assert options_of(optimizer) == DEFAULTS | {"seed": 4}


def test_a_lost_note_resets_nothing():
    saved = trained(**EVERYTHING)
    optimizer = resumed(saved)
    optimizer.load_state_dict(without_note(optimizer.state_dict()))
    assert options_of(optimizer) == EVERYTHING
    assert_go_on_alike(saved, optimizer)


def test_the_state_shows_its_formats_when_the_note_is_lost():
    saved = trained(**SMALLEST)
    plain = resumed(saved, without_note)
    assert options_of(plain) == DEFAULTS | SMALLEST
    assert_go_on_alike(saved, plain)


@pytest.mark.parametrize("given", [{}, {"seed": 4}], ids=str)
def test_state_that_is_put_into_the_optimizers_own_checkpoint_shows_its_formats_too(given):
    saved = trained(**SMALLEST, **given)
    plain = goptim.AdamW(clones(params_of(saved)), **given)
    checkpoint = plain.state_dict()
    checkpoint["state"] = saved.state_dict()["state"]
    plain.load_state_dict(checkpoint)
    assert_go_on_alike(saved, plain)


def test_state_that_is_handed_over_and_saved_at_once_keeps_its_formats():
    saved = trained(**SMALLEST)
    plain = goptim.AdamW(clones(params_of(saved)))
    plain.state.update(zip(params_of(plain), copy.deepcopy(list(saved.state.values())), strict=True))
    assert_go_on_alike(saved, resumed(plain))


def test_state_that_is_handed_over_without_a_load_shows_its_formats_too():
    saved = trained(**SMALLEST)
    plain = goptim.AdamW(clones(params_of(saved)))
    plain.state.update(zip(params_of(plain), copy.deepcopy(list(saved.state.values())), strict=True))
    assert_go_on_alike(saved, plain)


def test_another_optimizers_compensation_shows_nothing():
    optimizer = trained()
    checkpoint = copy.deepcopy(optimizer.state_dict())
    checkpoint["state"][0]["compensation"] = torch.zeros(64, 80, dtype=torch.bfloat16)
    optimizer.load_state_dict(checkpoint)
    assert optimizer.rounding == "auto"


def test_a_load_hook_sees_the_restored_options():
    saved, seen = trained(seed=4), []
    optimizer = goptim.AdamW(params_of(saved))
    optimizer.register_load_state_dict_post_hook(lambda loaded: seen.append(loaded.seed))
    optimizer.load_state_dict(saved.state_dict())
    assert seen == [4]


def test_options_that_this_class_cannot_take_are_left_out_with_one_warning():
    checkpoint = goptim.AdamW(random_params(), **EVERYTHING).state_dict()
    optimizer = goptim.Adadelta(random_params())
    with pytest.warns(UserWarning) as caught:
        optimizer.load_state_dict(checkpoint)
    lacking = ("state_dtype", "bias_correction", "lazy")
    assert all(f"{name}={EVERYTHING[name]}" in left_out(caught) for name in lacking)
    assert options_of(optimizer) == EVERYTHING | {name: DEFAULTS[name] for name in lacking}
    with native():
        train(optimizer, 1)


def test_what_a_later_release_noted_is_left_out():
    optimizer = trained()
    checkpoint = OrderedDict(optimizer.state_dict())
    checkpoint.goptim_options = {"state_dtype": "torch.int4", "warmth": "3", "seed": "4"}
    with pytest.warns(UserWarning) as caught:
        optimizer.load_state_dict(checkpoint)
    assert "torch.int4" in left_out(caught)
    assert "warmth=3" in left_out(caught)
    assert options_of(optimizer) == DEFAULTS | {"seed": 4}


@pytest.mark.filterwarnings("ignore:goptim steps")
@pytest.mark.parametrize("rounding", ["compensated", "stochastic"])
def test_options_that_need_a_kernel_are_left_out_on_torchs_path(rounding):
    saved = trained(state_dtype=torch.int8, rounding=rounding, seed=4)
    optimizers = [
        goptim.AdamW([parameter(param.detach().clone().as_subclass(Subclass)) for param in params_of(saved)], **given)
        for given in ({}, dict(state_dtype=None, rounding="auto"))
    ]
    with pytest.warns(UserWarning) as caught:
        for optimizer in optimizers:
            optimizer.load_state_dict(saved.state_dict())
            train(optimizer, 2)
    assert "state_dtype=torch.int8" in left_out(caught)
    assert f"rounding={rounding!r}" in left_out(caught)
    assert options_of(optimizers[0]) == DEFAULTS | {"seed": 4}
    assert_same(*map(snapshot, optimizers))


def test_an_option_that_only_the_gradient_rules_out_is_left_out_by_the_step():
    saved = trained(state_dtype=torch.int8, lazy=True)  # its rows are no whole blocks
    optimizers = resumed(saved), resumed(saved, state_dtype=None)
    with pytest.warns(UserWarning) as caught, native():
        for optimizer in optimizers * 2:
            set_grads(params_of(optimizer), 0)
            for param in params_of(optimizer):
                param.grad = param.grad.to_sparse(1)
            optimizer.step()
    assert "state_dtype=torch.int8" in left_out(caught)
    assert options_of(optimizers[0]) == DEFAULTS | {"lazy": True}
    assert_same(*map(snapshot, optimizers))


def test_a_step_that_fails_for_another_reason_leaves_nothing_out():
    optimizer = resumed(trained(**SMALLEST))
    weight = params_of(optimizer)[1]
    weight.grad = weight.grad.to_sparse(1)
    with refused(optimizer, RuntimeError, "sparse"):
        optimizer.step()
    assert options_of(optimizer) == DEFAULTS | SMALLEST


@pytest.mark.parametrize("loads_first", [True, False])
def test_max_grad_norm_is_left_out_under_step_in_backward(loads_first):
    saved = trained(max_grad_norm=0.5, seed=4)
    optimizer, unclipped = goptim.AdamW(clones(params_of(saved))), resumed(saved, max_grad_norm=None)
    actions = [lambda: goptim.step_in_backward(optimizer), lambda: optimizer.load_state_dict(saved.state_dict())]
    with pytest.warns(UserWarning) as caught, native():
        for action in reversed(actions) if loads_first else actions:
            action()
        for one in (optimizer, unclipped):
            one.zero_grad()
            sum(param.square().sum() for param in params_of(one)).backward()
            one.step()
    assert "max_grad_norm=0.5 (step_in_backward" in left_out(caught)
    assert_same(snapshot(optimizer), snapshot(unclipped))


def _without_a_group(checkpoint):
    checkpoint["param_groups"].clear()


def _without_scales(checkpoint):
    del checkpoint["state"][0]["exp_avg_scale"]


def _without_a_counter(checkpoint):
    del checkpoint["state"][1]["step"]  # which torch's own code finds, after it has replaced the state


@pytest.mark.parametrize(
    ("damage", "error"),
    [(_without_a_group, ValueError), (_without_scales, RuntimeError), (_without_a_counter, KeyError)],
)
def test_a_failed_load_changes_nothing(damage, error):
    optimizer = resumed(trained(seed=4))
    untouched, checkpoint = copy.deepcopy(optimizer), through_disk(trained(lr=0.5, **EVERYTHING).state_dict())
    damage(checkpoint)
    with refused(optimizer, error, None):
        optimizer.load_state_dict(checkpoint)
    assert options_of(optimizer) == DEFAULTS | {"seed": 4}
    assert_go_on_alike(optimizer, untouched)


def test_a_load_whose_warning_is_an_error_changes_neither_options_nor_count():
    optimizer = trained("Lion")
    untouched, other = copy.deepcopy(optimizer), trained("Lion", seed=4)
    train(other, 1)
    optimizer.register_load_state_dict_post_hook(lambda _: warnings.warn("of a checkpoint", stacklevel=1))
    with refused(optimizer, UserWarning, "of a checkpoint"):
        optimizer.load_state_dict(other.state_dict())
    assert_go_on_alike(optimizer, untouched)
