"""Every instruction set and thread count gives the same bits."""

import hashlib
import itertools
import json
import multiprocessing
import os
import platform
import subprocess
import sys

import pytest
import torch

import goptim
from support import FLOATS, VARIANTS, build, declaration, native, parameter

X86 = ["avx512", "avx2", "avx", "sse2"]
NAMES = [*X86, "neon", "portable", "mmx"]
KERNELS = {declaration(*variant): variant for variant in VARIANTS}  # a class and its options for each Go rule


def digest(length, modes):
    """Of the weights, state and norms after two steps of every rule, in each mode and dtype."""
    values = torch.randn(3, length, generator=torch.Generator().manual_seed(0))
    result = hashlib.sha256()
    for (declared, (rule, options)), (state_dtype, rounding) in itertools.product(KERNELS.items(), modes):
        if (state_dtype == torch.int8 and not declared.int8) or all(slot.wide for slot in declared.slots):
            state_dtype = None
        params = [parameter(values[0].to(dtype, copy=True)) for dtype in FLOATS]
        params.append(parameter(values[0, :999].double()))
        mode = {"state_dtype": state_dtype, "rounding": rounding, "max_grad_norm": 10}
        decay = {"weight_decay": 0.1} if any(value.name == "weight_decay" for value in declared.values) else {}
        optimizer = build(rule, params, **decay | options | mode)
        for grad in values[1:]:
            for param in params:
                param.grad = grad[: len(param)].to(param.dtype)
            with native(rows=len(params)):
                optimizer.step()
        state = [value for entry in optimizer.state.values() for value in entry.values()]
        for tensor in (*params, *state, optimizer.grad_norm):
            result.update(tensor.detach().reshape(-1).view(torch.uint8).numpy())
    return result.hexdigest()


def under(name):
    os.environ["GOPTIM_ISA"] = name
    modes = list(itertools.product([*FLOATS, torch.int8], ["nearest", "stochastic", "compensated"]))
    try:
        return {"digest": digest(4500, modes), "isa": goptim.info().isa}
    except (RuntimeError, ValueError) as error:
        return {"error": str(error)}


@pytest.fixture(scope="module")
def outcomes():
    """By the value of GOPTIM_ISA, which a process reads once."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return json.loads(subprocess.run([sys.executable, __file__], env=env, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.slow
def test_every_instruction_set_of_this_cpu_gives_the_same_bits(outcomes):
    runs = {name: outcome for name, outcome in outcomes.items() if "digest" in outcome}
    baseline = "neon" if platform.machine().lower() in ("arm64", "aarch64") else "sse2"
    assert {baseline, "portable", goptim.info().isa} <= runs.keys()
    assert runs == {name: {"isa": name, "digest": runs["portable"]["digest"]} for name in runs}


def test_an_instruction_set_that_the_cpu_lacks_is_a_clear_error(outcomes):
    errors = {name: outcome["error"] for name, outcome in outcomes.items() if "error" in outcome}
    assert "mmx" in errors
    assert "neon" in errors or errors.keys() >= set(X86)
    supported = ", ".join(name for name in NAMES if name not in errors)
    for name, message in errors.items():
        assert message == f'GOPTIM_ISA is "{name}", but this CPU runs only {supported}'


def test_every_thread_count_gives_the_same_bits(set_threads):
    digests = set()
    for count in (1, 2, 3):
        set_threads(count)
        digests.add(digest(200_003, [(None, "compensated"), (torch.bfloat16, "stochastic"), (torch.int8, "nearest")]))
    assert len(digests) == 1


if __name__ == "__main__":
    torch.optim.SGD([torch.ones(1)])  # its slow imports, once for all the children
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    with context.Pool(1, maxtasksperchild=1) as pool:
        print(json.dumps(dict(zip(NAMES, pool.map(under, NAMES, chunksize=1), strict=True))))
