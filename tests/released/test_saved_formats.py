"""Saved state keeps its meaning. These bytes are never updated: a new layout takes a new version and a new test."""

import pytest
import torch

import goptim
from support import assert_close, assert_same, parameter, reference

GROUP = {"params": [0], "lr": 0.1, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0}


def stored(text, dtype):
    return torch.frombuffer(bytearray.fromhex(text), dtype=dtype)


def int8_checkpoint():
    """4,096 weights, in which eight codes and two scales repeat."""
    state = {
        "step": torch.tensor(10.0),
        "quant_version": torch.tensor(1),
        "exp_avg": stored("7f ff 7e 77 f3 01 00 80", torch.int8).repeat(512).view(4096, 1),
        "exp_avg_scale": stored("0000803f 0000f83c", torch.float32).repeat(16),
        "exp_avg_sq": stored("ff fe f7 ef f3 7f 01 00", torch.int8).repeat(512).view(4096, 1),
        "exp_avg_sq_scale": stored("00008040 0000803e", torch.float32).repeat(16),
    }
    return {"state": {0: state}, "param_groups": [GROUP]}


def int8_meaning():
    def spread(values, tops):
        return (torch.tensor(tops).view(2, 1) * torch.tensor(values).repeat(16)).view(-1).repeat(16)

    return {
        "step": torch.tensor(10.0),
        "exp_avg": spread([1, -1, 0.9375, 0.5, -0.375, 1.25 * 2**-16, 0, 0], [1, 2**-5]),
        "exp_avg_sq": spread([1, 0.9375, 0.5, 0.25, 0.375, 2**-16, 1.25 * 2**-32, 0], [4, 0.25]),
    }


def test_int8_version_1_converts_to_these_moments():
    weight = parameter(torch.zeros(4096))
    optimizer = goptim.Adam([weight], state_dtype=torch.float32)
    optimizer.load_state_dict(int8_checkpoint())
    assert_same(optimizer.state[weight], int8_meaning())


def test_int8_version_1_steps_as_these_moments(kernel):
    weight, twin = parameter(torch.zeros(4096), 0), parameter(torch.zeros(4096), 0)
    ours, theirs = goptim.Adam([weight], state_dtype=torch.int8), reference("Adam", [twin], lr=0.1)
    ours.load_state_dict(int8_checkpoint())
    theirs.state[twin] = int8_meaning()
    ours.step()
    theirs.step()
    torch.testing.assert_close(weight, twin, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("dtype", "weights"),
    [(torch.bfloat16, "803f 803f c0bf 803f"), (torch.float16, "003c 003c 00be 003c")],
    ids=str,
)
def test_compensation_means_these_masters(dtype, weights, kernel):
    weight, spacing = parameter(stored(weights, dtype), 0), torch.finfo(dtype).eps
    outward = -1 if dtype == torch.bfloat16 else 1  # bfloat16 counts away from zero, and float16 upward
    masters = torch.tensor([1, 1 + spacing / 4, -1.5 + outward * spacing / 8, 1 - spacing / 2 / 16])
    state = {
        "step": torch.tensor(10.0),
        "exp_avg": torch.zeros(4),
        "exp_avg_sq": torch.ones(4),
        "compensation": stored("0000 0040 0020 00f0", torch.int16),
    }
    optimizer = goptim.Adam([weight], rounding="compensated")
    optimizer.load_state_dict({"state": {0: state}, "param_groups": [GROUP | {"weight_decay": 1}]})
    optimizer.step()
    # L2 decay shows the master to the first moment.
    assert_close(optimizer.state[weight]["exp_avg"] * 10, masters)
