"""ZeroRedundancyOptimizer, on two gloo ranks."""

import functools

import pytest
import torch
import torch.distributed as dist
from ranks import FIRST_HALF, SECOND_HALF, assert_follows_torch, two_ranks, zero_redundant
from regression import fit, weights

import goptim
from support import assert_same, native, refused, through_disk

pytestmark = pytest.mark.integration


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
