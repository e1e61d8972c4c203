"""What the tests of widened products share."""

import contextlib
from unittest import mock

import pytest
import torch

import goptim
from goptim._patch import tally
from goptim._patch.products import panels


def widened_calls():
    return sum(count for entry, count in tally.counts.items() if entry.what == tally.PRODUCTS and entry.kernel)


@contextlib.contextmanager
def widening(calls=None, panel=panels.ELEMENTS_PER_THREAD):
    """`patch`, which fails unless some products (or exactly `calls`) were widened."""
    before = widened_calls()
    with goptim.patch(), mock.patch.multiple(panels, ELEMENTS=panel, ELEMENTS_PER_THREAD=panel):
        yield
    widened = widened_calls() - before
    assert widened > 0 if calls is None else widened == calls


def integers(shape, dtype, order=None):
    """Their products add up exactly in float32, in any order, to sums that 16 bits cannot hold.

    `order` lists the dimensions as they lie in memory, from the outermost.
    """
    values = torch.randint(-15, 16, tuple(shape)).to(dtype)
    return values if order is None else torch.empty_permuted(values.shape, order, dtype=dtype).copy_(values)


def layout(tensor):
    return None if tensor is None else (tensor.dtype, tensor.shape, tensor.stride())


def assert_same_error(function):
    with pytest.raises((RuntimeError, ValueError, IndexError)) as theirs:
        function()
    with widening(calls=0), pytest.raises(theirs.type) as ours:
        function()
    assert str(ours.value) == str(theirs.value)
