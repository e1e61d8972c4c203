import importlib
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import goptim
from goptim.__main__ import main
from goptim._cli.optimizers import OPTIMIZERS
from goptim._runtime import library as _library
from support import VARIANTS, declaration, require_module

EXAMPLES = Path(__file__).parents[2] / "examples"
PNG = b"\x89PNG"


@pytest.fixture
def example(monkeypatch):
    """Imports an example as if it were started with these arguments."""
    monkeypatch.syspath_prepend(EXAMPLES)

    def load(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return importlib.import_module(name)

    return load


def test_the_demo_learns_on_a_kernel(example, kernel, capsys):
    example("demo", "--steps", 10).main()
    output = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"^ +\d+ +[\d.]+ +([\d.]+)$", output, re.MULTILINE)]
    assert len(losses) == 10
    assert losses[-1] < 0.8 * losses[0]
    assert f"on the {goptim.info().isa} kernel" in output


def test_the_demo_fails_if_the_losses_part(example, monkeypatch):
    monkeypatch.setattr(_library, "step", lambda *_, **__: None)
    with pytest.raises(SystemExit, match="the losses part at step 2"):
        example("demo", "--steps", 10).main()


def test_the_model_cannot_see_the_bytes_that_it_predicts(example):
    block, x = example("char_model").Block(64), torch.randn(1, 8, 64, requires_grad=True)
    block(x)[0, 3].square().sum().backward()
    assert x.grad[0].any(dim=1).tolist() == [True] * 4 + [False] * 4


def test_each_mode_keeps_the_bytes_that_it_should(example):
    modes, mode_costs = example("modes").MODES, example("mode_costs")
    costs = mode_costs.step_costs(list(modes), width=64)
    sizes = {name: cost["bytes_per_parameter"] for name, cost in costs.items()}
    expected = {"fp32": 16, "clip": 16, "stochastic": 8, "compensated": 14, "in-backward": 12, "torch-bf16": 8}
    assert sizes == pytest.approx(expected | {"int8": 10.1}, abs=0.1)


def test_the_8_bit_comparison_has_a_recipe_for_each_rule_that_offers_it(example):
    recipes = example("compare_int8_state").RECIPES.values()
    compared = {declaration(*recipe) for recipe in recipes if recipe[0] in OPTIMIZERS}
    assert {name for name, _ in recipes} - OPTIMIZERS.keys() == {"Lamb", "Lars", "RMSpropTF"}  # written in Python
    offered = {declaration(*variant) for variant in VARIANTS}
    assert compared == {rule for rule in offered if rule.int8 and rule.slots}


@pytest.mark.integration
def test_the_8_bit_comparison_fails_on_a_gap(example, kernel, monkeypatch, capsys):
    script = example("compare_int8_state", "--steps", 3, "--rules", "schedule-free")
    monkeypatch.setattr(script, "LARGEST_GAP", -1)
    with pytest.raises(SystemExit, match="with schedule-free"):
        script.main()
    assert re.search(r"\| schedule-free \| \d\.\d+ \| \d\.\d+ \|", capsys.readouterr().out)


@pytest.mark.integration
def test_compare_modes_writes_its_three_files(tmp_path):
    require_module("matplotlib")
    options = "--steps", "10", "--seeds", "1", "--jobs", "1", "--width", "64", "--modes", "stochastic", "in-backward"
    subprocess.run([sys.executable, EXAMPLES / "compare_modes.py", tmp_path, *options], check=True, timeout=900)
    modes = json.loads((tmp_path / "modes.json").read_text())["modes"]
    assert modes["in-backward"]["curve"] == modes["fp32"]["curve"]
    assert 0 < abs(modes["stochastic"]["gap"]) < 0.01
    assert all(mode["label"] in (tmp_path / "modes.md").read_text() for mode in modes.values())
    assert (tmp_path / "modes.png").read_bytes().startswith(PNG)


@pytest.mark.integration
def test_the_chart_reads_the_benchmarks_json(example, tmp_path, capfd):
    require_module("matplotlib")
    assert main(["bench", "adamax", "uniform", "--shrink", "2000", "--rounds", "1", "--json"]) == 0
    results, image = tmp_path / "results.json", tmp_path / "chart.png"
    results.write_text(capfd.readouterr().out)
    example("plot_performance", results, image).main()
    assert image.read_bytes().startswith(PNG)
    with pytest.raises(SystemExit, match="2"):
        example("plot_performance", results, image, "gpt2").main()


@pytest.mark.integration
def test_time_finetuning_times_three_optimizers(example, kernel, tmp_path, capsys):
    transformers = require_module("transformers")
    config = transformers.GPT2Config(vocab_size=384, n_embd=16, n_layer=1, n_head=1, bos_token_id=1, eos_token_id=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    example("time_finetuning", "--model", tmp_path, "--length", 8, "--rounds", 1).main()
    rows = capsys.readouterr().out.splitlines()[-3:]
    assert [row[:14].strip() for row in rows] == ["torch default", "torch fused", "goptim"]
