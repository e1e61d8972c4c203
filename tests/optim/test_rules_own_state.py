"""What only one of torch's rules does with its state."""

import math

import pytest
import torch

import goptim
from support import assert_close, assert_follows, assert_same, pair, parameter, random_params, refused, train


@pytest.mark.parametrize(
    ("dtype", "state_dtype", "want"),
    [(torch.float16, None, torch.float32), (torch.float32, torch.bfloat16, torch.bfloat16)],
    ids=str,
)
def test_adagrad_makes_its_sums_in_the_constructor(dtype, state_dtype, want):
    weight = parameter(torch.ones(3, dtype=dtype))
    optimizer = goptim.Adagrad([weight], initial_accumulator_value=1e-9, state_dtype=state_dtype)
    assert_same(optimizer.state[weight], {"step": torch.tensor(0.0), "sum": torch.full((3,), 1e-9, dtype=want)})


def test_adagrad_starts_every_group_from_the_constructors_value(kernel):
    optimizers = pair("Adagrad", random_params(), initial_accumulator_value=2)
    for optimizer in optimizers:
        optimizer.add_param_group({"params": parameter(torch.ones(3)), "initial_accumulator_value": 5})
        train(optimizer, 1)
    assert_follows(*optimizers)


def test_adagrad_shares_all_of_its_8_bit_state_and_steps_it_in_place(kernel):
    weight = parameter(torch.ones(5000), grad=1)
    optimizer = goptim.Adagrad([weight], lr=0.1, state_dtype=torch.int8)
    optimizer.share_memory()
    optimizer.step()
    private = [key for key, tensor in optimizer.state[weight].items() if not tensor.is_shared()]
    assert private == ["step"]
    assert_close(weight, torch.full((5000,), 0.9))


@pytest.mark.parametrize(("option", "key"), [({"momentum": 0.9}, "momentum_buffer"), ({"centered": True}, "grad_avg")])
def test_rmsprop_refuses_a_variant_that_is_turned_on_late(option, key):
    optimizer = goptim.RMSprop(random_params())
    train(optimizer, 1)
    optimizer.param_groups[0].update(option)
    with refused(optimizer, RuntimeError, key):
        optimizer.step()


def test_centered_rmsprop_keeps_both_means_in_float32(kernel):
    weight, narrow = parameter(torch.zeros(500)), {"state_dtype": torch.bfloat16, "rounding": "stochastic"}
    with pytest.raises(ValueError, match="both means in float32"):
        goptim.RMSprop([weight], centered=True, **narrow)
    optimizer = goptim.RMSprop([weight], centered=True, momentum=0.5, **narrow)
    for noise in torch.randn(500, 500):
        weight.grad = 1 + 0.1 * noise  # steady enough that a 16-bit variance turns negative
        optimizer.step()
    assert weight.isfinite().all()
    assert optimizer.state[weight]["momentum_buffer"].dtype == torch.bfloat16


def test_nadams_product_has_torchs_bits_until_it_underflows(kernel):
    optimizers = pair("NAdam", [parameter(torch.ones(1), grad=1)])
    for _ in range(150):
        for optimizer in optimizers:
            optimizer.step()
        got, want = (next(iter(optimizer.state.values()))["mu_product"] for optimizer in optimizers)
        assert_same(got, want)
    assert got == 0


def test_asgd_averages_the_weights_after_t0(kernel):
    weight = parameter(torch.ones(2), grad=1)
    optimizer = goptim.ASGD([weight], lr=0.1, lambd=0, t0=0)
    for _ in range(4):
        optimizer.step()
    assert_close(optimizer.state[weight]["ax"], torch.full((2,), 0.7))  # the mean of 0.8, 0.7 and 0.6


@pytest.mark.parametrize(("rule", "options"), [("ASGD", {"t0": math.inf}), ("Rprop", {"step_sizes": (0, math.inf)})])
def test_an_infinite_bound_means_none(rule, options, kernel):
    optimizers = pair(rule, random_params(), **options)
    for optimizer in optimizers:
        train(optimizer, 3)
    assert_follows(*optimizers)


def test_rprop_remembers_the_unscaled_gradient_and_rests_after_a_change_of_sign(kernel):
    weight = parameter(torch.ones(2))
    optimizer = goptim.Rprop([weight], lr=0.1)
    for grad, scale in [([3.0, 3.0], 2.0**100), ([2.0, -2.0], 2.0**-100)]:
        weight.grad = torch.tensor(grad) * scale
        optimizer.step(div_scale=scale)
    assert_close(weight, torch.tensor([0.78, 0.9]))
    assert_close(optimizer.state[weight]["step_size"], torch.tensor([0.12, 0.05]))
    assert_same(optimizer.state[weight]["prev"], torch.tensor([2.0, 0.0]))
