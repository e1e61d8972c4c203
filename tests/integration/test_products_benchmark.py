"""The benchmark's cases for 16-bit passes, at a tiny size."""

import json

import pytest

from goptim.__main__ import main
from support import require_module

pytestmark = pytest.mark.integration


@pytest.mark.parametrize(
    ("case", "package", "contestants"),
    [("run-vit", "timm", ["goptim", "goptim, float32"]), ("gate", "stable_baselines3", ["goptim", "goptim, no gate"])],
)
def test_a_case_pairs_every_round_and_judges_its_bar(capfd, set_threads, case, package, contestants):
    require_module(package)
    assert main(["bench", case, "--shrink", "100", "--rounds", "2", "--json"]) == 0
    (result,) = json.loads(capfd.readouterr().out)["cases"]
    assert [(row["contestant"], row["rounds"]) for row in result["timings"]] == [(name, 2) for name in contestants]
    assert [verdict["met"] in (True, False) for verdict in result["verdicts"]] == [True]
