"""The docstrings' examples run as written."""

import doctest
import inspect
import sys

import pytest

from goptim import functional
from goptim._cli.optimizers import OPTIMIZERS

MODULES = {functional, *(sys.modules[cls.__module__] for cls in OPTIMIZERS.values())}
WITH_EXAMPLES = [module for module in sorted(MODULES, key=str) if ">>>" in inspect.getsource(module)]


@pytest.mark.parametrize("module", WITH_EXAMPLES, ids=lambda module: module.__name__)
def test_examples(module, kernel):
    failed, attempted = doctest.testmod(module)
    assert attempted > 0
    assert failed == 0
