"""`max_grad_norm`: the result of `clip_grad_norm_` and then a step."""

import math

import pytest
import torch

import goptim
from support import (
    FLOATS,
    RULES,
    assert_close,
    assert_follows,
    assert_same,
    clones,
    native,
    parameter,
    random_params,
    reference,
    set_grads,
    snapshot,
    train,
)


@pytest.mark.parametrize("div_scale", [None, 128])
@pytest.mark.parametrize("limit", [0.5, 50, 1e4, math.inf])
@pytest.mark.parametrize("rule", RULES)
def test_the_norm_spans_all_groups_and_comes_after_unscaling(rule, limit, div_scale, device, kernel):
    params = random_params(device=device)
    twins = clones(params)

    def groups(params):
        return [{"params": params[:2], "weight_decay": 0.01}, {"params": params[2:], "maximize": True}]

    ours = getattr(goptim, rule)(groups(params), lr=0.1, eps=0.01, max_grad_norm=limit)
    theirs = reference(rule, groups(twins), lr=0.1, eps=0.01)
    assert ours.grad_norm is None
    for seed, size in enumerate([1, 2, 0.25]):
        set_grads(params[1:], seed, size * (div_scale or 1))
        set_grads(twins[1:], seed, size)
        norm = torch.nn.utils.clip_grad_norm_(twins, limit)
        ours.step(div_scale=div_scale)
        theirs.step()
        assert_close(ours.grad_norm, norm)
    assert_follows(ours, theirs)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64, torch.complex64, torch.complex128], ids=str)
def test_the_norm_is_exact_in_any_dtype_and_layout(dtype, kernel):
    values = torch.randn(300, 501, dtype=dtype)
    grads = [values, values.t(), values[::3, 1::2], values[:1].expand(7, 501), values[0, 0], values[:0]]
    optimizer = goptim.AdamW([parameter(torch.zeros(g.shape, dtype=dtype), g) for g in grads], max_grad_norm=1)
    optimizer.step()
    want = torch.cat([grad.reshape(-1) for grad in grads]).to(torch.complex128).abs().square().sum().sqrt()
    assert optimizer.grad_norm.dtype == torch.promote_types(dtype.to_real(), torch.float32)
    assert_close(optimizer.grad_norm, want)


@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float16, 2.0**15), (torch.bfloat16, 2.0**100), (torch.float32, 2.0**125)], ids=str
)
def test_a_norm_whose_square_overflows_the_dtype_still_clips(dtype, size, kernel):
    weight = parameter(torch.ones(100, dtype=dtype), size)
    optimizer = goptim.Adam([weight], max_grad_norm=10)
    optimizer.step()
    assert optimizer.grad_norm.item() == 10 * size
    assert_close(optimizer.state[weight]["exp_avg"], torch.full((100,), 0.1))


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("poison", [math.inf, -math.inf, math.nan])
def test_a_non_finite_norm_skips_the_whole_step(poison, dtype, steps_before, device):
    params = random_params(dtype, device)
    optimizer = goptim.AdamW([{"params": param} for param in params], max_grad_norm=1)
    train(optimizer, steps_before)
    before = snapshot(optimizer)
    set_grads(params, 1)
    params[2].grad[-1, -1] = poison
    with native(rows=0), pytest.warns(RuntimeWarning, match="skipped a step"):
        optimizer.step()
    assert not optimizer.grad_norm.isfinite()
    assert_same(snapshot(optimizer), before)
    assert len(optimizer.state) == steps_before * len(params)
    with native():
        train(optimizer, 1)
    assert optimizer.state[params[2]]["step"] == steps_before + 1


def test_no_gradients_and_zero_gradients_have_norm_zero(kernel):
    weight = parameter(torch.ones(3))
    optimizer = goptim.Adam([weight], max_grad_norm=1)
    for grad in (None, torch.zeros(3)):
        weight.grad = grad
        optimizer.step()
        assert optimizer.grad_norm == 0
    assert weight.tolist() == [1, 1, 1]


def test_the_limit_is_read_on_every_step_and_after_the_closure(kernel):
    weight = parameter(torch.ones(1))
    optimizer = goptim.Adam([weight], betas=(0, 0), max_grad_norm=1)
    for limit in (1, 3, None):
        optimizer.max_grad_norm = limit
        optimizer.zero_grad()
        optimizer.step(lambda: (5 * weight).backward())
        assert_close(optimizer.state[weight]["exp_avg"], torch.tensor([limit or 5]))


@pytest.mark.parametrize("other", [torch.float32, torch.float64], ids=str)
def test_a_transposed_gradient_gives_the_same_float64_bits(other):
    def stepped(seed, layout):
        params = [parameter(torch.ones(129, 257, dtype=dtype)) for dtype in (torch.float64, other)]
        set_grads(params, seed)
        for param in params:
            param.grad = layout(param.grad)
        optimizer = goptim.AdamW(params, max_grad_norm=1.0)
        with native(rows=2):
            optimizer.step()
        return optimizer.grad_norm, snapshot(optimizer)

    for seed in range(8):
        assert_same(stepped(seed, lambda grad: grad.T.contiguous().T), stepped(seed, lambda grad: grad))
