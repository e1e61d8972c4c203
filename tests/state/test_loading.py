"""A checkpoint that was cast or damaged since it was saved loads right or says what is wrong."""

import copy
import warnings

import pytest
import torch

import goptim
from goptim._cli.optimizers import OPTIMIZERS
from support import assert_same, clones, params_of, random_params, refused, snapshot, through_disk, train

pytestmark = pytest.mark.filterwarnings("error:.*checkpoint")
SMALLEST = dict(rounding="compensated", state_dtype=torch.int8)


def trained(dtype=torch.bfloat16, rule=goptim.AdamW, **options):
    optimizer = rule(random_params(dtype, shapes=[(64, 80), (3, 2)]), **options)
    train(optimizer, 2)
    return optimizer


def twin_of(optimizer, **options):
    return type(optimizer)(clones(params_of(optimizer)), **options)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_no_option_adds_a_key_to_a_checkpoint(name):
    params = random_params(shapes=[(3, 2)])
    plain, seeded = OPTIMIZERS[name](params).state_dict(), OPTIMIZERS[name](params, seed=1).state_dict()
    assert plain.keys() == {"state", "param_groups"}
    assert seeded.keys() == plain.keys()
    assert seeded["param_groups"] == plain["param_groups"]
    assert_same(seeded["state"], plain["state"])


def test_residuals_do_not_return_after_a_step_without_them(kernel):
    unbroken = trained(rounding="compensated")
    unbroken.rounding = "nearest"
    train(unbroken, 1, first=2)
    resumed = twin_of(unbroken, rounding="nearest")
    resumed.load_state_dict(through_disk(unbroken.state_dict()))
    for optimizer in (unbroken, resumed):
        optimizer.rounding = "compensated"
        train(optimizer, 2, first=3)
    assert_same(snapshot(unbroken), snapshot(resumed))


def damaged(optimizer, key, damage):
    checkpoint = copy.deepcopy(optimizer.state_dict())
    checkpoint["state"][0][key] = damage(checkpoint["state"][0][key])
    return checkpoint


@pytest.mark.parametrize(
    ("key", "damage"),
    [
        ("exp_avg_scale", torch.Tensor.half),
        ("exp_avg_sq_scale", torch.Tensor.bfloat16),
        ("exp_avg_scale", lambda scales: scales * torch.nan),
        ("exp_avg_sq_scale", lambda scales: scales.index_fill(0, torch.tensor(3), torch.inf)),
        ("exp_avg_sq_scale", torch.neg),
        ("exp_avg_scale", lambda _: None),
        ("exp_avg_scale", torch.Tensor.tolist),
        ("exp_avg", lambda codes: codes + 0.5),
        ("compensation", lambda residuals: residuals * torch.nan),
        ("compensation", lambda residuals: residuals * 1e3),
        ("compensation", torch.Tensor.tolist),
    ],
)
def test_state_beyond_repair_is_refused_with_a_remedy(key, damage, kernel):
    optimizer = trained(**SMALLEST)
    with refused(optimizer, RuntimeError, f"parameter 0: .*{key}.*delete"):
        optimizer.load_state_dict(damaged(optimizer, key, damage))


@pytest.mark.parametrize(
    ("key", "damage"),
    [
        ("exp_avg_scale", torch.Tensor.double),
        ("exp_avg_scale", lambda scales: scales.view(4, -1)),
        ("exp_avg_sq", torch.Tensor.bfloat16),
        ("quant_version", torch.Tensor.float),
        ("compensation", torch.Tensor.float),
        ("compensation", torch.Tensor.long),
        ("compensation", lambda residuals: residuals.unsqueeze(-1).view(torch.uint8).bfloat16()),
    ],
)
def test_a_cast_that_lost_nothing_is_undone(key, damage, kernel):
    saved = trained(**SMALLEST)
    resumed = twin_of(saved, **SMALLEST)
    resumed.load_state_dict(damaged(saved, key, damage))
    assert_same(snapshot(resumed), snapshot(saved))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, 3e38])
def test_the_scales_that_a_wild_gradient_leaves_are_not_taken_for_damage(poison, kernel):
    saved = trained(state_dtype=torch.int8, amsgrad=True)
    params_of(saved)[0].grad[0, 0] = poison
    saved.step()
    resumed = twin_of(saved, state_dtype=torch.int8)
    resumed.load_state_dict(saved.state_dict())
    assert_same(snapshot(resumed), snapshot(saved))


@pytest.mark.parametrize("where", ["checkpoint", "optimizer"])
def test_a_compensation_of_none_starts_again_from_zero(where, kernel):
    got = trained(rounding="compensated")
    want = copy.deepcopy(got)
    want.state[params_of(want)[0]]["compensation"].zero_()
    if where == "checkpoint":
        got.load_state_dict(damaged(got, "compensation", lambda _: None))
    else:
        got.state[params_of(got)[0]]["compensation"] = None
    for optimizer in (got, want):
        train(optimizer, 1)
    assert_same(snapshot(got), snapshot(want))


def through_torch(optimizer):
    theirs = torch.optim.AdamW(params_of(optimizer))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        theirs.load_state_dict(optimizer.state_dict())
    return theirs.state_dict()


def test_int8_moments_of_float32_weights_survive_a_trip_through_torch(kernel):
    optimizer = trained(torch.float32, state_dtype=torch.int8)
    before = snapshot(optimizer)
    optimizer.load_state_dict(through_torch(optimizer))
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_compensation_keeps_its_leading_bits_through_torch(dtype, kernel):
    optimizer = trained(dtype, rounding="compensated")
    weight = params_of(optimizer)[0]
    before = optimizer.state[weight]["compensation"]
    optimizer.load_state_dict(through_torch(optimizer))
    torch.testing.assert_close(optimizer.state[weight]["compensation"], before, rtol=2**-8, atol=0)
    train(optimizer, 1)


@pytest.mark.skipif(not hasattr(torch.optim, "preserve_state_dtype_on_load"), reason="this torch has no such context")
@pytest.mark.parametrize(("state_dtype", "want"), [(None, torch.bfloat16), (torch.float32, torch.float32)], ids=str)
def test_preserve_state_dtype_on_load(state_dtype, want, kernel):
    theirs = trained(rule=torch.optim.AdamW)
    ours = goptim.AdamW(params_of(theirs), state_dtype=state_dtype)
    with torch.optim.preserve_state_dtype_on_load():
        ours.load_state_dict(theirs.state_dict())
    before = copy.deepcopy(theirs.state_dict()["state"])
    train(ours, 1)
    assert {state[key].dtype for state in ours.state.values() for key in ("exp_avg", "exp_avg_sq")} == {want}
    assert_same(theirs.state_dict()["state"], before)


@pytest.mark.parametrize(
    ("name", "options", "key"), [("Adafactor", {}, "row_var"), ("RMSprop", {"centered": True}, "grad_avg")]
)
def test_a_step_widens_torchs_16_bit_state_where_it_needs_32(name, options, key, kernel):
    theirs = trained(rule=getattr(torch.optim, name), **options)
    loaded, handed = (getattr(goptim, name)(clones(params_of(theirs)), **options) for _ in range(2))
    loaded.load_state_dict(theirs.state_dict())
    for source, param in zip(params_of(theirs), params_of(handed), strict=True):
        handed.state[param] = copy.deepcopy(theirs.state[source])
    for optimizer in (loaded, handed):
        train(optimizer, 1)
    assert {state[key].dtype for state in handed.state.values()} == {torch.float32}
    assert_same(snapshot(handed), snapshot(loaded))
