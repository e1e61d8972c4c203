"""The docstrings' examples run as written."""

import doctest

import pytest

from goptim import _optimizers, functional


@pytest.mark.parametrize("module", [_optimizers, functional], ids=lambda module: module.__name__)
def test_examples(module, kernel):
    failed, attempted = doctest.testmod(module)
    assert attempted > 0
    assert failed == 0
