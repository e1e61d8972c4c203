import pytest

from goptim._runtime import torch_isa


@pytest.fixture(autouse=True)
def lacking_instructions(monkeypatch):
    """So that products are widened, and from the same size, on any machine."""
    monkeypatch.setattr(torch_isa, "has_instructions", lambda dtype: False)
    monkeypatch.setattr(torch_isa, "uses_onednn", lambda dtype: False)
