"""ZeroRedundancyOptimizer, on two gloo ranks."""

import functools

import pytest
import torch
import torch.distributed as dist
from ranks import FIRST_HALF, SECOND_HALF, assert_follows_torch, two_ranks, zero_redundant
from regression import fit, weights

import goptim
from support import assert_same, clones, native, params_of, random_params, refused, require_module, through_disk, train

pytestmark = pytest.mark.integration
LARGE = [(70, 70), (64, 80)]  # enough for 8-bit moments, and one for each rank


@pytest.mark.parametrize("buckets", [False, True], ids=["own weights", "bucket views"])
@two_ranks
def test_zero_redundancy_follows_torch(buckets):
    _, optimizer = assert_follows_torch(functools.partial(zero_redundant, parameters_as_bucket_view=buckets), rows=None)
    assert {route.backend for route in goptim.explain(optimizer)} == {goptim.info().isa}


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(dtype=torch.bfloat16),
        dict(dtype=torch.bfloat16, rounding="compensated"),
        dict(dtype=torch.bfloat16, rounding="stochastic", state_dtype=torch.bfloat16),
        dict(state_dtype=torch.int8),
    ],
    ids=["float32", "bfloat16", "compensated", "stochastic", "int8"],
)
@two_ranks
def test_zero_redundancy_resumes(options):
    not_evident = {name: value for name, value in options.items() if value not in ("compensated", torch.int8)}
    first, resumed = zero_redundant(goptim.AdamW, **options), zero_redundant(goptim.AdamW, seed=1, **not_evident)
    with native():
        fit(*first, FIRST_HALF)
        first[1].consolidate_state_dict()
        checkpoints = [through_disk(part.state_dict()) if dist.get_rank() == 0 else None for part in first]
        dist.broadcast_object_list(checkpoints)
        for part, checkpoint in zip(resumed, checkpoints, strict=True):
            part.load_state_dict(checkpoint)
        fit(*first, SECOND_HALF)
        fit(*resumed, SECOND_HALF)
    assert_same(weights(resumed[0]), weights(first[0]))


@two_ranks
def test_zero_redundancy_refuses_max_grad_norm():
    """Each rank's optimizer holds only some parameters, so its norm would be wrong."""
    message = "max_grad_norm cannot work with ZeroRedundancyOptimizer"
    with pytest.raises(ValueError, match=message):
        zero_redundant(goptim.AdamW, max_grad_norm=1.0)
    model, optimizer = zero_redundant(functools.partial(goptim.AdamW, max_grad_norm=1.0))
    with refused(optimizer.optim, ValueError, message):
        fit(model, optimizer)


@two_ranks
def test_zero_redundancy_cannot_overlap_with_ddp():
    with pytest.raises(ValueError, match="functional optimizer"):
        zero_redundant(goptim.AdamW, overlap_with_ddp=True)


def consolidated(optimizer):
    optimizer.consolidate_state_dict()
    checkpoints = [through_disk(optimizer.state_dict()) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(checkpoints)
    return checkpoints[0]


def over_ranks(params, rule, **options):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(params, rule, **options)


@pytest.mark.parametrize(("name", "rule"), [("Lion32bit", "Lion"), ("Lion8bit", "Lion"), ("Adam32bit", "Adam")])
@two_ranks
def test_zero_redundancy_resumes_from_bitsandbytes_as_a_plain_load_does(name, rule):
    source = getattr(require_module("bitsandbytes.optim"), name)(random_params(shapes=LARGE), weight_decay=0.5)
    train(source, 3)
    plain = getattr(goptim, rule)(clones(params_of(source)))
    spread = over_ranks(clones(params_of(source)), type(plain))
    with native():
        for optimizer in (plain, spread):
            optimizer.load_state_dict(through_disk(source.state_dict()))
            train(optimizer, 3, first=3)
    assert_same(params_of(spread), params_of(plain))


@two_ranks
def test_zero_redundancy_refuses_a_key_of_another_rule():
    source = torch.optim.AdamW([{"params": random_params(shapes=LARGE), "caution": True}])
    train(source, 1)
    spread = over_ranks(params_of(source), goptim.AdamW)
    spread.load_state_dict(source.state_dict())
    for _ in range(2):
        with refused(spread.optim, ValueError, "caution=True"):
            spread.step()


@pytest.mark.parametrize("shapes", [LARGE, [(3,), (70, 70)]], ids=["on both ranks", "on the second"])
@two_ranks
def test_torch_refuses_the_8_bit_moments_of_a_consolidated_fused_run(shapes):
    params = random_params(shapes=shapes)
    ours = over_ranks([{"params": [param]} for param in params], goptim.AdamW, fused=True, state_dtype=torch.int8)
    with native():
        train(ours, 1)
    checkpoint = consolidated(ours)
    theirs, resumed = (
        rule([{"params": [param]} for param in clones(params)]) for rule in (torch.optim.AdamW, goptim.AdamW)
    )
    theirs.load_state_dict(through_disk(checkpoint))
    with pytest.raises(RuntimeError, match="shape|size"):
        train(theirs, 1)
    resumed.load_state_dict(checkpoint)
    assert resumed.param_groups[1]["fused"] is True
    with native():
        for optimizer in (ours, resumed):
            train(optimizer, 2, first=1)
    assert_same(params_of(ours), params_of(resumed))
