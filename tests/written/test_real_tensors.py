"""A rule that cannot be recorded, or a weight that no kernel takes, runs the same function on real tensors."""

import contextlib
import math
import re
import warnings

import pytest
import torch
from written_rules import MyAdamW, Standardised, assert_step_follows_eager, written

import goptim
from goptim import Slot
from support import (
    Subclass,
    assert_close,
    assert_follows,
    assert_same,
    clones,
    counting,
    parameter,
    params_of,
    random_params,
    refused,
    set_grads,
    train,
)

pytestmark = pytest.mark.filterwarnings("ignore:goptim steps")
MATRICES = [(3, 3), (4, 4)]


def caught(grad):
    with contextlib.suppress(Exception):
        return grad.tanh()
    return grad


@pytest.mark.parametrize(
    ("direction", "named"),
    [
        (lambda grad: torch.tanh(grad), "torch.tanh"),
        (lambda grad: grad.exp(), "torch.Tensor.exp"),
        (lambda grad: grad @ grad, "matmul"),
        (lambda grad: grad.T, "torch.Tensor.T "),
        (lambda grad: grad[0], "__getitem__"),
        (lambda grad: torch.stack([grad, grad]).sum(0), "torch.stack"),
        (lambda grad: grad.mean(dim=1, keepdim=True), "mean .* for these arguments"),
        (lambda grad: grad.max(0).values, "max .* for these arguments"),
        (lambda grad: grad.abs() ** 0.3, "pow .* for these arguments"),
        (lambda grad: torch.div(grad, 2, rounding_mode="floor"), "div .* for these arguments"),
        (lambda grad: torch.mul(grad, 2, out=grad), "mul .* for these arguments"),
        (lambda grad: grad.half(), "half"),
        (lambda grad: grad * torch.arange(len(grad)), "a tensor other than its arguments"),
        (lambda grad: grad if grad.sum() > 0 else -grad, "Python `if`.*torch.where"),
        (lambda grad: grad / max(grad.norm(), 1.0), "Python `if`.*torch.where"),
        (lambda grad: grad / math.sqrt(grad.norm()), "as a Python number"),
        (lambda grad: grad / grad.norm().item(), "as a Python number"),
    ],
)
def test_one_warning_names_what_has_no_kernel_and_its_line(direction, named):
    def update(weight, grad, state, group, step):
        return weight - state["slot"].add_(direction(grad)) / step

    optimizer = written(update, {"slot": Slot()})(random_params(torch.float64, shapes=MATRICES), {})
    with warnings.catch_warnings(record=True) as given, counting() as count:
        warnings.simplefilter("always")
        for seed in range(2):
            set_grads(params_of(optimizer), seed)
            assert_step_follows_eager(optimizer)
    (warning,) = given
    assert f"test_real_tensors.py, line {direction.__code__.co_firstlineno})" in str(warning.message)
    assert (count.rows, count.by_torch) == (0, 4)
    for route in goptim.explain(optimizer):
        assert route.backend == "torch"
        assert re.search(named, route.reason)


def test_a_rule_that_catches_exceptions_still_gets_real_tensors():
    weight = parameter(torch.zeros(2), 1.0)
    written(lambda weight, grad, *_: caught(grad))([weight], {}).step()
    assert_close(weight, torch.ones(2).tanh())


def test_it_gets_the_scaled_gradient_and_keeps_small_updates_and_never_writes_the_callers():
    def update(weight, grad, state, *_):
        state["last"] = weight
        return weight - grad.tanh_()

    weights = [parameter(torch.ones(2000, dtype=dtype), 0.5) for dtype in (torch.bfloat16, torch.float32)]
    optimizer = written(update, {"last": Slot(start=None)})(weights, {})
    for _ in range(100):
        optimizer.step(div_scale=500)
    optimizer.step()
    for weight in weights:
        assert optimizer.state[weight]["last"].mean().item() == pytest.approx(0.9, abs=0.003)
        assert_same(weight.grad, torch.full_like(weight, 0.5))


@pytest.mark.parametrize("steps_before", [0, 1])
def test_an_error_on_a_later_parameter_changes_nothing(steps_before):
    def update(weight, grad, state, group, step):
        state["slot"].add_(grad)
        weight.add_(grad.tanh() if group["odd"] else grad)
        if group["odd"] and step > steps_before and len(weight) == 4:
            raise ArithmeticError("the last one")
        return weight

    groups = [{"params": random_params(shapes=MATRICES), "odd": odd} for odd in (False, True)]
    optimizer = written(update, {"slot": Slot()})(groups, {})
    train(optimizer, steps_before)
    with refused(optimizer, ArithmeticError, "the last one"):
        train(optimizer, 1)


def test_what_torch_refuses_gets_torchs_error():
    optimizer = written(lambda weight, grad, *_: weight * (1 - (grad > 0)))(random_params(), {})
    with refused(optimizer, RuntimeError, "bool tensor"):
        train(optimizer, 1)


def test_an_option_that_needs_the_kernels_is_an_error():
    rule = written(lambda weight, grad, *_: weight - grad.tanh(), {"slot": Slot()})
    optimizer = rule(random_params(shapes=[(64, 128)]), {}, state_dtype=torch.int8)
    with refused(optimizer, RuntimeError, "state_dtype=torch.int8 needs goptim's kernels.*tanh"):
        train(optimizer, 1)
    with pytest.raises(ValueError, match="offload=True .*tanh"):
        rule(random_params(), {}, offload=True)


@pytest.mark.parametrize("rule", [MyAdamW, Standardised, goptim.Lamb, goptim.Lars, goptim.RMSpropTF])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_a_weight_that_no_kernel_takes_follows_the_kernels(rule, dtype):
    params = random_params(dtype)
    options = dict(max_grad_norm=2.0, weight_decay=0.1) | ({"momentum": 0.9} if rule is goptim.Lars else {})
    odd = rule([parameter(param.detach().clone().as_subclass(Subclass)) for param in params], **options)
    plain = rule(clones(params), **options)
    with counting() as count:
        for optimizer in (odd, plain):
            train(optimizer, 3)
    assert count.rows == count.by_torch == 3 * len(params)
    assert_follows(odd, plain)


def test_a_tensor_that_was_kept_from_another_call_is_an_error():
    kept = []
    optimizer = written(lambda weight, grad, *_: kept.append(grad) or weight - kept[0])(random_params(), {})
    train(optimizer, 1)
    with refused(optimizer, RuntimeError, "keep it in a slot"):
        optimizer.step()
