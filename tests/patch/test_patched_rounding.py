"""`patch(rounding="stochastic")` makes an unedited 16-bit program learn, and adds nothing to it."""

from unittest import mock

import pytest
import torch
from patched import class_named, made, steps_taken

import goptim
from goptim._patch import deepspeed_ops
from support import assert_same, native, parameter

SIZE, STEPS, RATE = 4096, 100, 1e-3


def fit(name, between_steps=lambda optimizer: None):
    weight = parameter(torch.ones(SIZE, dtype=torch.bfloat16), 1.0)
    optimizer = made(class_named(name), [weight], lr=RATE, weight_decay=0)
    for _ in range(STEPS):
        optimizer.step()
        between_steps(optimizer)
    return weight.detach(), optimizer


def form_of(optimizer):
    checkpoint = optimizer.state_dict()
    states = [{key: value.dtype for key, value in state.items()} for state in checkpoint["state"].values()]
    return checkpoint.keys(), checkpoint["param_groups"], states, vars(optimizer).keys()


@pytest.mark.parametrize("name", ["torch.AdamW", "torch.SGD", "lion_pytorch.Lion"])
def test_small_updates_count(name):
    stuck, plain = fit(name)
    with goptim.patch():
        assert_same(fit(name)[0], stuck)
    with goptim.patch(rounding="stochastic"), steps_taken() as taken:
        weight, patched = fit(name)
    assert stuck.tolist() == [1] * SIZE
    assert taken.on_kernels == STEPS
    assert weight.float().mean() == pytest.approx(1 - STEPS * RATE, abs=0.003)
    assert weight.float().std() < 0.03  # noise that repeated itself would send some far and leave the others
    assert form_of(patched) == form_of(plain)


def test_explain_does_not_change_the_noise():
    with goptim.patch(rounding="stochastic"):
        assert_same(fit("torch.SGD", goptim.explain)[0], fit("torch.SGD")[0])


def adam(op, step, weight, grad, state):
    op.adam_update(0, step, RATE, 0.9, 0.999, 1e-8, 0, True, weight, grad, *state)


def lion(op, step, weight, grad, state):
    op.lion_update(0, step, RATE, 0.9, 0.99, 0, weight, grad, state[0])


@pytest.mark.parametrize(("cls", "update"), [(deepspeed_ops.CPUAdam, adam), (deepspeed_ops.CPULion, lion)])
@pytest.mark.parametrize(("rounding", "mean"), [("nearest", 1), ("stochastic", 1 - STEPS * RATE)])
def test_deepspeeds_ops(cls, update, rounding, mean):
    op, weight = cls(build=None), torch.ones(SIZE, dtype=torch.bfloat16)
    getattr(op, f"create_{op.name}")(0, RATE, 0.9, 0.999, 1e-8, 0, True, False)
    grad, state = torch.ones_like(weight), torch.zeros(2, SIZE)
    with goptim.patch(rounding=rounding), native(rows=STEPS):
        for step in range(1, STEPS + 1):
            update(op, step, weight, grad, state)
    assert weight.float().mean() == pytest.approx(mean, abs=0.003)
    assert weight.float().std() < 0.03


def test_deepspeeds_copy_of_float32_weights_is_the_nearest():
    op, weight, copy = deepspeed_ops.CPUAdam(build=None), torch.randn(SIZE), torch.empty(SIZE, dtype=torch.bfloat16)
    op.create_adam(0, RATE, 0.9, 0.999, 1e-8, 0, True, False)
    with goptim.patch(rounding="stochastic"), native(rows=1):
        numbers = (0, 1, RATE, 0.9, 0.999, 1e-8, 0, True)
        op.adam_update_scaled_copy(*numbers, weight, torch.ones(SIZE), *torch.zeros(2, SIZE), 1.0, copy)
    assert_same(copy, weight.bfloat16())


def test_a_number_that_the_kernels_refuse_goes_to_deepspeeds_own_op():
    real, tensors = mock.Mock(**{"lion_update.return_value": 0}), torch.ones(3, 4).unbind()
    op = deepspeed_ops.CPULion(build=lambda: real)
    with native(rows=0):
        assert op.lion_update(0, 1, RATE, 1.5, 0.99, 0, *tensors) == 0
    real.lion_update.assert_called_once_with(0, 1, RATE, 1.5, 0.99, 0, *tensors)
