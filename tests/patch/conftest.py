import pytest

from goptim._patch import worthwhile


@pytest.fixture(autouse=True)
def kernels_however_small(monkeypatch):
    """Most of these tests are too small to be worth a kernel for Muon or for sparse SGD. `undo()` lifts this."""
    monkeypatch.setattr(worthwhile, "_JUDGES", {})
    return monkeypatch
