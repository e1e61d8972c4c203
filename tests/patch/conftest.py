import types

import pytest

import goptim
from goptim._patch import tally, worthwhile


@pytest.fixture(autouse=True)
def kernels_however_small(monkeypatch):
    """Most of these tests are too small to be worth a kernel for Muon or for sparse SGD. `undo()` lifts this."""
    monkeypatch.setattr(worthwhile, "_JUDGES", {})
    return monkeypatch


@pytest.fixture
def clock(monkeypatch):
    """Turns the patch on, with an empty tally and a clock that moves only when a test moves it."""
    now = types.SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(tally, "clock", lambda: now.seconds)
    monkeypatch.delenv("RANK", raising=False)
    tally.clear()
    with goptim.patch():
        yield now
    tally.clear()
