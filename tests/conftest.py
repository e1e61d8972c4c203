import gc
import itertools
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support")

from support import native  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--integration", action="store_true", help="also run the tests marked slow or integration")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--integration"):
        return
    marks = {"integration"} if config.getoption("--slow") else {"integration", "slow"}

    def is_left_out(item):
        return any(mark.name in marks for mark in item.iter_markers())

    config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
    items[:] = itertools.filterfalse(is_left_out, items)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Modules and tests last for the whole run, and the collector would walk them all again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_sessionfinish():
    gc.unfreeze()  # or extension modules report their frozen objects as leaks


@pytest.fixture(autouse=True)
def seeded():
    torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Accelerate's state is global, so one test's device and precision would be the next one's."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(params=["cpu", "mps"] if torch.backends.mps.is_available() else ["cpu"])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def kernel():
    """Fails the test unless a kernel stepped something and torch's path stepped nothing."""
    with native() as count:
        yield count


@pytest.fixture
def set_threads():
    """`torch.set_num_threads`, undone after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
