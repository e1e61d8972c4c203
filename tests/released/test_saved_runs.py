"""What version 0.1 saved loads whole, and resumes to the bits that it reached itself."""

import json
import pickle
import tarfile

import pytest
import torch
import torch.distributed as dist
from released_modes import (
    AFTER_SAVING,
    ARCHIVE,
    DIGESTS,
    MODES,
    SHARDED_MODES,
    build,
    digest,
    load_distributed,
    start,
    train,
)

import goptim
from support import native
from workers import Workers

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # advice on the risky modes
every_mode = pytest.mark.parametrize("name", MODES)
two_ranks = Workers(2)

PINNED = json.loads(DIGESTS.read_text())


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


def resumed(optimizer):
    with native(rows=3 * len(AFTER_SAVING)):
        train(optimizer, AFTER_SAVING)
    return digest(optimizer)


def assert_resumes(optimizer, name):
    assert digest(optimizer) == PINNED["whole"][name]["saved"]
    assert resumed(optimizer) == PINNED["whole"][name]["resumed"]


@every_mode
def test_a_new_run_has_the_released_bits(name):
    assert_resumes(start(MODES[name])[1], name)


@every_mode
def test_a_checkpoint_resumes(name, saved):
    checkpoint = torch.load(saved / name / "checkpoint.pt", weights_only=True)
    model, optimizer = build(MODES[name])
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    assert_resumes(optimizer, name)


@every_mode
def test_a_pickled_optimizer_resumes(name, saved):
    optimizer = pickle.loads((saved / name / "optimizer.pickle").read_bytes())
    assert type(optimizer) is getattr(goptim, MODES[name].rule)
    assert_resumes(optimizer, name)


@every_mode
def test_a_distributed_checkpoint_resumes(name, saved):
    model, optimizer = build(MODES[name])
    load_distributed(model, optimizer, saved / name / "unsharded")
    assert_resumes(optimizer, name)


def draws_noise(mode):
    narrow_moments = mode.options.get("state_dtype") in (torch.bfloat16, torch.float16)
    return "stochastic" in mode.roundings or ("compensated" in mode.roundings and narrow_moments)


@pytest.mark.integration
@pytest.mark.parametrize("name", SHARDED_MODES)
@two_ranks
def test_a_sharded_checkpoint_resumes(name, saved):
    """Version 0.1 gave every shard the noise of the first, so the other shards' noise is not pinned."""
    pinned = PINNED[f"rank{dist.get_rank()}"][name]
    model, optimizer = build(MODES[name], sharded=True)
    load_distributed(model, optimizer, saved / name / "sharded")
    assert digest(optimizer) == pinned["saved"]
    reached = resumed(optimizer)
    if dist.get_rank() == 0 or not draws_noise(MODES[name]):
        assert reached == pinned["resumed"]


@pytest.mark.parametrize("name", [name for name, mode in SHARDED_MODES.items() if mode.roundings == {"nearest"}][::5])
def test_a_sharded_checkpoint_resumes_unsharded(name, saved):
    model, optimizer = build(MODES[name])
    load_distributed(model, optimizer, saved / name / "sharded")
    assert_resumes(optimizer, name)
