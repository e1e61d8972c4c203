"""What `goptim.summary()` says, on a clock that moves only when a test moves it."""

import copy
import dataclasses
import doctest
import functools
import inspect
import itertools
import pickle
import re
import types
import warnings

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import goptim
from goptim._patch import guests, handle, summary, tally
from goptim._runtime import sizes
from support import Subclass, clones, native, parameter, random_params, require_module, train

COLUMNS = ("calls", "time", "share", "state")


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    now = types.SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(tally, "clock", lambda: now.seconds)
    monkeypatch.delenv("RANK", raising=False)
    tally.clear()
    with goptim.patch():
        yield now
    tally.clear()


def rows(name):
    header, *lines = goptim.summary().splitlines()
    edges = [len(f"goptim: {name}"), *(header.index(column) + len(column) for column in COLUMNS), None]
    cells = [
        [line[a:b].strip() for a, b in itertools.pairwise(edges)]
        for line in lines
        if line.startswith(f"goptim: {name}  ")
    ]
    return [dict(zip((*COLUMNS, "where"), row, strict=True)) for row in cells]


def row(name):
    (only,) = rows(name)
    return only


def fit(optimizer, steps=4):
    for _ in range(steps):
        optimizer.step()
    return optimizer


def weights(size=1000, dtype=torch.float32):
    return [parameter(torch.ones(size, dtype=dtype), 1)]


def foreign(name="Plain", module="other", clock=None, lr=1e-4, **defaults):
    """An optimizer class of another package, whose step takes a second."""

    def __init__(self, params):
        torch.optim.Optimizer.__init__(self, params, dict(lr=lr, **defaults))

    def step(self, closure=None):
        loss = closure() if closure else None
        for param in self.param_groups[0]["params"]:
            self.state[param]["history"] = [torch.zeros_like(param), {"more": torch.zeros_like(param)}]
            param.data.sub_(param.grad, alpha=lr)
        if clock:
            clock.seconds += 1
        return loss

    return type(name, (torch.optim.Optimizer,), {"__init__": __init__, "step": step, "__module__": module})


def test_the_docstrings_example():
    assert doctest.testmod(summary)[:2] == (0, 5)


def test_before_anything_ran():
    text = goptim.summary()
    assert text.startswith("goptim: No optimizer stepped")
    assert repr(text) == text


def test_a_patched_class_and_both_kinds_of_clipping():
    small, large = weights(10), weights(200_000)
    with native(rows=3):
        fit(torch.optim.AdamW(large), 3)
    for params in (small, small, large):
        torch.nn.utils.clip_grad_norm_(params, 1)
    isa = goptim.info().isa
    assert row("torch.optim.AdamW") == dict(calls="3", time="0.0 ms", share="", state="1.6 MB", where=isa)
    assert [(one["calls"], one["where"]) for one in rows("clipping")] == [("2", "small-gradient loop"), ("1", isa)]


@pytest.mark.parametrize("by_keyword", [False, True])
def test_time_and_share_leave_out_the_closure(clock, by_keyword):
    def closure():
        clock.seconds += 4
        return "loss"

    optimizer = foreign(clock=clock)(weights())
    for _ in range(5):
        assert (optimizer.step(closure=closure) if by_keyword else optimizer.step(closure)) == "loss"
    where = "left alone: goptim does not patch this class"
    assert row("other.Plain") == dict(calls="5", time="5.0 s", share="24%", state="8.0 kB", where=where)
    assert "Shares are of the 21.0 s from" in goptim.summary()


def test_classes_that_share_a_name_stay_apart():
    fit(torch.optim.AdamW(weights()), 2)
    fit(foreign("AdamW")(weights()), 3)
    fit(goptim.AdamW(weights(), state_dtype=torch.bfloat16), 4)
    found = [row(f"{package}.AdamW") for package in ("torch.optim", "other", "goptim")]
    assert [(one["calls"], one["state"]) for one in found] == [("2", "8.0 kB"), ("3", "8.0 kB"), ("4", "4.0 kB")]
    assert found[2]["where"] == goptim.info().isa


def test_state_is_the_most_that_lived_at_once():
    together = [fit(torch.optim.Adagrad(weights())) for _ in range(2)]
    together.clear()
    for _ in range(3):
        fit(torch.optim.Adagrad(weights()))
    assert (row("torch.optim.Adagrad")["calls"], row("torch.optim.Adagrad")["state"]) == ("20", "8.0 kB")


@pytest.mark.parametrize("hooked", [False, True])
def test_each_step_is_counted_once(hooked):
    class Calling(torch.optim.SGD):
        def step(self):
            super().step()

    class Ignoring(torch.optim.SGD):
        def step(self):
            pass

    @dataclasses.dataclass(init=False)
    class Unhashable(torch.optim.SGD):
        pass

    class Wrapping(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {})
            self.inner = torch.optim.Rprop(params)

        def step(self):
            self.inner.step()

    for kind in (Calling, Ignoring, Unhashable, Wrapping, torch.optim.SGD, goptim.SGD):
        optimizer = kind(weights())
        if hooked:
            optimizer.register_step_post_hook(lambda *_: None)
        fit(optimizer, 3)
    places = {entry.what.rpartition(".")[2]: entry.kernel or entry.reason for entry in tally.counts}
    isa = goptim.info().isa
    assert list(tally.counts.values()) == [3] * 6
    assert places == dict(
        Calling=isa, Ignoring="its own step does not call that of its parent class", Unhashable=isa, Rprop=isa, SGD=isa
    )
    assert "Wrapping" not in goptim.summary()


def test_an_optimizer_that_never_stepped():
    torch.optim.NAdam(weights())
    assert row("torch.optim.NAdam")["calls"] == "0"


def test_the_timer_leaves_no_trace():
    cloudpickle = require_module("cloudpickle")
    scope = {"__name__": "__main__", "Base": torch.optim.Optimizer}
    exec("class Own(Base):\n    def step(self):\n        return 'stepped'", scope)
    optimizer = fit(scope["Own"](weights(), {}))
    assert row("__main__.Own")["calls"] == "4"
    saved = cloudpickle.dumps(optimizer)
    assert b"goptim" not in saved
    assert cloudpickle.loads(saved).step() == "stepped"


def test_counting_follows_the_patch():
    for one in list(handle._handles):
        one.remove()
    optimizer = fit(foreign()(weights()))
    with goptim.patch():
        fit(optimizer, 2)
    fit(optimizer)
    assert row("other.Plain")["calls"] == "2"


def test_a_compiled_step_of_another_package_stays_one_graph():
    optimizer, graphs = foreign()(weights()), []
    torch.compile(optimizer.step, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)()
    assert len(graphs) == 1
    assert optimizer.param_groups[0]["params"][0][0] < 1


@pytest.mark.parametrize(
    ("module", "name", "defaults", "line"),
    [
        (
            "bitsandbytes.optim",
            "PagedAdamW8bit",
            dict(betas=(0.9, 0.95)),
            "AdamW(params, lr=0.0001, betas=(0.9, 0.95), state_dtype=torch.int8)",
        ),
        ("bitsandbytes.optim", "Adam32bit", dict(weight_decay=0.1), "AdamW(params, lr=0.0001, weight_decay=0.1)"),
        ("bitsandbytes.optim", "SGD", dict(betas=(0.9, 0)), "SGD(params, lr=0.0001, momentum=0.9, dampening=0)"),
        (
            "torchao.optim",
            "_AdamW",
            dict(eps=torch.tensor(1e-6), amsgrad=True),
            "AdamW(params, lr=0.0001, eps=1e-06, amsgrad=True)",
        ),
        ("optimi", "Adam", dict(beta1=0.9, beta2=0.99), "Adam(params, lr=0.0001, betas=(0.9, 0.99))"),
        ("mine", "Lion", dict(eps=1), "Lion(params, lr=0.0001)"),
        ("bitsandbytes.optim", "SGD8bit", dict(betas=(0.9, 0)), "SGD(params, lr=0.0001, momentum=0.9, dampening=0)"),
        (
            "optimi",
            "Adam",
            dict(weight_decay=np.float64(0.1), decouple_wd=True),
            "AdamW(params, lr=0.0001, weight_decay=0.1)",
        ),
        ("optimi", "SGD", dict(weight_decay=0.1, decouple_wd=True), None),
        ("timm.optim", "Lion", dict(maximize=True), None),
        ("timm.optim", "AdamWLegacy", dict(caution=True), None),
        ("timm.optim", "Adafactor", {}, None),
        ("mine", "Lamb", {}, None),
        ("mine", "Adam", dict(weight_decay=np.array([0.1, 0.2])), None),
        ("mine", "Shampoo", {}, None),
    ],
)
def test_the_line_that_would_replace_it(module, name, defaults, line):
    fit(foreign(name, module, **defaults)(weights()))
    assert re.findall(r"goptim\.(\w+\(params.*)", goptim.summary()) == ([line] if line else [])
    assert ("If it is the usual" in goptim.summary()) == ((module, name) == ("mine", "Lion"))
    if line:
        assert eval(f"goptim.{line}", {"goptim": goptim, "torch": torch, "params": weights()}).defaults["lr"] == 1e-4


def test_the_line_for_lion_takes_the_same_steps():
    theirs = require_module("lion_pytorch").Lion(weights(), lr=0.01, betas=(0.8, 0.9), weight_decay=0.5)
    theirs.update_fn = functools.partial(theirs.update_fn)  # or the patch would take its steps
    fit(theirs)
    (line,) = re.findall(r"lion_pytorch.Lion was left alone. Its replacement is (.*)", goptim.summary())
    ours = fit(eval(line, {"goptim": goptim, "params": weights()}))
    torch.testing.assert_close(*(one.param_groups[0]["params"] for one in (ours, theirs)))


@pytest.mark.parametrize(
    ("module", "name", "options"),
    [
        ("timm.optim", "RAdamLegacy", dict(weight_decay=0.5)),
        ("timm.optim", "AdamWLegacy", dict(maximize=True)),
        ("timm.optim", "Lamb", dict(bias_correction=False, max_grad_norm=None, caution=True, decoupled_decay=True)),
        ("timm.optim", "Lars", dict(momentum=0.9, weight_decay=0.1, trust_coeff=0.1, trust_clip=True)),
        ("timm.optim", "RMSpropTF", dict(momentum=0.9, lr_in_momentum=False, weight_decay=0.1, decoupled_decay=True)),
        ("transformers.optimization", "Adafactor", dict(relative_step=False, scale_parameter=False, beta1=0.5)),
        ("lion_pytorch", "Lion", dict(weight_decay=0.1, decoupled_weight_decay=True)),
    ],
)
def test_the_line_keeps_the_rule(module, name, options):
    for one in list(handle._handles):
        one.remove()
    params = random_params()
    twins = clones(params)
    theirs = getattr(require_module(module), name)(params, lr=0.01, **options)
    (line,) = re.findall("Its replacement is (.*)", str(goptim.explain(theirs)))
    for optimizer in (theirs, eval(line, {"goptim": goptim, "params": twins})):
        train(optimizer, 8)
    torch.testing.assert_close(twins, params)


def test_no_line_replaces_a_formula_that_the_probe_found_to_differ(monkeypatch):
    optimizer = require_module("lion_pytorch").Lion(weights())
    monkeypatch.setitem(
        guests.PATCHED, type(optimizer), guests.PATCHED[type(optimizer)]._replace(doubt=lambda *_: "it differs")
    )
    fit(optimizer)
    monkeypatch.undo()
    assert row("lion_pytorch.Lion")["where"] == "left alone: it differs"
    assert "replacement" not in goptim.summary()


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


def test_a_closure_is_timed_through_an_optimizer_that_passes_it_on(clock):
    def closure():
        clock.seconds += 4

    inner = foreign(clock=clock)(weights())
    outer = type("Outer", (torch.optim.Optimizer,), {"step": lambda self, closure: inner.step(closure)})
    outer(weights(), {}).step(closure)
    assert row("other.Plain")["time"] == "1.0 s"


def half_stuck():
    """A step of 0.001 is lost on the first 7,500, and moves the next 2,500. The rest have no gradient."""
    values = torch.cat([torch.ones(7500), torch.zeros(2500), torch.ones(10_000)]).bfloat16()
    return [parameter(values, (torch.arange(20_000) < 10_000).bfloat16())]


@pytest.mark.parametrize(
    ("make", "cure"),
    [
        (lambda params: torch.optim.SGD(params, lr=1e-3), "Use --rounding stochastic"),
        (lambda params: goptim.SGD(params, lr=1e-3, rounding="nearest"), 'Its default, rounding="auto"'),
        (foreign(lr=1e-3), "Unless it compensates"),
    ],
)
def test_lost_updates_are_measured(make, cure):
    fit(make(half_stuck()))
    (note,) = (line for line in goptim.summary().splitlines() if "16-bit" in line)
    assert ": 75% of a sample" in note
    assert cure in note


def test_nothing_is_said_where_no_update_is_lost():
    fit(torch.optim.SGD(half_stuck(), lr=0))
    fit(torch.optim.Adam(half_stuck(), lr=0.1))
    fit(torch.optim.Adamax(weights(), lr=1e-12))
    fit(goptim.SGD(half_stuck(), lr=1e-3))
    fit(goptim.Adam(half_stuck(), rounding="compensated"))
    with goptim.patch(rounding="stochastic"):
        fit(torch.optim.RAdam(half_stuck()))
    assert "16-bit" not in goptim.summary()


@pytest.mark.parametrize(("rows_used", "other_seconds", "advised"), [(50, 1, True), (5000, 1, False), (50, 30, False)])
def test_a_dense_embedding_that_dominates(clock, rows_used, other_seconds, advised):
    table = torch.nn.Embedding(5000, 8)
    table(torch.arange(rows_used)).sum().backward()
    optimizer = foreign(clock=clock)([table.weight, *weights()])
    for _ in range(4):
        clock.seconds += other_seconds
        optimizer.step()
    assert bool(re.search(r"5,000 x 8\), where 1% of the sampled rows .* sparse=True", goptim.summary())) == advised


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


@pytest.mark.parametrize(
    "make", [foreign(), lambda params: torch.optim.SGD([parameter(params[0].as_subclass(Subclass), 1)])]
)
def test_a_rounding_that_does_nothing_warns_once(make):
    with goptim.patch(rounding="stochastic"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(make(weights()))
        fit(torch.optim.Adam(weights(dtype=torch.bfloat16)))
        assert not caught
        fit(make(weights(dtype=torch.bfloat16)))
    (warning,) = caught
    assert "stochastic rounding did nothing" in str(warning.message)


@pytest.mark.parametrize("make", [foreign(), torch.optim.SGD])
def test_a_compiled_step_warns_of_the_rounding_and_stays_one_graph(make):
    optimizer, graphs = make(weights(dtype=torch.bfloat16)), []
    step = torch.compile(lambda: optimizer.step(), backend=lambda graph, _: graphs.append(graph) or graph)
    with goptim.patch(rounding="stochastic"), pytest.warns(UserWarning, match="did nothing .* torch.compile traced"):
        step()
    assert len(graphs) == 1


def test_the_rounding_holds_while_its_handle_does():
    def moved():
        return fit(torch.optim.SGD(weights(dtype=torch.bfloat16), lr=1e-3)).param_groups[0]["params"][0].min() < 1

    with goptim.patch(rounding="stochastic"), goptim.patch():
        assert moved()
    assert not moved()
    with pytest.raises(ValueError, match="Invalid rounding: 'compensated'"):
        goptim.patch(rounding="compensated")


def test_sizes():
    shared, loop = torch.zeros(10), []
    loop.append(loop)
    assert sizes.bytes_of({"a": [shared, shared], "b": torch.eye(3).to_sparse(), "c": loop, "d": 5}) == 40 + 60
    assert [sizes.in_words(n) for n in (0, 999, 1000, 999_999, 655_360_000)] == [
        "0 B",
        "999 B",
        "1.0 kB",
        "1.0 MB",
        "655 MB",
    ]
