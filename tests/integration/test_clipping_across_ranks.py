"""`max_grad_norm` where the gradients lie on two gloo ranks."""

import pytest
import torch
import torch.distributed as dist
from ranks import ROWS, flattened, mesh, replicated, sharded, two_ranks, zero_redundant
from regression import OPTIONS, assert_same_on_all_ranks, assert_trained_alike, batch, fit, loss_of, weights, whole
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import goptim
from support import assert_close, assert_same, native, parameter

pytestmark = pytest.mark.integration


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
