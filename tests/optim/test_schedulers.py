"""Every scheduler of torch's drives goptim as it drives torch's optimizers."""

import functools

import pytest
import torch
from torch.optim import lr_scheduler as lr

import goptim
from support import assert_follows, assert_same, native, parameter, params_of, reference, snapshot, through_disk, train

pytestmark = pytest.mark.filterwarnings("error:.*(optimizer|scheduler).step")

STEPS = 8
SCHEDULERS = {
    "LambdaLR": lambda opt: lr.LambdaLR(opt, lambda step: step / 4),  # starts at a rate of 0
    "MultiplicativeLR": lambda opt: lr.MultiplicativeLR(opt, lambda step: 0.8),
    "StepLR": lambda opt: lr.StepLR(opt, 2),
    "MultiStepLR": lambda opt: lr.MultiStepLR(opt, [2, 5]),
    "ConstantLR": lr.ConstantLR,
    "LinearLR": lr.LinearLR,
    "ExponentialLR": lambda opt: lr.ExponentialLR(opt, 0.7),
    "PolynomialLR": lambda opt: lr.PolynomialLR(opt, 6, power=2),
    "CosineAnnealingLR": lambda opt: lr.CosineAnnealingLR(opt, 5),
    "CosineAnnealingWarmRestarts": lambda opt: lr.CosineAnnealingWarmRestarts(opt, 3),
    "CyclicLR": lambda opt: lr.CyclicLR(opt, 0.01, 0.1, step_size_up=2),  # this and the next also cycle beta1
    "OneCycleLR": lambda opt: lr.OneCycleLR(opt, 0.1, total_steps=STEPS + 1),
    "ReduceLROnPlateau": lambda opt: lr.ReduceLROnPlateau(opt, patience=1),
    "SequentialLR": lambda opt: lr.SequentialLR(opt, [lr.LinearLR(opt), lr.ExponentialLR(opt, 0.7)], [3]),
    "ChainedScheduler": lambda opt: lr.ChainedScheduler([lr.LinearLR(opt), lr.ExponentialLR(opt, 0.7)]),
    "SWALR": lambda opt: torch.optim.swa_utils.SWALR(opt, 0.01, anneal_epochs=4),
}


def start(build, name, rate=float):
    groups = [dict(params=[parameter(torch.linspace(-1, 1, size))], lr=rate(2 / size)) for size in (20, 70)]
    optimizer = build(groups, weight_decay=0.1)
    return optimizer, SCHEDULERS[name](optimizer)


def run(optimizer, scheduler, steps):
    metrics = [1.0] if isinstance(scheduler, lr.ReduceLROnPlateau) else []
    for step in steps:
        train(optimizer, 1, first=step)
        scheduler.step(*metrics)


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize(("rule", "rate"), [("AdamW", float), ("AdamW", torch.tensor), ("Adamax", float)])
def test_follows_torch(name, rule, rate):
    ours, theirs = start(getattr(goptim, rule), name, rate), start(functools.partial(reference, rule), name, rate)
    run(*theirs, range(STEPS))
    with native(rows=2 * STEPS):
        run(*ours, range(STEPS))
    assert_follows(ours[0], theirs[0])


@pytest.mark.parametrize("name", SCHEDULERS)
def test_resumes(name, kernel):
    whole, resumed = start(goptim.AdamW, name), start(goptim.AdamW, name)
    run(*whole, range(4))
    for weight, saved in zip(params_of(resumed[0]), params_of(whole[0]), strict=True):
        weight.data.copy_(saved)
    resumed[0].load_state_dict(through_disk(whole[0].state_dict()))
    resumed[1].load_state_dict(whole[1].state_dict())
    run(*whole, range(4, STEPS))
    run(*resumed, range(4, STEPS))
    assert_same(snapshot(resumed[0]), snapshot(whole[0]))
