"""An optimizer says what it is and what it does, and takes its options in any ordinary form."""

import pickle
import warnings

import pytest
import torch

import goptim
from goptim._cli.optimizers import OPTIMIZERS
from support import assert_same, clones, parameter, params_of, random_params, refused, snapshot, through_disk, train


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_repr_names_goptims_class_and_the_options_that_are_set(name):
    params = random_params(shapes=[(3, 2)])
    plain, other = repr(OPTIMIZERS[name](params)), repr(OPTIMIZERS[name](params, rounding="stochastic", seed=3))
    assert plain.startswith(f"goptim.{name}")
    assert "Parameter Group 0" in plain
    assert not any(option in plain for option in ("rounding", "seed", "state_dtype", "max_grad_norm"))
    assert all(word in other for word in ("rounding", "stochastic", "seed"))


def test_every_skipped_step_is_counted_and_shown():
    weight = parameter(torch.ones(3), torch.inf)
    optimizer = goptim.AdamW([weight], max_grad_norm=1.0)
    assert optimizer.skipped_steps == 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")  # which shows each text once
        for _ in range(3):
            optimizer.step()
        weight.grad.fill_(1)
        optimizer.step()
    assert len(caught) == optimizer.skipped_steps == 3
    assert pickle.loads(pickle.dumps(optimizer)).skipped_steps == 3


def test_every_skipped_functional_step_is_shown():
    tensors = [[torch.full((3,), value)] for value in (1.0, torch.inf, 0.0, 0.0)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(3):
            goptim.functional.adam_step(*tensors, [torch.tensor(0.0)], lr=0.1, max_grad_norm=1.0)
    assert len(caught) == 3


@pytest.mark.parametrize(
    ("ordinary", "clean"),
    [
        (dict(state_dtype="int8"), dict(state_dtype=torch.int8)),
        (dict(state_dtype="bfloat16"), dict(state_dtype=torch.bfloat16)),
        (dict(state_dtype="torch.float64"), dict(state_dtype=torch.float64)),
        (dict(max_grad_norm=0), {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("given_to", ["constructor", "group", "attribute"])
def test_an_option_in_an_ordinary_form(ordinary, clean, given_to, kernel):
    params = random_params(shapes=[(64, 64)])
    want = goptim.AdamW(clones(params), **clean)
    group = {"params": params} | (ordinary if given_to == "group" else {})
    got = goptim.AdamW([group], **(ordinary if given_to == "constructor" else {}))
    vars(got).update(ordinary if given_to == "attribute" else {})
    for optimizer in (got, want):
        train(optimizer, 2)
    got.load_state_dict(through_disk(got.state_dict()))
    assert_same(snapshot(got), snapshot(want))


@pytest.mark.parametrize("state_dtype", ["int4", "nn", "int16", ""])
def test_another_string_is_refused(state_dtype):
    with pytest.raises(ValueError, match="state_dtype"):
        goptim.AdamW(random_params(), state_dtype=state_dtype)


def test_a_group_may_repeat_the_optimizers_max_grad_norm(kernel):
    want = goptim.AdamW(random_params(), max_grad_norm=0.5)
    got = goptim.AdamW([{"params": clones(params_of(want)), "max_grad_norm": 0.5}], max_grad_norm=0.5)
    for optimizer in (got, want):
        train(optimizer, 2)
    assert_same(snapshot(got), snapshot(want))
    with pytest.raises(ValueError, match="max_grad_norm"):
        got.add_param_group({"params": random_params(), "max_grad_norm": 0.25})


FLOAT16_MOMENTS = {
    "asked for": lambda params: goptim.AdamW(params, state_dtype=torch.float16),
    "stochastic": lambda params: goptim.AdamW(params, state_dtype=torch.float16, rounding="stochastic"),
    "in a group": lambda params: goptim.Adam([{"params": params, "state_dtype": torch.float16}]),
    "like the weights": lambda params: goptim.CPUAdam(params, fp32_optimizer_states=False),
}


@pytest.mark.parametrize("resumed", [False, True], ids=["new", "resumed"])
@pytest.mark.parametrize("how", FLOAT16_MOMENTS)
def test_float16_moments_warn_once(how, resumed, kernel):
    params = [parameter(torch.ones(3, dtype=torch.float16), 1e-4) for _ in range(2)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        wide = goptim.AdamW(params)
        wide.step()
        optimizer = FLOAT16_MOMENTS[how](params)
        if resumed:
            optimizer.load_state_dict(wide.state_dict())
        optimizer.step()
        optimizer.step()
    (warning,) = caught
    assert "float16 moments" in str(warning.message)


def test_float16_moments_warn_in_a_functional_step(kernel):
    tensors = [[torch.full((3,), value, dtype=torch.float16)] for value in (1.0, 1e-4, 0.0, 0.0)]
    with pytest.warns(UserWarning, match="float16 moments"):
        goptim.functional.adam_step(*tensors, [torch.tensor(0.0)], lr=0.1)


def test_int8_with_amsgrad_warns_before_it_steps():
    optimizer = goptim.AdamW([parameter(torch.ones(4096), 1e-4)], amsgrad=True, state_dtype=torch.int8)
    with warnings.catch_warnings(), refused(optimizer, UserWarning, "amsgrad.*outlying gradient"):
        warnings.simplefilter("error")
        optimizer.step()


def test_int8_with_adagrad_warns_when_its_sums_are_made():
    with pytest.warns(UserWarning, match="adagrad.*outlying gradient"):
        goptim.Adagrad([parameter(torch.ones(4096))], state_dtype=torch.int8)
