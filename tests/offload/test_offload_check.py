"""`python -m goptim check` verifies offloading wherever there is a GPU."""

import pytest

import goptim
from goptim.__main__ import main
from goptim._cli import check
from goptim._runtime import library


@pytest.fixture
def only_offload(simulation, monkeypatch):
    monkeypatch.setattr(library, "isas", list)
    monkeypatch.setattr(check, "accelerator", lambda: simulation.device)
    monkeypatch.setattr(check.offload, "OPTIMIZERS", {"AdamW": goptim.AdamW})
    return simulation


def test_check_passes_on_a_sound_device(only_offload, capsys):
    assert main(["check"]) == 0
    assert "offload   ok" in capsys.readouterr().out


def test_check_fails_when_a_stream_does_not_wait(only_offload, monkeypatch, capsys):
    monkeypatch.setattr("simulated.Stream.wait_event", lambda stream, event: None)
    assert main(["check"]) == 1
    assert "differs from the same step's on the CPU" in capsys.readouterr().out
