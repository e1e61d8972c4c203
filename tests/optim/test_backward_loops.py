"""`step_in_backward` in loops that do something unexpected around it."""

import contextlib
import gc
import sys
import warnings
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import goptim
from support import assert_same, native, parameter, snapshot

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning", "error:step_in_backward")


def stepping(model):
    optimizer = goptim.AdamW(model.parameters())
    return optimizer, goptim.step_in_backward(optimizer)


def backward(model):
    model(torch.ones(4, dtype=next(model.parameters()).dtype)).sum().backward()


def test_several_passes_between_two_steps_warn_once():
    model = torch.nn.Linear(4, 4)
    optimizer, _ = stepping(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for passes, warned in [(1, 0), (1, 0), (4, 1), (4, 1)]:
            for _ in range(passes):
                backward(model)
            optimizer.step()
            assert len(caught) == warned
    assert "several backward passes" in str(caught[0].message)


def test_passes_that_are_paused_or_reach_other_parameters_do_not_warn(kernel):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    optimizer, handle = stepping(model)
    with handle.paused():
        backward(model)
    for layer in model:
        backward(layer)
    optimizer.step()
    assert [state["step"] for state in optimizer.state.values()] == [1] * 4


@pytest.fixture
def swapping():
    torch.__future__.set_swap_module_params_on_conversion(True)
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)


CHANGES = {
    "load": lambda model: model.load_state_dict(model.state_dict()),
    "cast": lambda model: model.double(),
    "both": lambda model: model.double().load_state_dict({key: 2 * value for key, value in model.state_dict().items()}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_it_keeps_stepping_after_tensors_are_swapped(change, swapping):
    model, twin = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    twin.load_state_dict(model.state_dict())
    (optimizer, handle), usual = stepping(model), goptim.AdamW(twin.parameters())
    for _ in range(2):
        for each in (model, twin):
            CHANGES[change](each)
        with native(rows=2):
            backward(model)
        backward(twin)
        usual.step()
        usual.zero_grad()
    assert_same(snapshot(optimizer), snapshot(usual))
    handle.remove()
    CHANGES[change](model)
    with native(rows=0):
        backward(model)


def test_step_restores_a_hook_that_was_swapped_into_a_tensor_that_lives_on():
    weight, other = parameter(torch.ones(2)), parameter(torch.zeros(2))
    optimizer = goptim.AdamW([weight])
    goptim.step_in_backward(optimizer)
    torch.utils.swap_tensors(weight, other)
    optimizer.step()
    with native(rows=1):
        weight.sum().backward()


def test_a_swapped_model_is_still_collected(swapping):
    model = torch.nn.Linear(4, 4)
    optimizer = weakref.ref(stepping(model)[0])
    backward(model.double())
    del model
    gc.collect()
    assert optimizer() is None


@pytest.mark.parametrize("nested", [(True, False), (False, True), (True, True)], ids=str)
def test_a_second_gradient_is_refused_wherever_the_passes_nest(nested):
    layer = torch.nn.Linear(4, 4)
    stepping(layer)
    hidden = torch.ones(4, requires_grad=True)
    for reentrant in nested:
        hidden = checkpoint(layer.bias.add, hidden, use_reentrant=True) if reentrant else layer.bias + hidden
    with pytest.raises(RuntimeError, match="second gradient"):
        hidden.sum().backward()
    with native(rows=2):
        backward(layer)


@pytest.mark.parametrize("fails", [False, True])
def test_the_next_pass_is_not_taken_for_a_nested_one(fails):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    stepping(model)
    kept = []
    for _ in range(3):
        hidden = inputs = torch.ones(4, requires_grad=True)
        inputs.register_hook(lambda grad: grad * (1 / (not fails)))
        for layer in model:
            hidden = checkpoint(layer, hidden, use_reentrant=True)
        with native(rows=4), pytest.raises(ZeroDivisionError) if fails else contextlib.nullcontext() as error:
            hidden.sum().backward()
        kept.append((hidden, error))


def test_the_work_is_linear_in_the_number_of_groups():
    def lines_run(groups):
        params = [parameter(torch.ones(1)) for _ in range(groups)]
        goptim.step_in_backward(goptim.AdamW([{"params": [param]} for param in params]))
        sum(params).backward()
        loss, events, tracer = sum(params), [], sys.gettrace()

        def trace(frame, event, argument):
            events.append(event)
            return trace

        sys.settrace(trace)
        try:
            loss.backward()
        finally:
            sys.settrace(tracer)
        return len(events)

    with native():
        assert 3 < lines_run(200) / lines_run(50) < 4.2
