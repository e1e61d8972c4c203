import pytest
from devices import REAL, real, simulated

_REAL = {"real": real} if REAL else {}
_LATE = {"late": simulated}
_SHUFFLED = {f"shuffled-{seed}": lambda seed=seed: simulated(seed) for seed in range(2)}


def _fixture(devices):
    @pytest.fixture(params=devices)
    def chosen(request):
        with devices[request.param]() as gpu:
            yield gpu

    return chosen


gpu = _fixture(_LATE | _REAL)
"""The simulated device with queues that run as late as is legal, and the real one if there is one."""

any_gpu = _fixture(_LATE | _SHUFFLED | _REAL)
"""Those, and simulated devices whose queues run in a seeded random order."""


@pytest.fixture
def simulation():
    with simulated() as gpu:
        yield gpu
