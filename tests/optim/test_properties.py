"""Drawn shapes, strides, dtypes, options and missing gradients."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import goptim
from support import FLOATS, RULES, assert_same, assert_step_matches_torch, native, parameter, snapshot

shapes = st.lists(st.integers(1, 6), max_size=5) | st.sampled_from([[0], [3, 0], [1025], [67, 63], [5, 33, 31]])
dtypes = st.sampled_from([*FLOATS, torch.float64])
SENTINEL = 77


@st.composite
def rules(draw):
    rule = draw(st.sampled_from(RULES))
    options = {
        "lr": st.sampled_from([0.1, 1e-3, 0]),
        "betas": st.tuples(st.sampled_from([0.9, 0.4, 0.0]), st.sampled_from([0.999, 0.8])),
        "eps": st.sampled_from([1e-8, 1e-3, 1e-20]),
        "weight_decay": st.sampled_from([0, 0.125]),
        "maximize": st.booleans(),
    }
    if rule != "Adamax":
        options["amsgrad"] = st.booleans()
    if rule == "Adam":
        options["decoupled_weight_decay"] = st.booleans()
    return getattr(goptim, rule), draw(st.fixed_dictionaries(options))


def laid_out(draw, values):
    """The same values as a view with its dimensions in any order, with gaps and an offset, among sentinels."""
    strides, span = [0] * values.ndim, 1
    for dim in draw(st.permutations(range(values.ndim))):
        strides[dim] = span * draw(st.sampled_from([1, 1, 2])) + draw(st.sampled_from([0, 0, 1]))
        span = strides[dim] * max(values.shape[dim], 1)
    offset = draw(st.integers(0, 3))
    buffer = torch.full((offset + span + 3,), SENTINEL, dtype=values.dtype, device=values.device)
    return buffer.as_strided(values.shape, strides, offset).copy_(values)


def draw_grad(draw, param, dtype):
    stored = [min(size, 1) if draw(st.integers(0, 5)) == 5 else size for size in param.shape]
    return laid_out(draw, torch.randn(stored, dtype=dtype).to(param.device)).expand(param.shape)


def assert_sentinels_intact(view):
    buffer = view.new_empty(0).set_(view.untyped_storage()).clone()
    buffer.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(SENTINEL)
    assert (buffer == SENTINEL).all()


def set_grad(param, grad):
    param.grad = None
    if grad is not None:
        param.grad_dtype = grad.dtype
        param.grad = grad


@settings(max_examples=150)
@given(st.data(), rules(), st.lists(shapes, min_size=1, max_size=3))
def test_every_step_is_torchs(device, data, rule, sizes):
    torch.default_generator.manual_seed(0)
    draw, (make, options) = data.draw, rule
    floats = st.sampled_from(FLOATS) if device.type == "mps" else dtypes
    params = [parameter(laid_out(draw, torch.randn(size, dtype=draw(floats)).to(device))) for size in sizes]
    optimizer = make(params, state_dtype=draw(st.none() | floats), **options)
    for _ in range(3):
        for param in params:
            set_grad(param, draw_grad(draw, param, draw(floats)) if draw(st.integers(0, 3)) < 3 else None)
            for key in optimizer.state.get(param, {}).keys() - {"step"}:
                optimizer.state[param][key] = laid_out(draw, optimizer.state[param][key])
        grads = [param.grad.clone() for param in params if param.grad is not None]
        with native(rows=len(grads)):
            assert_step_matches_torch(optimizer)
        assert_same([param.grad for param in params if param.grad is not None], grads)
    for param in params:
        assert_sentinels_intact(param.detach())


@settings(max_examples=150)
@given(
    st.data(),
    rules(),
    st.lists(shapes, min_size=1, max_size=2),
    st.sampled_from([None, *FLOATS, torch.int8, torch.int8]),
    st.sampled_from(["nearest", "stochastic", "compensated"]),
    st.booleans(),
)
def test_no_bit_depends_on_a_layout(data, rule, sizes, state_dtype, rounding, bias_correction):
    torch.default_generator.manual_seed(0)
    draw, (make, options) = data.draw, rule
    plain = [parameter(torch.randn(size, dtype=draw(dtypes))) for size in sizes]
    strided = [parameter(laid_out(draw, param.detach())) for param in plain]
    options |= {"state_dtype": state_dtype, "rounding": rounding, "bias_correction": bias_correction}
    optimizers = make(plain, **options), make(strided, **options)
    for _ in range(2):
        for param, twin in zip(plain, strided, strict=True):
            set_grad(twin, draw_grad(draw, twin, draw(st.just(twin.dtype) | dtypes)))
            set_grad(param, twin.grad.contiguous())
        for optimizer in optimizers:
            with native(rows=len(sizes)):
                optimizer.step()
    assert_same(*map(snapshot, optimizers))
    for param in strided:
        assert_sentinels_intact(param.detach())
