"""The example that fine-tunes SmolLM2 as it loads, on a stand-in of one small layer."""

import contextlib
import importlib
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import goptim
from support import require_module

pytestmark = pytest.mark.integration


def in_this_process(function):
    """Quicker than a new one, and it leaves neither the patch nor the pool behind."""
    patch = goptim.patch
    with contextlib.ExitStack() as undo:
        undo.enter_context(mock.patch.object(goptim, "patch", lambda: undo.enter_context(patch())))
        undo.enter_context(mock.patch.object(goptim, "reuse_memory"))
        return function()


def test_the_default_learns_in_bfloat16_as_float32_does_and_nearest_does_not(tmp_path, monkeypatch, capsys, kernel):
    transformers = require_module("transformers")
    sizes = dict(vocab_size=384, hidden_size=64, intermediate_size=128, num_hidden_layers=1, num_attention_heads=2)
    config = transformers.LlamaConfig(**sizes, num_key_value_heads=1, initializer_range=0.1)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    monkeypatch.setattr(sys, "argv", ["example", f"--model={tmp_path}", "--length=32"])
    example = importlib.import_module("finetune_smollm2")
    monkeypatch.setattr(example, "in_new_process", in_this_process)
    example.main()

    output = capsys.readouterr().out
    assert re.findall(r"passes in (.+), [\d.]+ s an iteration", output) == [*["bfloat16"] * 2, "float32", "bfloat16"]
    default, nearest = map(int, re.findall(r"gains (-?\d+)% of what float32 gains", output))
    assert 90 <= default <= 110
    assert nearest < 30
