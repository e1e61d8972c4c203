"""Frameworks, launchers and torch.compile under `python -m goptim run` and `patch`."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import regression
import torch
import unedited
from regression import assert_trained_alike, network
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from unedited import HALFWAY, STEPS

import goptim
from goptim.__main__ import main
from support import assert_follows, assert_same, clones, native, random_params, require_module, set_grads
from workers import Workers

pytestmark = pytest.mark.integration

RUN = ["-m", "goptim", "run"]
LAUNCHED = Path(__file__).with_name("launched.py")
ON_A_KERNEL = rf".* {goptim.info().isa}\n"  # the rest of a row of the summary


def stderr_of(*arguments):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment, timeout=900)
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.fixture(scope="module")
def under_run(tmp_path_factory):
    for framework in ("transformers", "lightning", "timm", "stable_baselines3"):
        require_module(framework)
    folder = tmp_path_factory.mktemp("run")
    summary = stderr_of(*RUN, unedited.__file__, folder)
    return torch.load(folder / "weights.pt"), summary


@pytest.mark.parametrize(
    ("name", "optimizer", "steps"),
    [
        ("trainer", "AdamW", STEPS + HALFWAY),
        ("lightning", "RMSprop", 2 * STEPS),
        ("timm", "SGD", STEPS + HALFWAY),
        ("subclass", "Decaying", STEPS + HALFWAY),
        ("stable_baselines3", "Adam", STEPS + HALFWAY),
    ],
)
def test_a_framework_runs_and_resumes_on_the_kernels(under_run, name, optimizer, steps, tmp_path):
    weights, summary = under_run
    whole, resumed = weights[name]
    assert re.search(rf"goptim: \S+\.{optimizer} +{steps} {ON_A_KERNEL}", summary)
    assert "left alone" not in summary
    assert_same(resumed, whole)
    assert_trained_alike(whole, unedited.PROGRAMS[name](tmp_path)[0])


def test_a_pinn_runs_and_resumes_on_the_kernel(under_run, tmp_path):
    weights, summary = under_run
    whole, resumed = weights["pinn"]
    assert re.search(rf"goptim: torch.optim.LBFGS +{STEPS + HALFWAY} {ON_A_KERNEL}", summary)
    assert_same(resumed, whole)
    torch.testing.assert_close(whole, unedited.pinn(tmp_path)[0], rtol=0, atol=1e-4)


@pytest.mark.skipif(sys.platform == "win32", reason="needs gloo over loopback")
@pytest.mark.parametrize("run_first", [True, False])
def test_torchrun(tmp_path, run_first):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    summary = stderr_of(*(RUN + torchrun if run_first else torchrun + RUN), LAUNCHED, tmp_path / "store")
    assert sorted(re.findall(rf"goptim \(rank (\d)\): torch.optim.AdamW +{STEPS} {ON_A_KERNEL}", summary)) == ["0", "1"]


def test_accelerate_launch_and_a_spawned_worker():
    require_module("accelerate")
    summary = stderr_of(*RUN, "accelerate", "launch", "--cpu", "--num_processes=1", LAUNCHED, "spawn")
    assert re.search(rf"goptim \(process \d+\): torch.optim.AdamW +{STEPS} {ON_A_KERNEL}", summary)
    assert "goptim: No optimizer stepped in this process" in summary


@pytest.mark.skipif(sys.platform == "win32", reason="needs gloo over loopback")
@Workers(2, env={"OMP_NUM_THREADS": "1"})
def test_fsdp2_steps_on_the_kernels_and_clips_with_torchs_code():
    def fit():
        model = fully_shard(network(), mesh=init_device_mesh("cpu", (2,)))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        regression.fit(model, optimizer, before_step=lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1))
        return regression.weights(model)

    with goptim.patch(), native(rows=4 * regression.STEPS):
        patched = fit()
    assert_trained_alike(patched, fit())


def test_a_compiled_step_is_torchs_and_a_step_outside_the_graph_is_ours():
    params = random_params()
    patched, plain = torch.optim.AdamW(params), torch.optim.AdamW(clones(params))
    graphs = []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    def step(optimizer):
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        optimizer.step()
        optimizer.zero_grad()

    def fit(optimizer, step, seeds):
        for seed in seeds:
            set_grads(optimizer.param_groups[0]["params"], seed)
            step(optimizer)

    with goptim.patch():
        with native(rows=0):
            fit(patched, torch.compile(step, backend=backend), (0, 1))
        with native(rows=len(params)):
            fit(patched, step, (2,))
    fit(plain, step, (0, 1, 2))
    assert_follows(patched, plain)
    assert any("sqrt" in code for code in graphs)


@pytest.mark.skipif(sys.platform == "win32", reason="its workers are forked")
def test_the_benchmark_of_whole_iterations(capfd, set_threads):
    assert main(["bench", "run-workers", "--shrink", "100", "--rounds", "3", "--threads", "1", "--json"]) == 0
    (result,) = json.loads(capfd.readouterr().out)["cases"]
    assert [(row["contestant"], row["rounds"]) for row in result["timings"]] == [("goptim", 3), ("torch", 3)]
    assert (result["verdicts"][0]["bar"], result["verdicts"][0]["met"]) == ("ends on torch's weights", True)
    assert any(re.fullmatch(f"torch.optim.AdamW +5 {ON_A_KERNEL}", f"{note}\n") for note in result["notes"])
