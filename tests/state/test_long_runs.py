"""A float32 counter stops at 2**24. The count, and the noise that it keys, must go on."""

import pytest
import torch

import goptim
from support import Subclass, assert_same, clones, parameter, params_of, snapshot, through_disk, train

FULL = 2**24


def aged(optimizer, count=FULL):
    """As after that many steps on gradients of 1."""
    states = {0: dict(step=torch.tensor(float(count)))}
    states[0] |= {key: torch.ones(params_of(optimizer)[0].shape) for key in ("exp_avg", "exp_avg_sq")}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": states})
    return optimizer


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.bfloat16, dict(rounding="stochastic")), (torch.float32, dict(state_dtype=torch.int8))],
    ids=["stochastic", "int8"],
)
def test_weights_keep_moving(dtype, options, kernel):
    weight = parameter(torch.ones(4096, dtype=dtype), 1)
    optimizer = aged(goptim.Adam([weight], lr=1e-4, **options))
    for _ in range(1000):
        optimizer.step()
    assert optimizer.state[weight]["step"].item() == FULL + 1000
    assert weight.float().mean().item() == pytest.approx(0.9, abs=0.002)
    assert (weight < 1).all()


@pytest.mark.parametrize("fused", [None, True])
def test_the_count_survives_a_checkpoint(fused, kernel):
    options = dict(rounding="stochastic", fused=fused)
    unbroken = aged(goptim.Adam([parameter(torch.ones(99, dtype=torch.bfloat16))], **options), FULL - 2)
    train(unbroken, 5)
    resumed = goptim.Adam(clones(params_of(unbroken)), **options)
    resumed.load_state_dict(through_disk(unbroken.state_dict()))
    for optimizer in (unbroken, resumed):
        train(optimizer, 2)
    assert_same(snapshot(resumed), snapshot(unbroken))
    assert resumed.state[params_of(resumed)[0]]["step"].item() == FULL + 5


def test_a_counter_that_only_keys_the_noise_goes_on(kernel):
    weight = parameter(torch.ones(9, dtype=torch.bfloat16))
    optimizer = goptim.SGD([weight], rounding="stochastic")
    train(optimizer, 1)
    optimizer.state[weight]["step"].fill_(FULL - 1)
    train(optimizer, 4)
    assert optimizer.state[weight]["step"].item() == FULL + 3


@pytest.mark.filterwarnings("ignore:goptim steps")
def test_torchs_path_goes_on_counting():
    weight = parameter(torch.ones(3), torch.ones(3).as_subclass(Subclass))
    optimizer = aged(goptim.Adam([weight]), FULL - 1)
    for _ in range(4):
        optimizer.step()
    assert optimizer.state[weight]["step"].item() == FULL + 3


def test_a_functional_counter_goes_on_or_is_warned_of(kernel):
    def stepped(counter):
        weight = torch.ones(3)
        goptim.functional.adam_step([weight], *([torch.ones(3)] for _ in range(3)), [counter], lr=0.1)
        return weight

    wide, narrow = torch.tensor(FULL), torch.tensor(float(FULL))
    for _ in range(3):
        assert_same(stepped(narrow), stepped(wide))
    assert narrow.item() == wide.item() == FULL + 3
    with pytest.warns(UserWarning, match="int64"):
        stepped(torch.full((2,), float(FULL))[0])
