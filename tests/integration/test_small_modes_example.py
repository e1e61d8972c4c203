"""The example that compares the smallest modes' held-out loss, on a stand-in of one small layer."""

import importlib
import re
import sys
from pathlib import Path

import pytest

from support import require_module

pytestmark = pytest.mark.integration


def test_every_mode_learns_and_keeps_the_bytes_that_it_should(tmp_path, monkeypatch, capsys, kernel):
    transformers = require_module("transformers")
    transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=32, n_layer=1, n_head=1)).save_pretrained(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    monkeypatch.setattr(sys, "argv", ["example", f"--model={tmp_path}", "--steps=3", "--held-out=2"])
    importlib.import_module("finetune_small_modes").main()

    output = capsys.readouterr().out
    before, *after = (float(loss) for loss in re.findall(r"held-out loss(?: before:)? ([\d.]+)", output))
    sizes = [float(size) for size in re.findall(r"([\d.]+) bytes per parameter", output)]
    assert sizes == pytest.approx([16, 6.06, 8.06, 4.06], abs=0.03)
    assert max(after) < before
    assert after[3] == after[1]  # stepping in backward changes no bit
