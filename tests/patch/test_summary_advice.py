"""The advice below the summary's table, and the rounding that it may name."""

import dataclasses
import functools
import re
import warnings

import numpy as np
import pytest
import torch
from summarised import fit, foreign, half_stuck, row, weights

import goptim
from goptim._patch import guests, handle
from support import Subclass, clones, parameter, random_params, require_module, train

pytestmark = pytest.mark.usefixtures("clock")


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
        ("bitsandbytes.optim", "SGD", dict(betas=(0.9, 0)), "SGD(params, lr=0.0001, momentum=0.9)"),
        (
            "torchao.optim",
            "_AdamW",
            dict(eps=torch.tensor(1e-6), amsgrad=True),
            "AdamW(params, lr=0.0001, eps=1e-06, amsgrad=True)",
        ),
        ("optimi", "Adam", dict(beta1=0.9, beta2=0.99), "Adam(params, lr=0.0001, betas=(0.9, 0.99))"),
        ("mine", "Lion", dict(eps=1), "Lion(params, lr=0.0001)"),
        ("bitsandbytes.optim", "SGD8bit", dict(betas=(0.9, 0)), "SGD(params, lr=0.0001, momentum=0.9)"),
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
        ("bitsandbytes.optim", "SGD", dict(momentum=0.9, dampening=0.5, weight_decay=0.1)),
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
    doubted = dataclasses.replace(guests.PATCHED[type(optimizer)], doubt=lambda *_: "it differs")
    monkeypatch.setitem(guests.PATCHED, type(optimizer), doubted)
    fit(optimizer)
    monkeypatch.undo()
    assert row("lion_pytorch.Lion")["where"] == "left alone: it differs"
    assert "replacement" not in goptim.summary()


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


@pytest.mark.filterwarnings("ignore:goptim steps LBFGS")
@pytest.mark.parametrize("rule", [goptim.LBFGS, torch.optim.LBFGS])
def test_lbfgs_is_advised_no_rounding_since_it_has_none(rule):
    rule(half_stuck(), lr=1e-3, max_iter=1).step(lambda: torch.ones(()))
    (note,) = (line for line in goptim.summary().splitlines() if "16-bit" in line)
    assert note.endswith("Those updates are lost to rounding. Keep the weights of LBFGS in float32.")


def test_nothing_is_said_where_no_update_is_lost():
    fit(torch.optim.SGD(half_stuck(), lr=0))
    fit(torch.optim.NAdam(half_stuck(), lr=torch.tensor(0.0)))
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
