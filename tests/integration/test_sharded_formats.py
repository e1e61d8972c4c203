"""Stochastic rounding, compensation and 8-bit moments on shards, over two gloo ranks."""

import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from ranks import mesh, move_through_checkpoint, two_ranks
from regression import assert_same_on_all_ranks, fit, network, whole
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import goptim
from support import assert_same, native, snapshot, through_disk

pytestmark = pytest.mark.integration

INT8 = dict(state_dtype=torch.int8, rounding="stochastic")
FULL = StateDictOptions(full_state_dict=True)
# Over two ranks: uneven shards, an empty shard, a shard too small for int8 alone, and two that stay float32.
SHAPES = [(33, 256), (1, 4096), (17, 2, 128), (64, 100), (3, 128)]


def run(layout, seed=0, shapes=SHAPES, **options):
    """A layout is "plain", the shape of FSDP2's mesh, or a placement."""
    torch.manual_seed(seed)
    model = torch.nn.Module()
    for index, shape in enumerate(shapes):
        values = torch.randn(shape).bfloat16()
        if isinstance(layout, Shard | Replicate):
            values = distribute_tensor(values, mesh(), [layout])
        model.register_parameter(f"weight{index}", torch.nn.Parameter(values))
    if isinstance(layout, tuple):
        fully_shard(model, mesh=mesh(*layout))
    return model, goptim.AdamW(model.named_parameters(), lr=0.01, **options)


def advance(model, optimizer, steps):
    """Takes gradients that do not depend on the layout, and returns the whole weights."""
    for step in steps:
        torch.manual_seed(step)
        for param in model.parameters():
            grad = torch.randn(param.shape).bfloat16()
            sharded = hasattr(param, "placements")
            param.grad = distribute_tensor(grad, param.device_mesh, param.placements) if sharded else grad
        with native():
            optimizer.step()
        optimizer.zero_grad()
    return [whole(param.detach()) for param in model.parameters()]


@pytest.mark.parametrize("layout", [(), (1, 2), (2, 1)], ids=["sharded", "hybrid", "replicas"])
@pytest.mark.parametrize(
    ("options", "shapes"),
    [(dict(rounding="stochastic", state_dtype=torch.bfloat16), SHAPES), (INT8, SHAPES[:3])],
    ids=["bfloat16", "int8"],
)
@two_ranks
def test_shards_of_rows_give_the_unsharded_bits(layout, options, shapes):
    got, want = (advance(*run(each, shapes=shapes, **options), range(3)) for each in (layout, "plain"))
    assert_same(got, want)


@two_ranks
def test_other_shards_get_distinct_noise_and_replicas_the_same():
    def shard_after_a_step(placement):
        weight = torch.nn.Parameter(distribute_tensor(torch.ones(64, 64).bfloat16(), mesh(), [placement]))
        weight.grad = torch.ones_like(weight)
        with native():
            goptim.Adam([weight], lr=0.002, rounding="stochastic").step()
        return weight.detach()

    left, right = shard_after_a_step(Shard(1)).full_tensor().chunk(2, dim=1)
    assert 0.4 < (left == right).float().mean() < 0.6
    assert_same_on_all_ranks(shard_after_a_step(Replicate()).to_local())


@pytest.mark.parametrize(("layout", "narrow"), [((), 3), (Shard(1), 0)], ids=["rows", "columns"])
@two_ranks
def test_int8_takes_whole_blocks_and_explain_notes_the_rest(layout, narrow):
    model, optimizer = run(layout, **INT8)
    advance(model, optimizer, range(2))
    dtypes = [optimizer.state[param]["exp_avg_sq"].dtype for param in model.parameters()]
    assert dtypes == [torch.int8] * narrow + [torch.float32] * (5 - narrow)
    routes = goptim.explain(optimizer)
    assert {route.backend for route in routes} == {goptim.info().isa}
    assert ["float32 moments" in route.reason for route in routes] == [False] * narrow + [True] * (4 - narrow) + [False]


@pytest.mark.parametrize(
    ("source", "target"), [((), ()), ((), (2, 1)), ((2, 1), ())], ids=["2 to 2", "2 to 1", "1 to 2"]
)
@two_ranks
def test_int8_reshards_through_a_distributed_checkpoint(source, target, tmp_path):
    first, resumed = run(source, **INT8), run(target, seed=1, **INT8)
    advance(*first, range(2))
    move_through_checkpoint(first, resumed, tmp_path)
    assert_same(advance(*resumed, range(2, 4)), advance(*first, range(2, 4)))


@pytest.mark.parametrize("target", [(), "plain"], ids=["sharded", "unsharded"])
@two_ranks
def test_int8_moves_through_a_full_checkpoint(target):
    first, resumed = (run(layout, seed, SHAPES[:3], **INT8) for seed, layout in enumerate([(), target]))
    advance(*first, range(2))
    weights, state = through_disk(get_state_dict(*first, options=FULL))
    set_state_dict(*resumed, model_state_dict=weights, optim_state_dict=state, options=FULL)
    assert_same(advance(*resumed, range(2, 4)), advance(*first, range(2, 4)))


@pytest.mark.parametrize(("before", "after"), [(None, torch.int8), (torch.int8, torch.float32)], ids=str)
@two_ranks
def test_the_format_changes_after_a_distributed_load(before, after, tmp_path):
    options = dict(shapes=SHAPES[:3], state_dtype=before)
    first, resumed, plain = run((), **options), run((), seed=1, **options), run("plain", **options)
    for each in (first, plain):
        advance(*each, range(2))
    move_through_checkpoint(first, resumed, tmp_path)
    resumed[1].state_dtype = plain[1].state_dtype = after
    assert_same(advance(*resumed, range(2, 4)), advance(*plain, range(2, 4)))
    assert {state["exp_avg"].dtype for state in resumed[1].state.values()} == {after}


@pytest.mark.parametrize(("source", "target"), [("plain", ()), ((), "plain")], ids=["into FSDP2", "out of it"])
@two_ranks
def test_a_compensated_run_moves_between_sharded_and_unsharded(source, target):
    first, resumed = run(source, rounding="compensated"), run(target, seed=1, rounding="compensated")
    advance(*first, range(2))
    weights, state = through_disk(get_state_dict(*first, options=FULL))
    if source == "plain":
        for entry in state["state"].values():
            if "compensation" in entry:
                entry["compensation"] = entry["compensation"].unsqueeze(-1).contiguous().view(torch.uint8)
    set_state_dict(*resumed, model_state_dict=weights, optim_state_dict=state, options=FULL)
    assert_same(advance(*resumed, range(2, 4)), advance(*first, range(2, 4)))


@two_ranks
def test_options_add_nothing_that_a_distributed_load_would_require(tmp_path):
    first, resumed = run(()), run((), seed=1, rounding="stochastic", max_grad_norm=1.0)
    advance(*first, range(2))
    advance(*resumed, range(1))
    dcp.save({"optimizer": first[1]}, checkpoint_id=tmp_path)
    dcp.load({"optimizer": resumed[1]}, checkpoint_id=tmp_path)
    assert [state["step"] for state in resumed[1].state.values()] == [2] * len(SHAPES)


@pytest.mark.parametrize("use_orig_params", [False, True], ids=["flat", "original"])
@pytest.mark.parametrize("options", [dict(state_dtype=torch.int8), dict(rounding="compensated")], ids=str)
@two_ranks
def test_fsdp1_is_warned_of_state_that_it_cannot_save(options, use_orig_params):
    ((name, value),) = options.items()
    module = torch.nn.Sequential(torch.nn.Linear(70, 200), torch.nn.Linear(200, 70), network()).bfloat16()
    model = FullyShardedDataParallel(module, device_id=torch.device("cpu"), use_orig_params=use_orig_params)
    optimizer = goptim.AdamW(model.parameters(), **options)
    with pytest.warns(UserWarning, match=f"FSDP1.*{name}={value!r}"), native():
        fit(model, optimizer, range(1))
    before = snapshot(optimizer)
    optimizer.load_state_dict(through_disk(optimizer.state_dict()))  # the remedy that the warning gives
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("name", ["Adafactor", "Muon"])
@two_ranks
def test_rules_of_whole_matrices_step_shards(name, dim):
    weights = [torch.randn(shape) for shape in [(5, 6), (1, 4), (3, 4)]]
    sharded = [distribute_tensor(weight.clone(), mesh(), [Shard(dim)]) for weight in weights]
    theirs, ours = getattr(torch.optim, name)(weights, lr=0.1), getattr(goptim, name)(sharded, lr=0.1)
    for _ in range(3):
        for weight, shard in zip(weights, sharded, strict=True):
            weight.grad = torch.randn_like(weight)
            shard.grad = distribute_tensor(weight.grad.clone(), mesh(), [Shard(dim)])
        theirs.step()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "goptim steps")
            ours.step()
    torch.testing.assert_close([whole(shard) for shard in sharded], weights)
