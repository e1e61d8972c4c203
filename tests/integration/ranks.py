"""The small problem on two gloo ranks, in each of torch's wrappers."""

import functools

import torch
import torch.distributed.checkpoint as dcp
from regression import (
    HALFWAY,
    OPTIONS,
    STEPS,
    assert_same_on_all_ranks,
    assert_trained_alike,
    fit,
    network,
    weights,
    whole,
)
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import goptim
from support import native
from workers import Workers

two_ranks = Workers(2)
FIRST_HALF, SECOND_HALF = range(HALFWAY), range(HALFWAY, STEPS)
ROWS = 4 * STEPS


@functools.cache
def mesh(*shape):
    return init_device_mesh("cpu", shape or (2,), mesh_dim_names=("replicas", "shards") if shape else None)


def replicated(rule, dtype=torch.float32, seed=0, views=False, **options):
    model = DistributedDataParallel(network(dtype, seed), gradient_as_bucket_view=views)
    return model, rule(model.parameters(), **OPTIONS, **options)


def zero_redundant(rule, dtype=torch.float32, seed=0, **options):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return replicated(functools.partial(ZeroRedundancyOptimizer, optimizer_class=rule), dtype, seed, **options)


def sharded(rule, dtype=torch.float32, seed=0, policy=(), shape=(), **options):
    model = network(dtype, seed)
    for module in (model[0], model):
        fully_shard(module, mesh=mesh(*shape), **dict(policy))
    return model, rule(model.parameters(), **OPTIONS, **options)


def assert_follows_torch(build, rows=ROWS):
    ours, theirs = build(goptim.AdamW), build(torch.optim.AdamW)
    fit(*theirs)
    with native(rows):
        fit(*ours)
    assert_trained_alike(weights(ours[0]), weights(theirs[0]))
    assert_same_on_all_ranks(weights(ours[0]))
    return ours


def checkpoint_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def move_through_checkpoint(source, target, folder):
    dcp.save(checkpoint_of(*source), checkpoint_id=folder)
    state = checkpoint_of(*target)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(*target, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def state_of(model, optimizer):
    return [{key: whole(value) for key, value in optimizer.state[param].items()} for param in model.parameters()]


def flattened(rule, use_orig_params=False):
    model = FullyShardedDataParallel(network(), device_id=torch.device("cpu"), use_orig_params=use_orig_params)
    return model, rule(model.parameters(), **OPTIONS)
