"""GradScaler, which unscales the gradients itself unless the optimizer has fused=True."""

import copy

import pytest
import torch

import goptim
from support import assert_close, assert_follows, assert_same, native, parameter, snapshot, through_disk

OVERFLOWS = (0, 3)
modes = pytest.mark.parametrize("fused", [None, True])


def start(rule, **options):
    params = [parameter(torch.linspace(-1, 1, size)) for size in (70, 3)]
    return params, rule(params, lr=0.01, **options), torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=2)


def backward(params, scaler, step):
    for param in params:
        param.grad = None
    loss = sum((param - step).square().sum() for param in params)
    scaler.scale(loss).backward()
    if step in OVERFLOWS:
        params[-1].grad[-1] = torch.inf


def run(params, optimizer, scaler, steps, clip=None):
    for step in steps:
        backward(params, scaler, step)
        if clip:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(params, clip)
        scaler.step(optimizer)
        scaler.update()


@modes
@pytest.mark.parametrize("clip", [None, 0.5], ids=["scaled", "unscaled and clipped"])
@pytest.mark.parametrize("rule", ["AdamW", "Adam"])
def test_follows_torch(rule, clip, fused):
    ours = start(getattr(goptim, rule), fused=fused, weight_decay=0.1)
    theirs = start(getattr(torch.optim, rule), foreach=False, weight_decay=0.1)
    run(*theirs, range(8), clip)
    with native(rows=2 * (8 - len(OVERFLOWS))):
        run(*ours, range(8), clip)
    assert_follows(ours[1], theirs[1])
    assert ours[2].get_scale() == theirs[2].get_scale()
    for got, want in zip(ours[0], theirs[0], strict=True):
        assert_close(got.grad, want.grad)  # left unscaled


def test_adamax_follows_torch():
    ours, theirs = start(goptim.Adamax), start(torch.optim.Adamax, foreach=False)
    run(*theirs, range(8))
    with native():
        run(*ours, range(8))
    assert_follows(ours[1], theirs[1])


@modes
def test_max_grad_norm_comes_after_unscaling(fused):
    ours, theirs = start(goptim.AdamW, fused=fused, max_grad_norm=0.5), start(torch.optim.AdamW, foreach=False)
    run(*theirs, range(8), clip=0.5)
    with native():
        run(*ours, range(8))
    assert_follows(ours[1], theirs[1])
    assert_close(ours[1].grad_norm, torch.cat([param.grad for param in ours[0]]).norm())


@modes
@pytest.mark.parametrize("overflow", OVERFLOWS)
def test_overflow_changes_nothing(overflow, fused):
    params, optimizer, scaler = start(goptim.AdamW, fused=fused)
    run(params, optimizer, scaler, range(overflow))
    before, scale = snapshot(optimizer), scaler.get_scale()
    run(params, optimizer, scaler, [overflow])
    assert_same(snapshot(optimizer), before)
    assert scaler.get_scale() == scale / 2


@modes
def test_resumes(fused):
    params, optimizer, scaler = whole = start(goptim.AdamW, fused=fused)
    run(*whole, range(3))
    weights, state, scale = through_disk([params, optimizer.state_dict(), scaler.state_dict()])
    resumed = weights, goptim.AdamW(weights, fused=fused), torch.amp.GradScaler("cpu")
    resumed[1].load_state_dict(state)
    resumed[2].load_state_dict(scale)
    with native():
        run(*whole, range(3, 8))
        run(*resumed, range(3, 8))
    assert_same(snapshot(resumed[1]), snapshot(optimizer))


@modes
def test_only_fused_claims_to_unscale(fused):
    """Otherwise Lightning refuses to clip, and Accelerate misses skipped steps."""
    optimizer = start(goptim.AdamW, fused=fused)[1]
    for candidate in (optimizer, copy.deepcopy(optimizer)):
        assert getattr(candidate, "_step_supports_amp_scaling", False) == bool(fused)


@pytest.mark.parametrize(("found_inf", "weight"), [(0, 0.9), (1, 1.0)])
def test_found_inf_may_be_an_int_and_grad_scale_none(found_inf, weight):
    param = parameter(torch.ones(3), 1)
    optimizer = goptim.Adam([param], lr=0.1, fused=True)
    optimizer.grad_scale, optimizer.found_inf = None, found_inf
    with native(rows=1 - found_inf):
        optimizer.step()
    assert_close(param, torch.full((3,), weight))


def test_an_expanded_gradient_is_left_unscaled(kernel):
    param = parameter(torch.ones(3), torch.full((1,), 8.0).expand(3))
    optimizer = goptim.Adam([param], fused=True)
    optimizer.grad_scale, optimizer.found_inf = torch.tensor(8.0), torch.tensor(0.0)
    optimizer.step()
    assert_close(optimizer.state[param]["exp_avg"], torch.full((3,), 0.1))
    assert_same(param.grad, torch.ones(3))


@modes
def test_step_in_backward_is_refused(fused):
    params, optimizer, scaler = start(goptim.AdamW, fused=fused)
    goptim.step_in_backward(optimizer)
    with pytest.raises(RuntimeError, match="step_in_backward cannot work with GradScaler"):
        run(params, optimizer, scaler, [1])
