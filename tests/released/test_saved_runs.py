"""What a release saved loads whole, and goes on: to the bits that it reached itself, unless it rounds at random."""

import dataclasses
import functools
import json
import pickle
import tarfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from released_modes import MODES, NARROW
from released_runs import AFTER_SAVING, build, digest, load_distributed, params_of, resumed_digest, start, train

import goptim
from support import native
from workers import Workers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # advice on the risky modes
two_ranks = Workers(2)

HERE = Path(__file__).parent
FORMER_DEFAULTS = {"rounding": "nearest"}
NOTED = ("state_dtype", "max_grad_norm", "seed", "lazy")


def modes(wanted=lambda mode: True, commit="", every=1):
    names = [name for name, mode in MODES.items() if name.startswith(commit) and wanted(mode)]
    return pytest.mark.parametrize("name", names[::every])


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    for path in HERE.glob("*/saved.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(folder / path.parent.name, filter="data")
    return folder


@functools.cache
def digests(commit):
    return json.loads((HERE / commit / "saved.json").read_text())


def pinned(name, holder="whole"):
    commit, _, mode = name.partition("/")
    return digests(commit)[holder][mode]


def loaded(mode, folder, **keywords):
    checkpoint = torch.load(folder / "checkpoint.pt", weights_only=True)
    for group in checkpoint["optimizer"]["param_groups"]:  # a mode without overrides drops the saved ones
        for option in {"rounding", "state_dtype"} - mode.overrides.keys():
            group.pop(option, None)
    model, optimizer = build(mode, **keywords)
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    return optimizer


def weights(optimizer):
    whole = [param.full_tensor() if hasattr(param, "full_tensor") else param for param in params_of(optimizer)]
    return torch.cat([weight.detach().flatten().to(torch.complex128) for weight in whole])


def movement(mode, optimizer):
    before = weights(optimizer)
    with native(rows=None if mode.rule == "Muon" else 3 * len(AFTER_SAVING)):
        train(mode, optimizer, AFTER_SAVING)
    return weights(optimizer) - before


def assert_moves_as_in_float32(moved, mode, folder):
    """The same checkpoint, resumed with nothing stored in under 32 bits, is free of noise."""
    exact = {option: value for option, value in mode.options.items() if option not in ("rounding", "state_dtype")}
    dtype = torch.promote_types(mode.dtype, torch.float32)
    twin = dataclasses.replace(mode, dtype=dtype, options=exact, overrides={})
    optimizer = loaded(twin, folder, rounding="nearest", state_dtype=None)
    want = movement(twin, optimizer)
    from_state = 0.15 * want.norm()
    from_weights = 0.75 * torch.finfo(mode.dtype).eps * weights(optimizer).norm()  # three roundings
    assert (moved - want).norm() < from_state + from_weights


def assert_resumes(optimizer, name, saved, holder="whole"):
    mode = MODES[name]
    assert digest(optimizer) == pinned(name, holder)["saved"]
    moved = movement(mode, optimizer)
    if mode.noisy or mode.rule == "Muon":
        assert_moves_as_in_float32(moved, mode, saved / name)
    if not mode.noisy:
        assert resumed_digest(mode, optimizer) == pinned(name, holder)["resumed"]


@modes(lambda mode: not mode.noisy and mode.rule != "Muon")
def test_a_new_run_has_the_released_bits(name, saved):
    assert_resumes(start(MODES[name], **FORMER_DEFAULTS)[1], name, saved)


@modes()
def test_a_checkpoint_resumes(name, saved):
    assert_resumes(loaded(MODES[name], saved / name, **FORMER_DEFAULTS), name, saved)


@modes(lambda mode: "rounding" not in mode.options and {mode.dtype, mode.options.get("state_dtype")} & {*NARROW})
def test_a_checkpoint_resumes_under_the_default_rounding(name, saved):
    optimizer = loaded(MODES[name], saved / name)
    assert digest(optimizer) == pinned(name)["saved"]
    assert_moves_as_in_float32(movement(MODES[name], optimizer), MODES[name], saved / name)


@modes(lambda mode: mode.options.keys() & NOTED, "c14c867")
def test_a_checkpoint_restores_the_options_that_a_resumed_run_lacks(name, saved):
    mode = MODES[name]
    bare = dataclasses.replace(mode, options={key: value for key, value in mode.options.items() if key not in NOTED})
    optimizer = loaded(bare, saved / name, **FORMER_DEFAULTS)
    assert all(getattr(optimizer, option) == mode.options[option] for option in mode.options.keys() & NOTED)
    assert_resumes(optimizer, name, saved)


@modes()
def test_a_pickled_optimizer_resumes(name, saved):
    mode = MODES[name]
    optimizer = pickle.loads((saved / name / "optimizer.pickle").read_bytes())
    assert type(optimizer) is getattr(goptim, mode.rule)
    for option in mode.options.keys() & {"rounding", *NOTED} - {"seed"}:
        assert getattr(optimizer, option) == mode.options[option]
    assert optimizer.seed == mode.options.get("seed", 0) % 2**64
    assert_resumes(optimizer, name, saved)


@modes()
def test_a_distributed_checkpoint_resumes(name, saved):
    model, optimizer = build(MODES[name], **FORMER_DEFAULTS)
    load_distributed(MODES[name], model, optimizer, saved / name / "unsharded")
    assert_resumes(optimizer, name, saved)


@pytest.mark.integration
@modes(lambda mode: mode.sharded)
@two_ranks
def test_a_sharded_checkpoint_resumes(name, saved):
    model, optimizer = build(MODES[name], sharded=True, **FORMER_DEFAULTS)
    load_distributed(MODES[name], model, optimizer, saved / name / "sharded")
    assert_resumes(optimizer, name, saved, f"rank{dist.get_rank()}")


@modes(lambda mode: mode.sharded and not mode.noisy and "compensated" not in str(mode.groups), every=5)
def test_a_sharded_checkpoint_resumes_unsharded(name, saved):
    model, optimizer = build(MODES[name], **FORMER_DEFAULTS)
    load_distributed(MODES[name], model, optimizer, saved / name / "sharded")
    assert_resumes(optimizer, name, saved)
