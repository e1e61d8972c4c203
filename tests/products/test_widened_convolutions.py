import contextlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import conv2d
from widening import assert_same_error, integers, layout, widening

from support import NARROW, assert_same


def operand(data, shape, dtype):
    first, last = [*range(len(shape))], [0, *range(2, len(shape)), 1]
    return integers(shape, dtype, data.draw(st.sampled_from([first, last, first[::-1]]))).clamp_(-7, 7)


@settings(max_examples=80)
@given(st.data())
def test_both_passes_are_the_exact_ones_rounded_once_in_torchs_layout(data):
    def draw(least, most):
        return data.draw(st.integers(least, most))

    dtype, rank, groups = data.draw(st.sampled_from(NARROW)), draw(1, 3), draw(1, 2)
    transposed, stride, inputs, outputs = data.draw(st.booleans()), draw(1, 2), draw(1, 3), draw(1, 3)
    channels = [groups * inputs, outputs] if transposed else [groups * outputs, inputs]
    image = operand(data, [draw(1, 3), groups * inputs, *(draw(5, 7) for _ in range(rank))], dtype)
    weight = operand(data, [*channels, *(draw(1, 3) for _ in range(rank))], dtype)
    bias = integers([groups * outputs], dtype) if data.draw(st.booleans()) else None
    extra = draw(0, stride - 1) * transposed
    geometry = [stride] * rank, [draw(0, 1)] * rank, [draw(1, 2)] * rank, transposed, [extra] * rank, groups
    wanted = data.draw(st.sampled_from([[0], [1], [0, 1]])) + [2] * (bias is not None)

    def passes(dtype, grad=None):
        leaves = [None if tensor is None else tensor.detach().to(dtype) for tensor in (image, weight, bias)]
        if dtype == torch.float64:  # some of its kernels fail on odd layouts
            leaves[:2] = (leaf.clone(memory_format=torch.contiguous_format) for leaf in leaves[:2])
        learned = [leaves[index].requires_grad_() for index in wanted]
        result = torch.convolution(*leaves, *geometry)
        grad = operand(data, result.shape, dtype) if grad is None else grad.to(dtype)
        return grad, [result.detach(), *torch.autograd.grad(result, learned, grad)]

    grad, exact = passes(torch.float64)
    with widening(calls=2, panel=data.draw(st.sampled_from([1, 200, 1 << 20]))):
        _, got = passes(dtype, grad)
    assert_same(got, [tensor.to(dtype) for tensor in exact])
    with contextlib.suppress(RuntimeError):  # as do some of torch's 16-bit ones
        assert list(map(layout, got)) == list(map(layout, passes(dtype, grad)[1]))


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype)


@pytest.mark.parametrize(
    "call",
    [
        lambda: conv2d(ones(2, 3, 8, 8), ones(4, 2, 3, 3)),
        lambda: conv2d(ones(2, 3, 2, 2), ones(4, 3, 3, 3)),
        lambda: conv2d(ones(2, 3, 8, 8), ones(4, 3, 3, 3), ones(5)),
        lambda: conv2d(ones(2, 3, 8, 8), ones(4, 3, 3, 3), ones(4, dtype=torch.float32)),
        lambda: conv2d(ones(2, 3, 8, 8), ones(4, 3, 3, 3, dtype=torch.float32)),
        lambda: conv2d(ones(2, 3, 8, 8), ones(4, 3, 3, 3), stride=0),
        lambda: conv2d(ones(2, 3, 8, 8), ones(4, 3, 3, 3), padding=-1),
        lambda: conv2d(ones(2, 3, 8, 8), ones(4, 1, 3, 3), groups=3),
        lambda: conv2d(ones(2, 3, 8, 8), ones(4, 3, 3, 3), stride=(1, 1, 1)),
    ],
)
def test_a_bad_call_gets_torchs_error(call):
    assert_same_error(call)


def test_an_empty_batch_is_torchs():
    with widening(calls=0):
        assert conv2d(ones(0, 3, 8, 8), ones(4, 3, 3, 3)).shape == (0, 4, 6, 6)
