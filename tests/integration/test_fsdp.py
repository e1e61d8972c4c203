"""FSDP and its checkpoints, on two gloo ranks."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import (
    FIRST_HALF,
    ROWS,
    SECOND_HALF,
    assert_follows_torch,
    flattened,
    move_through_checkpoint,
    replicated,
    sharded,
    state_of,
    two_ranks,
)
from regression import STEPS, assert_trained_alike, fit, weights
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy

import goptim
from support import assert_same, native, refused, through_disk

pytestmark = pytest.mark.integration
RULES = {"goptim": goptim.AdamW, "torch": torch.optim.AdamW}


@pytest.mark.parametrize("use_orig_params", [False, True], ids=["flat", "original"])
@two_ranks
def test_fsdp1_follows_torch_and_refuses_what_it_would_spoil(use_orig_params):
    (model, optimizer), theirs = (flattened(rule, use_orig_params) for rule in RULES.values())
    fit(*theirs)
    with native():
        fit(model, optimizer)
    assert_trained_alike(weights(model), weights(theirs[0]))
    with pytest.raises(RuntimeError, match="step_in_backward cannot work with FullyShardedDataParallel"):
        goptim.step_in_backward(optimizer, local=True)
    optimizer.max_grad_norm = 1.0
    with refused(optimizer, ValueError, "max_grad_norm cannot work with FullyShardedDataParallel"):
        fit(model, optimizer)


LAYOUTS = {
    "plain": {},
    "cpu offload": dict(policy=dict(offload_policy=CPUOffloadPolicy(pin_memory=False))),
    "mixed precision": dict(policy=dict(mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))),
    "hybrid": dict(shape=(1, 2)),
}


@pytest.mark.parametrize("layout", ["plain", "cpu offload", "hybrid"])
@two_ranks
def test_fsdp_follows_torch(layout):
    model, optimizer = assert_follows_torch(functools.partial(sharded, **LAYOUTS[layout]))
    assert [len(param.to_local()) for param in model.parameters()] == [[65, 65, 1, 1], [64, 64, 0, 0]][dist.get_rank()]
    for param in model.parameters():
        assert optimizer.state[param]["exp_avg"].placements == param.placements
        assert optimizer.state[param]["step"] == STEPS
    assert {route.backend for route in goptim.explain(optimizer)} == {goptim.info().isa}


@pytest.mark.parametrize(
    "options",
    [
        *LAYOUTS.values(),
        dict(dtype=torch.bfloat16),
        dict(state_dtype=torch.bfloat16),
        dict(state_dtype=torch.float16, amsgrad=True),
        dict(dtype=torch.bfloat16, rounding="compensated"),
        dict(dtype=torch.bfloat16, rounding="stochastic", state_dtype=torch.bfloat16),
        dict(max_grad_norm=0.1),
    ],
    ids=[*LAYOUTS, "bf16 weights", "bf16 moments", "fp16 moments", "compensated", "stochastic", "clipped"],
)
@two_ranks
def test_fsdp_resumes_exactly(options, tmp_path):
    first, resumed = sharded(goptim.AdamW, **options), sharded(goptim.AdamW, seed=1, **options)
    with native():
        fit(*first, FIRST_HALF)
        move_through_checkpoint(first, resumed, tmp_path)
        assert_same(state_of(*resumed), state_of(*first))
        fit(*first, SECOND_HALF)
        fit(*resumed, SECOND_HALF)
    assert_same(weights(resumed[0]), weights(first[0]))


@pytest.mark.parametrize(("source", "target"), [("torch", "goptim"), ("goptim", "torch")])
@two_ranks
def test_fsdp_checkpoint_moves_between_torch_and_goptim(source, target, tmp_path):
    first, resumed = sharded(RULES[source]), sharded(RULES[target], seed=1)
    with native():
        fit(*first, FIRST_HALF)
        move_through_checkpoint(first, resumed, tmp_path)
        fit(*first, SECOND_HALF)
        fit(*resumed, SECOND_HALF)
    assert_trained_alike(weights(resumed[0]), weights(first[0]))


@two_ranks
def test_sharded_checkpoint_loads_unsharded(tmp_path):
    options = dict(dtype=torch.bfloat16, state_dtype=torch.float16)
    first, resumed = sharded(goptim.AdamW, **options), replicated(goptim.AdamW, seed=1, **options)
    with native():
        fit(*first)
        move_through_checkpoint(first, resumed, tmp_path)
    assert_same(state_of(*resumed), state_of(*first))


@pytest.mark.parametrize(("source", "target"), [(sharded, sharded), (sharded, replicated), (replicated, replicated)])
@two_ranks
def test_compensation_moves_through_a_full_checkpoint(source, target):
    options, full = dict(dtype=torch.bfloat16, rounding="compensated"), StateDictOptions(full_state_dict=True)
    first, resumed = source(goptim.AdamW, **options), target(goptim.AdamW, seed=1, **options)
    with native():
        fit(*first)
        model_state, state = through_disk(get_state_dict(*first, options=full))
        set_state_dict(*resumed, model_state_dict=model_state, optim_state_dict=state, options=full)
    for model, optimizer in (first, resumed):  # gradients that do not depend on how the ranks are reduced
        for param in model.parameters():
            param.grad = torch.ones_like(param)
        with native(rows=4):
            optimizer.step()
    assert_same(weights(resumed[0]), weights(first[0]))


@two_ranks
def test_unsharded_compensation_is_refused_sharded():
    options, full = dict(dtype=torch.bfloat16, rounding="compensated"), StateDictOptions(full_state_dict=True)
    first, resumed = replicated(goptim.AdamW, **options), sharded(goptim.AdamW, **options)
    fit(*first)
    model_state, state = get_state_dict(*first, options=full)
    with pytest.raises(RuntimeError, match="Invalid scalar type"):  # collectives have no int16
        set_state_dict(*resumed, model_state_dict=model_state, optim_state_dict=state, options=full)


@two_ranks
def test_sharded_compensation_is_refused_unsharded(tmp_path):
    options = dict(dtype=torch.bfloat16, rounding="compensated")
    first, resumed = sharded(goptim.AdamW, **options), replicated(goptim.AdamW, **options)
    fit(*first)
    with pytest.raises(dcp.CheckpointException, match="compensation"):
        move_through_checkpoint(first, resumed, tmp_path)


@two_ranks
def test_int8_leaves_float32_moments_to_shards_that_would_split_its_blocks():
    asked, plain = sharded(goptim.AdamW, state_dtype=torch.int8), sharded(goptim.AdamW)
    with native(2 * ROWS):
        fit(*asked)
        fit(*plain)
    assert_same(state_of(*asked), state_of(*plain))


@two_ranks
def test_step_in_backward_under_fsdp():
    ordinary, eager = sharded(goptim.AdamW), sharded(goptim.AdamW)
    goptim.step_in_backward(eager[1])

    def assert_no_gradients():
        assert all(param.grad is None for param in eager[0].parameters())

    with native(2 * ROWS):
        fit(*ordinary)
        fit(*eager, before_step=assert_no_gradients)
    assert_same(weights(eager[0]), weights(ordinary[0]))
