"""Habits of hand-written optimizers, which a rule either follows or refuses by name."""

import pytest
import torch

import goptim
from support import assert_close, parameter, refused


def optimizer_of(update, defaults=(), **options):
    weight = parameter(torch.ones(3), 1)
    rule = type("Ported", (goptim.Optimizer,), {"update": staticmethod(update)})
    return weight, rule([weight], {"lr": 0.25, **dict(defaults)}, **options)


@pytest.mark.parametrize("augmented", [True, False])
def test_it_may_write_the_weights_data(augmented, kernel):
    def update(weight, grad, state, group, step):
        if augmented:
            weight.data -= group["lr"] * grad
        else:
            weight.data = weight - group["lr"] * grad
        return weight

    weight, optimizer = optimizer_of(update)
    optimizer.step()
    assert_close(weight, torch.full((3,), 0.75))


def test_looking_up_its_weight_is_an_error():
    frozen = set()
    weight, optimizer = optimizer_of(lambda weight, grad, *_: weight if weight in frozen else weight - grad)
    frozen.add(weight)
    with refused(optimizer, TypeError, "uses a tensor as a key.*by groups"):
        optimizer.step()


def test_reading_an_attribute_that_a_parameter_has_is_an_error(kernel):
    weight, optimizer = optimizer_of(lambda weight, grad, *_: weight - getattr(weight, "lr_scale", 0.5) * grad)
    optimizer.step()
    assert_close(weight, torch.full((3,), 0.5))
    weight.lr_scale = 0
    with refused(optimizer, TypeError, "attribute 'lr_scale'.*by groups"):
        optimizer.step()


def test_a_max_grad_norm_among_its_defaults_is_its_own(kernel):
    weight, optimizer = optimizer_of(
        lambda weight, grad, state, group, step: weight - grad.clamp(max=group["max_grad_norm"]),
        {"max_grad_norm": 0.125},
    )
    optimizer.step()
    assert_close(weight, torch.full((3,), 0.875))


@pytest.mark.parametrize("option", ["offload", "lazy"])
def test_it_may_read_what_its_constructor_sets_last(option, kernel):
    class Scaled(goptim.Optimizer):
        def __init__(self, params, **options):
            super().__init__(params, {}, **options)
            self.rate = 0.25

        def update(self, weight, grad, state, group, step):
            return weight - self.rate * grad

    weight = parameter(torch.ones(3), 1)
    Scaled([weight], **{option: True}).step()
    assert_close(weight, torch.full((3,), 0.75))


def test_a_groups_count_does_not_take_a_16_bit_default_dtype(kernel):
    optimizer = goptim.Lamb([parameter(torch.ones(3), 1)])
    torch.set_default_dtype(torch.bfloat16)
    try:
        for _ in range(260):
            optimizer.step()
    finally:
        torch.set_default_dtype(torch.float32)
    assert optimizer.param_groups[0]["step"].item() == 260
