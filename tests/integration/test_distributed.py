"""DDP, ZeroRedundancyOptimizer, FSDP and DTensors, on two gloo ranks."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from regression import (
    HALFWAY,
    OPTIONS,
    STEPS,
    assert_same_on_all_ranks,
    assert_trained_alike,
    batch,
    fit,
    loss_of,
    network,
    weights,
    whole,
)
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import goptim
from support import assert_close, assert_same, native, parameter, refused, through_disk
from workers import Workers

pytestmark = pytest.mark.integration
two_ranks = Workers(2)

FIRST_HALF, SECOND_HALF = range(HALFWAY), range(HALFWAY, STEPS)
ROWS = 4 * STEPS
RULES = {"goptim": goptim.AdamW, "torch": torch.optim.AdamW}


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


def flattened(rule, use_orig_params=False):
    model = FullyShardedDataParallel(network(), device_id=torch.device("cpu"), use_orig_params=use_orig_params)
    return model, rule(model.parameters(), **OPTIONS)


@pytest.mark.parametrize("build", [zero_redundant, flattened], ids=["ZeRO", "FSDP1"])
@two_ranks
def test_a_restored_max_grad_norm_is_left_out_where_it_would_see_a_part(build):
    (model, optimizer), unclipped = build(goptim.AdamW), build(goptim.AdamW)
    inner = getattr(optimizer, "optim", optimizer)
    checkpoint = goptim.AdamW(inner.param_groups[0]["params"], **OPTIONS, max_grad_norm=0.01).state_dict()
    with pytest.warns(UserWarning, match="max_grad_norm=0.01") as caught, native():
        inner.load_state_dict(checkpoint)
        fit(model, optimizer)
    fit(*unclipped)
    assert sum("checkpoint" in str(warning.message) for warning in caught) == 1
    assert_same(weights(model), weights(unclipped[0]))


@two_ranks
def test_zero_redundancy_cannot_overlap_with_ddp():
    with pytest.raises(ValueError, match="functional optimizer"):
        zero_redundant(goptim.AdamW, overlap_with_ddp=True)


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


@pytest.mark.parametrize("build", [replicated, sharded])
@two_ranks
def test_max_grad_norm_follows_clip_grad_norm(build):
    ours, theirs, norms = build(goptim.AdamW, max_grad_norm=0.1), build(torch.optim.AdamW), []
    fit(*theirs, before_step=lambda: norms.append(torch.nn.utils.clip_grad_norm_(theirs[0].parameters(), 0.1)))
    with native(ROWS):
        fit(*ours)
    assert whole(norms[-1]) > 0.1
    assert_close(ours[1].grad_norm, whole(norms[-1]))
    assert_trained_alike(weights(ours[0]), weights(theirs[0]))
    assert_same_on_all_ranks(ours[1].grad_norm)


PLACEMENTS = {"rows": Shard(0), "columns": Shard(1), "replicated": Replicate(), "partial": Partial()}


def spread(tensor, placement):
    if placement == "plain":
        return tensor.clone()
    if placement == "partial":
        return DTensor.from_local(tensor * (3, -2)[dist.get_rank()], mesh(), [Partial()])
    return distribute_tensor(tensor.clone(), mesh(), [PLACEMENTS[placement]])


@pytest.mark.parametrize(
    "layouts",
    [
        "rows/rows",
        "replicated/replicated",
        "replicated/partial",
        "rows/partial",
        "rows/columns",
        "rows/rows columns/columns replicated/replicated replicated/partial plain/plain",
    ],
)
@two_ranks
def test_max_grad_norm_spans_ranks(layouts):
    """Each layout is that of a weight and of its gradient."""
    pairs = [layout.split("/") for layout in layouts.split()]
    plain = [parameter(torch.randn(5, 3), torch.randint(-9, 9, (5, 3)).float()) for _ in pairs]
    params = [torch.nn.Parameter(spread(p.detach(), pair[0])) for p, pair in zip(plain, pairs, strict=True)]
    for param, source, pair in zip(params, plain, pairs, strict=True):
        param.grad = spread(source.grad, pair[1])
    ours, theirs = goptim.AdamW(params, max_grad_norm=1.0), torch.optim.AdamW(plain)
    with native(len(params)):
        ours.step()
    assert_close(ours.grad_norm, torch.nn.utils.clip_grad_norm_(plain, 1.0))
    theirs.step()
    for param, source in zip(params, plain, strict=True):
        assert_close(whole(param), source)
        assert_close(whole(ours.state[param]["exp_avg"]), theirs.state[source]["exp_avg"])


@two_ranks
def test_overflow_on_one_rank_skips_the_step_on_all():
    model, optimizer = sharded(goptim.AdamW, max_grad_norm=1.0)
    before = weights(model)
    loss_of(model, batch(0)).backward()
    if dist.get_rank() == 1:
        model[0].bias.grad.to_local()[0] = torch.inf
    with pytest.warns(RuntimeWarning, match="non-finite"):
        optimizer.step()
    assert_same(weights(model), before)
