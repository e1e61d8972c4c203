"""Rules that are written in Python, on shards over two gloo ranks."""

import warnings

import pytest
import torch
from ranks import mesh, move_through_checkpoint, two_ranks
from regression import whole
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import goptim
from support import assert_same, counting

pytestmark = pytest.mark.integration

# Over two ranks: uneven shards, an empty shard, and one that stays float32 beside 8-bit state.
SHAPES = [(33, 256), (1, 4096), (3, 128)]


class Summing(goptim.Optimizer):
    """It has every kind of sum, more at once than one program reports, and some that depend on others."""

    slots = {"mean": goptim.Slot()}  # noqa: RUF012

    def __init__(self, params, kind="sums", **options):
        super().__init__(params, dict(kind=kind), **options)

    @staticmethod
    def update(weight, grad, state, group, step):
        if group["kind"] == "size":
            return weight - state["mean"].lerp_(grad, 0.5) * 1000 / grad.numel()
        centred = (grad + 1) - (grad + 1).mean() if group["kind"] == "sums" else grad.tanh() - grad.mean(dim=0)
        spread = centred.norm() / grad.numel() ** 0.5 + (grad.max() - grad.min()) + weight.abs().sum() / 1000
        state["mean"].lerp_(centred / spread, 0.5)
        return weight - state["mean"] / state["mean"].abs().max()


RULES = {
    "sums": Summing,
    "size": lambda params, **options: Summing(params, "size", **options),
    "unrecorded": lambda params, **options: Summing(params, "unrecorded", **options),
    "Lamb": lambda params, **options: goptim.Lamb(params, lr=0.1, caution=True, **options),
    "Lars": lambda params, **options: goptim.Lars(params, momentum=0.9, weight_decay=0.1, trust_coeff=0.1, **options),
}


def build(rule, layout, seed=0, **options):
    """A layout is "plain", the shape of FSDP2's mesh, or a placement."""
    torch.manual_seed(seed)
    model = torch.nn.Module()
    for index, shape in enumerate(SHAPES):
        values = torch.randn(shape)
        if isinstance(layout, Shard | Replicate):
            values = distribute_tensor(values, mesh(), [layout])
        model.register_parameter(f"weight{index}", torch.nn.Parameter(values))
    if isinstance(layout, tuple):
        fully_shard(model, mesh=mesh(*layout))
    return model, RULES[rule](model.named_parameters(), **options)


def advance(model, optimizer, steps, by_torch=False):
    for step in steps:
        torch.manual_seed(step + 100)
        for param in model.parameters():
            grad = torch.randn(param.shape)
            sharded = hasattr(param, "placements")
            param.grad = distribute_tensor(grad, param.device_mesh, param.placements) if sharded else grad
        with counting() as count, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "goptim steps")
            optimizer.step()
        assert (count.by_torch > 0, count.rows > 0) == (by_torch, not by_torch)
        optimizer.zero_grad()
    return [whole(param.detach()) for param in model.parameters()]


@pytest.mark.parametrize("layout", [(), (1, 2), (2, 1), Shard(1), Replicate()], ids=str)
@pytest.mark.parametrize("rule", RULES)
@two_ranks
def test_shards_step_as_the_whole_weight_does(rule, layout):
    runs = (build(rule, each, max_grad_norm=50.0) for each in (layout, "plain"))
    torch.testing.assert_close(*(advance(*run, range(3), by_torch=rule == "unrecorded") for run in runs))


@pytest.mark.parametrize("rule", ["sums", "Lamb"])
@two_ranks
def test_8_bit_shards_take_the_kernels_and_stay_near_the_whole_weights_run(rule):
    model, optimizer = build(rule, (), state_dtype=torch.int8)
    got, wanted = advance(model, optimizer, range(3)), advance(*build(rule, "plain", state_dtype=torch.int8), range(3))
    assert torch.int8 in {value.dtype for value in optimizer.state[model.weight0].values()}
    assert {route.backend for route in goptim.explain(optimizer)} == {goptim.info().isa}
    for ours, theirs in zip(got, wanted, strict=True):
        assert (ours - theirs).norm() < 1e-3 * theirs.norm()


@pytest.mark.parametrize("rule", ["sums", "Lamb", "Lars"])
@two_ranks
def test_a_distributed_checkpoint_resumes_the_run(rule, tmp_path):
    saved, resumed = build(rule, ()), build(rule, (), seed=1)
    advance(*saved, range(2))
    move_through_checkpoint(saved, resumed, tmp_path)
    assert_same(advance(*resumed, range(2, 4)), advance(*saved, range(2, 4)))
