"""A tracer sees nothing of a native call, so it is refused rather than given a graph that leaves the call out."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import goptim
from support import counting, parameter, refused, train

TRACERS = {"make_fx": make_fx, "pre-dispatch": lambda function: make_fx(function, pre_dispatch=True)}
if hasattr(torch.jit, "trace"):  # older versions of torch
    TRACERS["jit"] = lambda function: lambda values: torch.jit.trace(function, values)


@pytest.fixture(params=TRACERS)
def trace(request):
    return lambda function: TRACERS[request.param](function)(torch.ones(3))


@pytest.mark.parametrize("max_grad_norm", [None, 1])
@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_step(trace, steps_before, max_grad_norm):
    weight = parameter(torch.ones(3), 1).requires_grad_(False)  # or torch.jit.trace objects first
    optimizer = goptim.AdamW([weight], max_grad_norm=max_grad_norm)
    train(optimizer, steps_before)
    culprit = "max_grad_norm" if max_grad_norm else "step"
    with refused(optimizer, RuntimeError, f"{culprit} cannot be traced"):
        trace(lambda _: optimizer.step())


@pytest.mark.parametrize("trace", ["make_fx", "pre-dispatch"], indirect=True)
def test_a_step_in_backward(trace):
    weight = parameter(torch.ones(3))
    optimizer = goptim.AdamW([weight])
    goptim.step_in_backward(optimizer)
    weight.sum().backward()
    loss = weight.sum()
    with refused(optimizer, RuntimeError, "cannot be traced"):
        trace(lambda _: loss.backward())


def test_a_functional_step(trace):
    tensors = torch.zeros(3), torch.zeros(3), torch.tensor(0.0)
    with pytest.raises(RuntimeError, match="cannot be traced"):
        trace(lambda grad: goptim.functional.adamax_update(grad, *tensors, lr=0.1))


def test_a_draw(trace):
    with pytest.raises(RuntimeError, match="cannot be traced"):
        trace(lambda inputs: inputs + goptim.random.normal(3, seed=0))


@pytest.mark.filterwarnings("ignore:goptim steps")
def test_fake_weights_take_torchs_path_as_memory_estimators_need():
    with FakeTensorMode(), counting() as count:
        weight = parameter(torch.ones(3), 1)
        optimizer = goptim.AdamW([weight])
        optimizer.step()
        optimizer.step()
    assert (count.rows, count.by_torch) == (0, 2)
    assert optimizer.state[weight]["exp_avg"].shape == (3,)
