"""Where the extension module cannot read torch's tensors, Python describes them to it."""

import pickle
import subprocess
import sys

import pytest
import torch

import goptim
from support import assert_same

PROGRAM = """
import torch, goptim

def run():
    generator = torch.Generator().manual_seed(0)
    weights = [torch.rand(70, 64, generator=generator).bfloat16().t(), torch.rand(3, generator=generator)]
    optimizer = goptim.AdamW(weights, state_dtype=torch.int8, rounding="compensated", max_grad_norm=1)
    for _ in range(2):
        for weight in weights:
            weight.grad = torch.rand(weight.shape, generator=generator).to(weight.dtype)
        optimizer.step()
    versions = [weight._version > 0 for weight in weights]
    return weights, optimizer.state_dict()["state"], optimizer.grad_norm, goptim.random.normal(5, seed=1), versions
"""
WITH_A_FAILED_PROBE = """
import pickle, sys
from goptim._runtime import loader
loader.probe_layout = lambda: None
result = run()
assert not loader.loaded().reads_tensors
sys.stdout.buffer.write(pickle.dumps(result))
"""


@pytest.mark.slow
def test_a_failed_probe_gives_the_same_bits(kernel):
    child = subprocess.run([sys.executable, "-c", PROGRAM + WITH_A_FAILED_PROBE], stdout=subprocess.PIPE, check=True)
    scope = {"torch": torch, "goptim": goptim}
    exec(PROGRAM, scope)
    assert_same(pickle.loads(child.stdout), scope["run"]())
