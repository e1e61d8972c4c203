"""Checkpoints that bitsandbytes wrote load without it, and their runs go on."""

import contextlib
import sys
from unittest import mock

import pytest
import torch

import goptim
from goptim._state import pieces
from support import (
    assert_close,
    assert_same,
    clones,
    native,
    parameter,
    params_of,
    random_params,
    refused,
    require_module,
    snapshot,
    through_disk,
    train,
)

pytestmark = pytest.mark.integration

SHAPES = [(67, 131), (5,)]  # the first ends in a partial block, and the second stays 32-bit
NESTED = "__bnb_optimizer_quant_state__"
LEVEL = 1 / 8  # the widest gap between two of our codes, relative to the lower


def theirs(name, dtype=torch.float32, **options):
    params = random_params(dtype, shapes=SHAPES)
    optimizer = getattr(require_module("bitsandbytes.optim"), name)(params, **dict(lr=0.01, weight_decay=0.5) | options)
    train(optimizer, 3)
    return optimizer


@contextlib.contextmanager
def without_bitsandbytes():
    hidden = {name: None for name in sys.modules if name.partition(".")[0] == "bitsandbytes"}
    with mock.patch.dict(sys.modules, hidden):
        yield


def loaded(source, rule, folder, **options):
    torch.save(source.state_dict(), folder / "optimizer.pt")
    with without_bitsandbytes():
        ours = getattr(goptim, rule)(clones(params_of(source)), **options)
        ours.load_state_dict(torch.load(folder / "optimizer.pt", weights_only=True))
    return ours


def movements(ours, source, steps):
    before = torch.cat([param.detach().float().flatten() for param in params_of(source)])
    with without_bitsandbytes(), native(rows=steps * len(SHAPES)):
        train(ours, steps, first=3)
    train(source, steps, first=3)
    return [torch.cat([param.detach().flatten() for param in params_of(one)]) - before for one in (ours, source)]


PAIRS = [("AdamW", "AdamW"), ("Adam", "Adam"), ("Adam", "AdamW"), ("AdamW", "CPUAdam"), ("Lion", "Lion")]


@pytest.mark.parametrize(("name", "rule"), PAIRS)
def test_a_32_bit_run_goes_on_as_it_would_have(name, rule, tmp_path):
    source = theirs(f"{name}32bit", betas=(0.8, 0.95))
    ours = loaded(source, rule, tmp_path)
    assert ours.state_dtype is None
    assert_close(*movements(ours, source, steps=3))
    fresh = getattr(goptim, rule)(clones(params_of(ours)))
    fresh.step()
    assert [state.keys() for state in ours.state.values()] == [state.keys() for state in fresh.state.values()]


@pytest.mark.parametrize(("name", "rule"), PAIRS)
def test_8_bit_moments_widen_to_the_values_that_its_next_step_reads(name, rule, tmp_path):
    source = theirs(f"{name}8bit")
    with mock.patch.object(pieces, "PIECE", 2048):
        ours = loaded(source, rule, tmp_path, state_dtype=torch.float32)
    assert_close(*movements(ours, source, steps=1))


@pytest.mark.parametrize(("name", "rule"), [("AdamW8bit", "AdamW"), ("PagedAdamW8bit", "AdamW"), ("Lion8bit", "Lion")])
@pytest.mark.filterwarnings("ignore:Paged optimizers")
def test_an_8_bit_run_goes_on_in_8_bits(name, rule, tmp_path):
    source = theirs(name)
    ours = loaded(source, rule, tmp_path)
    assert [state["exp_avg"].dtype for state in ours.state.values()] == [torch.int8, torch.float32]
    got, want = movements(ours, source, steps=3)
    error = (got - want).norm() / want.norm()
    assert error < LEVEL
    restarted = getattr(goptim, rule)(clones(params_of(source)), lr=0.01, weight_decay=0.5)
    got, want = movements(restarted, source, steps=3)
    assert (got - want).norm() / want.norm() > 3 * error


def test_the_moments_of_bfloat16_weights_load_whole(tmp_path):
    source = theirs("AdamW32bit", torch.bfloat16)
    ours = loaded(source, "AdamW", tmp_path)
    for got, want in zip(ours.state.values(), source.state.values(), strict=True):
        assert_same([got["exp_avg"], got["exp_avg_sq"], got["step"].item()], [want["state1"], want["state2"], 3.0])


def test_the_layout_of_older_releases_loads():
    """They nested nothing, and had blocks of 2,048."""
    functional = require_module("bitsandbytes.functional")
    source = theirs("Lion8bit")
    checkpoint = through_disk(source.state_dict())
    for state in checkpoint["state"].values():
        state |= state.pop(NESTED)
    state = checkpoint["state"][0]
    state["state1"], details = functional.quantize_blockwise(torch.randn(SHAPES[0]), state["qmap1"], blocksize=2048)
    state["absmax1"] = details.absmax
    ours = goptim.Lion(params_of(source), state_dtype=None)
    ours.load_state_dict(checkpoint)
    assert_close(snapshot(ours)[0][1]["exp_avg"], functional.dequantize_blockwise(state["state1"], details))


def test_it_widens_with_a_warning_where_8_bits_cannot_work():
    source = theirs("AdamW8bit")
    ours = goptim.AdamW([parameter(param.detach().to("meta")) for param in params_of(source)])
    with pytest.warns(UserWarning, match="state_dtype=torch.int8"):
        ours.load_state_dict(source.state_dict())
    assert {state["exp_avg"].dtype for state in ours.state.values()} == {torch.float32}


@pytest.mark.parametrize(
    ("name", "options", "rule"),
    [
        ("AdamW8bit", {}, "Lion"),
        ("AdamW8bit", {}, "Adamax"),
        ("Lion8bit", {}, "AdamW"),
        ("AdEMAMix8bit", {}, "AdamW"),
        ("LAMB", {}, "AdamW"),
        ("SGD8bit", {"momentum": 0.9}, "Lion"),
        ("SGD", {"momentum": 0.9, "dampening": 0.1}, "Lion"),
        ("SGD8bit", {"momentum": 0.9, "dampening": 0.9}, "Lion"),
        ("SGD", {"momentum": 0.5, "dampening": 0.6}, "Lion"),
        ("SGD8bit", {"momentum": 0.9}, "SGD"),
        ("RMSprop", {"alpha": 0.9, "momentum": 0.99}, "Lion"),
        ("RMSprop8bit", {}, "Lion"),
    ],
)
def test_another_rules_state_is_refused(name, options, rule):
    source = theirs(name, **options)
    ours = getattr(goptim, rule)(params_of(source))
    with refused(ours, RuntimeError, "parameter 0: .*bitsandbytes"):
        ours.load_state_dict(source.state_dict())
    assert ours.state_dtype is None


def test_a_lion_whose_betas_could_be_sgds_loads_where_the_constructor_has_them_too(tmp_path):
    source = theirs("Lion32bit", betas=(0.9, 0.9))
    with pytest.raises(RuntimeError, match=r"pass betas=\(0.9, 0.9\)"):
        loaded(source, "Lion", tmp_path)
    assert_close(*movements(loaded(source, "Lion", tmp_path, betas=(0.9, 0.9)), source, steps=3))


def test_state_that_is_filled_in_after_the_first_step_is_refused():
    source = theirs("Lion32bit")
    ours = goptim.Lion(params_of(source))
    ours.step()
    ours.state.update(source.state)
    with refused(ours, RuntimeError, "parameter 0: .*bitsandbytes"):
        ours.step()


@pytest.mark.parametrize(
    ("key", "damage"),
    [
        ("absmax1", lambda factors: factors[1:]),
        ("absmax2", lambda _: None),
        ("qmap1", lambda table: table[:100]),
        ("state2", torch.Tensor.float),
        ("state2", torch.Tensor.tolist),
    ],
)
def test_damaged_state_is_refused(key, damage):
    source = theirs("AdamW8bit")
    checkpoint, ours = source.state_dict(), goptim.AdamW(params_of(source))
    tensors = checkpoint["state"][0][NESTED]
    tensors[key] = damage(tensors[key])
    with refused(ours, RuntimeError, f"parameter 0: .*{key}"):
        ours.load_state_dict(checkpoint)
