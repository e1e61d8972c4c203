"""The Go package gives the bits of the Python classes, whose tests compare them with their references."""

import json
import subprocess
from pathlib import Path

import pytest
import torch

from goptim._cli.optimizers import OPTIMIZERS
from goptim._runtime.rules import RULES
from support import native, parameter, require_tool

ROOT = Path(__file__).parents[2]
# The Go package's gradients are dense, and its steps update a weight.
NOT_COMPARED = {"sparse_adam", "adamax_update"}
COMPARED = {name for name, rule in RULES.items() if not rule.private} - NOT_COMPARED


def runs_in_python():
    """Yields each run as the Go program reads it, with the weights that it ends with."""
    for cls in OPTIMIZERS.values():
        for options in cls._family.examples:
            weight = parameter(torch.randn(6, 7))
            optimizer = cls([weight], **options, max_grad_norm=6.0)
            settings = optimizer._groups().settings(optimizer.param_groups[0])
            rule, given = settings.rule, settings.values()
            if rule.name not in COMPARED:
                continue
            grads = torch.randn(8, 6, 7)
            run = {
                "Rule": rule.name,
                "Values": {value.name: float(given[value.name]) for value in rule.values if value.name in given},
                "MaxGradNorm": 6.0,
                "Weights": weight.flatten().tolist(),
                "Grads": grads.flatten(1).tolist(),
            }
            switches = hasattr(optimizer, "eval")
            if switches:
                optimizer.train()
            with native(rows=len(grads)):
                for weight.grad in grads:
                    optimizer.step()
            if switches:
                optimizer.eval()
            yield run, weight.detach().flatten()


@pytest.mark.slow
def test_every_rule_gives_pythons_bits():
    require_tool("go")
    runs, wanted = zip(*runs_in_python(), strict=True)
    assert {run["Rule"] for run in runs} == COMPARED
    command = ["go", "run", "./gosrc/optim/testdata/steps"]
    results = json.loads(subprocess.check_output(command, input=json.dumps(runs), text=True, cwd=ROOT))
    differing = [
        (run["Rule"], run["Values"])
        for run, want, got in zip(runs, wanted, results, strict=True)
        if not torch.equal(torch.tensor(got, dtype=torch.float32), want)
    ]
    assert not differing
