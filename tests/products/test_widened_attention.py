import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention
from widening import assert_same_error, layout, widening

from goptim._runtime.torch_dispatch import flash_attention
from support import NARROW, assert_same


@settings(max_examples=60)
@given(st.data())
def test_both_passes_are_float32s_rounded_once_in_torchs_layout(data):
    def draw(least, most):
        return data.draw(st.integers(least, most))

    def operand(heads, positions):
        order = data.draw(st.sampled_from([(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)]))
        return torch.empty_permuted((samples, heads, positions, 16), order, dtype=dtype).normal_()

    dtype, samples, key_heads = data.draw(st.sampled_from(NARROW)), draw(1, 3), draw(1, 3)
    heads, queries, keys = key_heads * draw(1, 2), draw(9, 20), draw(1, 20)
    operands = operand(heads, queries), operand(key_heads, keys), operand(key_heads, keys)
    grad = operand(heads, queries)
    masks = [None, (queries, keys), (samples, 1, queries, keys), (samples, 1, 1, keys), (1, heads, queries, keys)]
    mask_shape = data.draw(st.sampled_from(masks))
    mask = mask_shape and data.draw(st.sampled_from([torch.rand(mask_shape) < 0.7, torch.randn(mask_shape).to(dtype)]))
    options = {"is_causal": mask is None and data.draw(st.booleans()), "scale": data.draw(st.sampled_from([None, 0.1]))}

    def passes(dtype):
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in operands]
        its_mask = mask.to(dtype) if mask is not None and mask.is_floating_point() else mask
        result = scaled_dot_product_attention(*leaves, its_mask, enable_gqa=True, **options)
        return [result.detach(), *torch.autograd.grad(result, leaves, grad.to(dtype))]

    with widening(calls=2, panel=data.draw(st.sampled_from([64, 700, 1 << 20]))):
        got = passes(dtype)
    assert list(map(layout, got)) == list(map(layout, passes(dtype)))
    exact, half_ulp = passes(torch.float64), torch.finfo(dtype).eps / 2
    for index in (0, 3):
        torch.testing.assert_close(got[index].double(), exact[index], rtol=half_ulp, atol=1e-5)
    for index in (1, 2):  # these take in the saved result, which has been rounded
        torch.testing.assert_close(got[index].double(), exact[index], rtol=half_ulp, atol=4 * half_ulp)


def test_the_sums_that_backward_needs_are_float32s():
    operands = [torch.randn(2, 3, 20, 16).bfloat16() for _ in range(3)]
    with widening(calls=1, panel=400):
        _, got = flash_attention(*operands)
    assert layout(got) == layout(flash_attention(*operands)[1])
    assert_same(got, flash_attention(*(tensor.float() for tensor in operands))[1])


def test_decoding_one_position_is_torchs():
    keys = torch.randn(2, 3, 20, 16).bfloat16()
    want = scaled_dot_product_attention(keys[:, :, :1], keys, keys)
    with widening(calls=0):
        assert_same(scaled_dot_product_attention(keys[:, :, :1], keys, keys), want)


def heads(features=16, dtype=torch.bfloat16):
    return torch.ones(2, 3, 20, features, dtype=dtype)


@pytest.mark.parametrize(
    "call",
    [
        lambda: flash_attention(heads(), heads(), heads(8)),
        lambda: flash_attention(heads()[0], heads()[0], heads()[0]),
        lambda: flash_attention(heads(), heads(), heads(), 0.5),
        lambda: flash_attention(heads(), heads(), heads(), attn_mask=heads(20, torch.float16)),
        lambda: flash_attention(heads(), heads(), heads(), attn_mask=heads(20)[0]),
        lambda: scaled_dot_product_attention(heads(), heads(dtype=torch.float16), heads()),
    ],
)
def test_a_bad_call_gets_torchs_error(call):
    assert_same_error(call)
