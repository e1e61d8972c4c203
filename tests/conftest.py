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
    parser.addoption("--integration", action="store_true", help="also run the tests marked integration")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--integration"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("integration")])
        items[:] = [item for item in items if not item.get_closest_marker("integration")]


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
