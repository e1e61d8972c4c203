"""Every call and command line that version 0.1 accepted is still accepted."""

import dataclasses
import json

import pytest
import torch
from released_surface import SURFACE, parameters, resolve

import goptim
from goptim.__main__ import main
from support import parameter

SIGNATURES = json.loads(SURFACE.read_text())
CHANGED_DEFAULTS = {"rounding": repr("auto")}  # each has its upgrade step in the changelog
BENCH_CASES = """
    gpt2 bf16 fp16 bf16-state adamax avx2 clip stochastic compensated int8 int8-peers subnormal mps mlp lora resnet50
    flat-50m flat-500m gpt2-1t mlp-1t lora-1t resnet50-1t flat-50m-1t flat-500m-1t transposed expanded sliced
    int8-transposed int8-resnet50 mixed-fp32 mixed-bf16 float64 step-memory backward-memory int8-stochastic
    int8-compensated bf16-compensated small-tensors small-complex dtensors policy backward-groups rule-adam rule-adamax
    rule-adadelta rule-adafactor rule-adagrad rule-asgd rule-lion rule-muon rule-nadam rule-radam rule-rmsprop
    rule-rprop rule-adamwschedulefree rule-sgd sparse-adam sparse-adam-skewed sparse-adagrad sparse-sgd sparse-rows
    clip-alone clip-idle run-fused run-default run-ppo run-lora run-timm run-sparse run-lengths run-workers run-tensor
    run-flat uniform normal exponential stable offload offload-master offload-bf16 gpu gpu-fused gpu-bf16 gpu-bf16-fused
"""


def of_kind(signature, kind):
    return [entry for entry in signature if entry["kind"] == kind]


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_released_call_binds_as_it_did(name):
    released, current = SIGNATURES[name], parameters(resolve(name))
    positional = of_kind(released, "POSITIONAL_OR_KEYWORD")
    assert current[: len(positional)] == positional
    defaults = {entry["name"]: entry["default"] for entry in current}
    for entry in of_kind(released, "KEYWORD_ONLY"):
        changed = CHANGED_DEFAULTS.get(entry["name"], entry["default"])
        assert defaults.get(entry["name"]) in (entry["default"], changed), entry["name"]
    added = [entry for entry in current if entry["name"] not in {entry["name"] for entry in released}]
    assert [entry for entry in added if "_empty" in entry["default"] and not entry["kind"].startswith("VAR")] == []


def test_released_names_are_exported():
    modules = {"": goptim, "functional": goptim.functional, "random": goptim.random}
    for name in [*SIGNATURES, "functional", "random", "__version__"]:
        owner, _, attribute = name.rpartition(".")
        assert owner not in modules or attribute in modules[owner].__all__


@pytest.mark.parametrize("rule", ["AdamW", "Adam", "Adamax", "CPUAdam"])
def test_options_are_attributes(rule):
    options = dict(state_dtype=torch.bfloat16, bias_correction=False, max_grad_norm=2.0, rounding="stochastic", seed=5)
    optimizer = getattr(goptim, rule)([parameter(torch.zeros(2))], **options)
    assert {name: getattr(optimizer, name) for name in options} == options
    assert (optimizer.grad_norm, optimizer.skipped_steps, optimizer.offload, optimizer.lazy) == (None, 0, False, False)


def test_results_keep_their_fields():
    optimizer = goptim.AdamW([parameter(torch.zeros(2))])
    (route,) = goptim.explain(optimizer)
    assert tuple(route) == (route.name, route.backend, route.reason) == ("0", goptim.info().isa, "")
    assert list(dataclasses.asdict(goptim.info()))[:4] == ["version", "isa", "threads", "metal"]
    handle = goptim.step_in_backward(optimizer)
    with handle.paused():
        handle.remove()


@pytest.mark.parametrize(
    "arguments",
    [
        ["info"],
        ["check"],
        ["bench", *BENCH_CASES.split()],
        ["bench", "--all", "--threads", "1", "--rounds", "2", "--shrink", "3", "--json"],
    ],
    ids=["info", "check", "bench cases", "bench flags"],
)
def test_a_released_command_line_parses(arguments, capsys):
    """A last `--help` ends the command once all before it has been read."""
    with pytest.raises(SystemExit, match="0"):
        main([*arguments, "--help"])
    usage = capsys.readouterr().out
    assert all(flag in usage for flag in arguments if flag.startswith("--"))
