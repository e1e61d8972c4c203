"""The summary's timers and samples change nothing that a program can see."""

import copy
import functools
import inspect
import pickle
import warnings

import numpy as np
import pytest
import torch
from summarised import fit, foreign, half_stuck, row, weights
from torch.utils._python_dispatch import TorchDispatchMode

import goptim
from support import parameter, require_module

pytestmark = pytest.mark.usefixtures("clock")


def test_the_timer_leaves_no_trace():
    cloudpickle = require_module("cloudpickle")
    scope = {"__name__": "__main__", "Base": torch.optim.Optimizer}
    exec("class Own(Base):\n    def step(self):\n        return 'stepped'", scope)
    optimizer = fit(scope["Own"](weights(), {}))
    assert row("__main__.Own")["calls"] == "4"
    saved = cloudpickle.dumps(optimizer)
    assert b"goptim" not in saved
    assert cloudpickle.loads(saved).step() == "stepped"


def test_a_compiled_step_of_another_package_stays_one_graph():
    optimizer, graphs = foreign()(weights()), []
    torch.compile(optimizer.step, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)()
    assert len(graphs) == 1
    assert optimizer.param_groups[0]["params"][0][0] < 1


@pytest.mark.parametrize("make", [foreign(), torch.optim.SGD])
@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
def test_params_in_an_iterator_are_left_for_the_step(make, rounding):
    optimizer, params = make(weights()), weights()
    optimizer.param_groups[0]["params"] = iter(params)
    with goptim.patch(rounding):
        optimizer.step()
    assert params[0].max() < 1


def jagged():
    values = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
    return parameter(values, values.clone())


@pytest.mark.parametrize(
    "spoil",
    [
        lambda optimizer: optimizer.param_groups[0]["params"].append(jagged()),
        lambda optimizer: optimizer.param_groups[0]["params"].append("no tensor"),
        lambda optimizer: optimizer.param_groups[0]["params"].append(weights(dtype=torch.bfloat16)[0] * 1),
        lambda optimizer: optimizer.param_groups.append({}),
        lambda optimizer: optimizer.param_groups.append(None),
        lambda optimizer: delattr(optimizer, "param_groups"),
        lambda optimizer: optimizer.state.update(lazy=torch.nn.UninitializedBuffer(), jagged=jagged()),
        lambda optimizer: optimizer.defaults.update(caution=np.ones(2), lr=torch.ones((), requires_grad=True)),
        lambda optimizer: setattr(optimizer, "defaults", None),
    ],
)
def test_no_sample_fails_a_step(spoil):
    optimizer = type("Adam", (torch.optim.Optimizer,), {"step": lambda self: None, "__module__": "other"})(
        weights(), {}
    )
    spoil(optimizer)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fit(optimizer)
    assert row("other.Adam")["calls"] == "4"


def test_a_rate_that_is_being_learned_is_read_without_a_warning(request):
    request.addfinalizer(functools.partial(torch.set_warn_always, torch.is_warn_always_enabled()))
    torch.set_warn_always(True)
    idle = type("Idle", (torch.optim.Optimizer,), {"step": lambda self: None, "__module__": "other"})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(idle(half_stuck(), {"lr": torch.ones((), requires_grad=True)}))
    assert not caught
    assert "did not move" in goptim.summary()


class Batches(list):
    def __call__(self, scale=1):
        return scale


@pytest.mark.parametrize("closure", [functools.partial(int, "1"), Batches([1, 2]), weights], ids=type)
def test_a_closure_behaves_as_the_programs_own(closure):
    def look(given):
        traits = given.__class__, isinstance(given, functools.partial), repr(given), given == closure, closure == given
        size = len(given) if isinstance(given, list) else hash(given)
        copies = type(pickle.loads(pickle.dumps(given))), type(copy.deepcopy(given))
        return traits, size, copies, inspect.isfunction(given) and inspect.signature(given)

    def step(self, closure):
        closure.seen = True
        return look(closure)

    assert type("Looking", (torch.optim.Optimizer,), {"step": step})(weights(), {}).step(closure) == look(closure)
    assert vars(closure).pop("seen")


@pytest.mark.parametrize("closure", [lambda: torch.ones(1), functools.partial(torch.ones, 1), Batches()], ids=type)
def test_a_step_may_compile_a_call_of_its_closure(closure):
    def step(self, closure):
        return torch.compile(lambda call: call() + torch.ones(1), backend="eager", fullgraph=True)(closure)

    assert type("Compiling", (torch.optim.Optimizer,), {"step": step})(weights(), {}).step(closure) == 2


def test_a_mode_sees_no_sampling():
    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **kwargs or {})

    seen, optimizer = [], foreign()(half_stuck())
    with Listing():
        optimizer.step()
    assert seen
    assert not [name for name in seen if "take" in name]


def test_a_freed_weight_is_not_sampled():
    params = half_stuck()
    optimizer = type("Idle", (torch.optim.Optimizer,), {"step": lambda self: None, "__module__": "other"})(params, {})
    params[0].untyped_storage().resize_(0)
    fit(optimizer)
    assert row("other.Idle")["calls"] == "4"
