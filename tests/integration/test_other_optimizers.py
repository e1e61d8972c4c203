"""The summary and `explain`, on the real optimizers of other libraries."""

import re

import pytest
import torch

import goptim
from goptim._patch import tally
from support import parameter, require_module

pytestmark = pytest.mark.integration


@pytest.mark.parametrize(
    ("package", "name", "state"),
    [
        ("bitsandbytes", "AdamW", "524 kB"),
        ("bitsandbytes", "AdamW8bit", "135 kB"),
        ("torchao", "AdamW8bit", "135 kB"),
    ],
)
def test_the_row_and_the_replacement(package, name, state):
    theirs, ours, torchs = ([parameter(torch.ones(256, 256), 1)] for _ in range(3))
    tally.clear()
    with goptim.patch(), torch.compiler.set_stance("force_eager"):
        optimizer = getattr(require_module(f"{package}.optim"), name)(theirs, lr=0.01, weight_decay=0.1)
        optimizer.step()
        torch.optim.AdamW(torchs).step()
    text = goptim.summary()
    assert re.search(rf"{package}.optim.{name} +1 .* {state}  left alone", text)
    assert re.search(rf"torch.optim.AdamW +1 .* {goptim.info().isa}", text)
    assert re.match(f"1 parameter with {state} of state", str(goptim.explain(optimizer)))
    (line,) = re.findall("Its replacement is (.*)", text)
    assert ("int8" in line) == ("8bit" in name)
    eval(line, {"goptim": goptim, "torch": torch, "params": ours}).step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)
