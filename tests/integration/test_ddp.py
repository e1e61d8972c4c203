"""DistributedDataParallel, on two gloo ranks."""

import functools

import pytest
import torch
import torch.distributed as dist
from ranks import (
    FIRST_HALF,
    ROWS,
    SECOND_HALF,
    assert_follows_torch,
    move_through_checkpoint,
    replicated,
    state_of,
    two_ranks,
)
from regression import assert_same_on_all_ranks, batch, fit, loss_of, network, weights
from torch.nn.parallel import DistributedDataParallel

import goptim
from support import assert_same, native

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("views", [False, True], ids=["own gradients", "bucket views"])
@two_ranks
def test_ddp_follows_torch(views):
    assert_follows_torch(functools.partial(replicated, views=views))


@pytest.mark.parametrize("options", [{}, dict(state_dtype=torch.int8)], ids=["float32", "int8"])
@two_ranks
def test_ddp_resumes(options, tmp_path):
    first, resumed = replicated(goptim.AdamW, **options), replicated(goptim.AdamW, seed=1, **options)
    with native():
        fit(*first, FIRST_HALF)
        move_through_checkpoint(first, resumed, tmp_path)
        fit(*first, SECOND_HALF)
        fit(*resumed, SECOND_HALF)
    assert_same(weights(resumed[0]), weights(first[0]))


@two_ranks
def test_stochastic_rounding_keeps_ddp_replicas_identical():
    options = dict(dtype=torch.bfloat16, state_dtype=torch.bfloat16)
    nearest, (model, optimizer) = (replicated(goptim.AdamW, rounding=r, **options) for r in ("nearest", "stochastic"))
    torch.manual_seed(dist.get_rank())
    torch.set_num_threads(1 + dist.get_rank())
    with native(2 * ROWS):
        fit(*nearest)
        fit(model, optimizer)
    torch.set_num_threads(1)
    assert_same_on_all_ranks([weights(model), state_of(model, optimizer)])
    assert not torch.equal(weights(model), weights(nearest[0]))


@pytest.mark.parametrize("wrapped", ["before", "after"])
@two_ranks
def test_step_in_backward_is_refused_under_ddp(wrapped):
    model = network()
    optimizer, before = goptim.AdamW(model.parameters()), weights(model)
    with pytest.raises(RuntimeError, match="step_in_backward cannot work with DistributedDataParallel"):
        if wrapped == "after":
            goptim.step_in_backward(optimizer)
        wrapper = DistributedDataParallel(model)
        if wrapped == "before":
            goptim.step_in_backward(optimizer)
        loss_of(wrapper, batch(0)).backward()
    assert_same(weights(model), before)
