"""Lamb, Lars and RMSpropTF, against timm's classes."""

import inspect
import math
import pickle
import subprocess
import sys

import pytest
import torch

import goptim
from support import (
    assert_close,
    assert_follows,
    assert_same,
    clones,
    parameter,
    params_of,
    random_params,
    refused,
    require_module,
    snapshot,
    through_disk,
    train,
)

pytestmark = pytest.mark.integration

CORRECTED = dict(weight_decay=0.2, decoupled_decay=True, corrected_weight_decay=True)
VARIANTS = {
    "Lamb": [
        {},
        dict(max_grad_norm=None, bias_correction=False, grad_averaging=False, betas=(0.8, 0.9), eps=1e-3),
        dict(max_grad_norm=1e-4, trust_clip=True, caution=True),
        dict(max_grad_norm=1e4, weight_decay=0),
        dict(weight_decay=0, always_adapt=True),
        dict(weight_decay=0.2, decoupled_decay=True),
        CORRECTED,
    ],
    "Lars": [
        {},
        dict(momentum=0.9, dampening=0.3, weight_decay=0.1, trust_coeff=0.5),
        dict(momentum=0.9, nesterov=True, always_adapt=True, eps=0.1),
        dict(momentum=0.5),
        dict(weight_decay=0.1, trust_clip=True, trust_coeff=0.02),
    ],
    "RMSpropTF": [
        {},
        dict(momentum=0.9, weight_decay=0.1, eps=1e-3, caution=True),
        dict(momentum=0.9, centered=True, lr_in_momentum=False, caution=True, alpha=0.7),
        dict(centered=True, caution=True, weight_decay=0.2, decoupled_decay=True),
        dict(momentum=0.5, **CORRECTED),
    ],
}
every_rule = pytest.mark.parametrize("name", VARIANTS)
every_variant = pytest.mark.parametrize(
    ("name", "options"), [(name, options) for name in VARIANTS for options in VARIANTS[name]], ids=str
)


def timms(name):
    return getattr(require_module("timm.optim"), name)


def pair(name, dtype=torch.float32, **options):
    """Two groups each, with a weight of zeros."""
    params = [*random_params(dtype), parameter(torch.zeros(5, dtype=dtype))]

    def build(cls):
        own = clones(params)
        return cls([{"params": own[:2], "lr": 0.01}, {"params": own[2:]}], lr=0.03, **options)

    return build(getattr(goptim, name)), build(timms(name))


def train_scheduled(optimizers, steps, first=0):
    for optimizer in optimizers:
        for seed in range(first, first + steps):
            train(optimizer, 1, seed)
            for group in optimizer.param_groups:
                group["lr"] *= 0.8


def assert_alike(ours, theirs):
    assert_follows(ours, theirs)
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]


@every_rule
def test_the_arguments_and_defaults_are_timms(name):
    def listed(cls):
        return [(one.name, one.default) for one in inspect.signature(cls).parameters.values()]

    theirs = listed(timms(name))
    assert listed(getattr(goptim, name))[: len(theirs)] == theirs
    assert issubclass(getattr(goptim, name), goptim.Optimizer)


@every_variant
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_it_follows_timm(name, options, dtype, kernel):
    optimizers = pair(name, dtype, **options)
    train_scheduled(optimizers, 6)
    assert_alike(*optimizers)


@every_variant
def test_checkpoints_swap_both_ways(name, options, kernel):
    ours, theirs = pair(name, **options)
    train_scheduled([ours, theirs], 2)
    resumed = []
    for source, cls in ((theirs, type(ours)), (ours, type(theirs))):
        groups = [{"params": clones(group["params"])} for group in source.param_groups]
        resumed.append(cls(groups, max_grad_norm=options.get("max_grad_norm", 1.0)) if name == "Lamb" else cls(groups))
        resumed[-1].load_state_dict(through_disk(source.state_dict()))
    train_scheduled([theirs, *resumed], 3, first=2)
    for optimizer in resumed:
        assert_alike(optimizer, theirs)


@pytest.mark.parametrize("name", ["Lamb", "RMSpropTF"])
def test_an_older_timms_checkpoint_loads(name, kernel):
    ours, theirs = pair(name)
    train_scheduled([theirs], 2)
    checkpoint = through_disk(theirs.state_dict())
    for holder in (*checkpoint["param_groups"], *checkpoint["state"].values()):
        for key in ("caution", "corrected_weight_decay", "max_lr_snapshot", "foreach"):
            holder.pop(key, None)
        if "step" in holder:
            holder["step"] = int(holder["step"])
    ours.load_state_dict(checkpoint)
    for param, source in zip(params_of(ours), params_of(theirs), strict=True):
        param.data.copy_(source)
    train_scheduled([ours, theirs], 2, first=2)
    assert_alike(ours, theirs)


def test_lambs_group_counts_a_step_in_which_it_has_no_gradient(kernel):
    optimizers = pair("Lamb")
    for optimizer in optimizers:
        params_of(optimizer)[-1].grad = torch.ones(5)
        optimizer.step()
    train_scheduled(optimizers, 1)
    assert_alike(*optimizers)


def test_lambs_limit_is_that_of_its_defaults(kernel):
    ours, theirs = pair("Lamb")
    ours.max_grad_norm = theirs.defaults["max_grad_norm"] = 0.25
    ours = pickle.loads(pickle.dumps(ours))
    for optimizer in (ours, theirs):
        optimizer.param_groups[0]["max_grad_norm"] = 100.0
    train_scheduled([ours, theirs], 2)
    assert_alike(ours, theirs)
    assert_close(ours.grad_norm, torch.nn.utils.get_total_norm([param.grad for param in params_of(ours)]))
    with pytest.raises(ValueError, match="max_grad_norm"):
        goptim.step_in_backward(ours)


def test_lamb_skips_a_step_whose_norm_is_not_finite():
    optimizer = goptim.Lamb([parameter(torch.ones(3), math.inf)])
    before = snapshot(optimizer)
    with pytest.warns(RuntimeWarning, match="skipped"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize(
    ("name", "options"), [("Lamb", {}), ("Lars", VARIANTS["Lars"][1]), ("RMSpropTF", dict(momentum=0.9))], ids=str
)
def test_8_bit_state_stays_near_timms_run(name, options, kernel):
    start = random_params(shapes=[(64, 128)])
    ours = getattr(goptim, name)(clones(start), lr=0.01, state_dtype=torch.int8, **options)
    theirs = timms(name)(clones(start), lr=0.01, **options)
    for optimizer in (ours, theirs):
        train(optimizer, 10)
    (got,), (wanted,) = params_of(ours), params_of(theirs)
    assert torch.int8 in {value.dtype for value in ours.state[got].values()}
    assert (got - wanted).norm() < 0.1 * (wanted - start[0]).norm()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Lamb", dict(lr=-1)),
        ("Lamb", dict(betas=(0.9, 1.0))),
        ("Lamb", dict(max_grad_norm=0)),
        ("Lamb", dict(lr=0, corrected_weight_decay=True)),
        ("Lamb", dict(offload=True)),
        ("Lars", dict(nesterov=True)),
        ("Lars", dict(weight_decay=0.1, lazy=True)),
        ("RMSpropTF", dict(alpha=-0.1)),
        ("RMSpropTF", dict(lr=torch.ones(2))),
    ],
    ids=str,
)
def test_a_bad_argument_is_refused(name, options):
    with pytest.raises(ValueError, match=f"(?i){[*options][-1]}"):
        getattr(goptim, name)(random_params(), **options)


@every_rule
def test_a_sparse_gradient_is_refused(name):
    optimizer = getattr(goptim, name)([parameter(torch.ones(3, 2), torch.ones(3, 2).to_sparse(1))])
    with refused(optimizer, RuntimeError, "does not support sparse gradients"):
        optimizer.step()


def test_the_descriptions_define_no_optimizer():
    code = """
import torch
before = torch.optim.Optimizer.__subclasses__()
from goptim._rules import lamb, lars, rmsprop_tf
assert torch.optim.Optimizer.__subclasses__() == before
"""
    subprocess.run([sys.executable, "-c", code], check=True)
