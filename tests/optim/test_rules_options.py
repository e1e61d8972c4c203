"""Every element-wise rule with goptim's own options. The oracle is its plain float32 run."""

import copy
import inspect
import itertools
import math
import pickle
import re
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import goptim
from goptim._cli.optimizers import OPTIMIZERS
from support import (
    ELEMENTWISE,
    FLOATS,
    NARROW,
    VARIANTS,
    assert_close,
    assert_follows,
    assert_same,
    build,
    clones,
    declaration,
    native,
    parameter,
    params_of,
    random_params,
    refused,
    set_grads,
    snapshot,
    through_disk,
    train,
)

pytestmark = pytest.mark.filterwarnings("ignore:float16 moments")
every_variant = pytest.mark.parametrize(("rule", "options"), VARIANTS, ids=str)
ROUNDINGS = ("nearest", "stochastic", "compensated")
SHAPES = ((7,), (5, 33))
LARGE = (67, 63)  # enough for 8-bit state


def takes(rule, **options):
    try:
        getattr(goptim, rule)([parameter(torch.ones(2, 2))], **options)
    except (TypeError, ValueError):
        return False
    return True


def state_dtypes(rule, options):
    dtypes = [None, *FLOATS, torch.float64, torch.int8]
    return [dtype for dtype in dtypes if takes(rule, state_dtype=dtype, **options)]


def narrowed_grads(params, seed, dtype):
    set_grads(params, seed)
    for param in params:
        param.grad = param.grad.to(dtype).to(param.dtype)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@every_variant
def test_a_16_bit_step_is_the_float32_step_rounded(rule, options, dtype, kernel):
    state_dtype = dtype if dtype in state_dtypes(rule, options) else None
    narrow = build(rule, random_params(dtype, shapes=[(300,)]), state_dtype=state_dtype, rounding="nearest", **options)
    (weight,) = params_of(narrow)
    train(narrow, 1)  # which rounds the state's first values too
    for seed in (1, 2):
        wide = build(
            rule, [parameter(weight.detach().float())], state_dtype=torch.float32, rounding="nearest", **options
        )
        wide.load_state_dict(narrow.state_dict())
        for optimizer in (narrow, wide):
            narrowed_grads(params_of(optimizer), seed, dtype)
            optimizer.step()
        assert_same(weight.detach(), params_of(wide)[0].detach().to(dtype))
        assert_follows(narrow, wide)
    for slot in declaration(rule, options).slots:
        assert narrow.state[weight][slot.name].dtype == (torch.float32 if slot.wide else dtype)


@every_variant
def test_a_compensated_run_is_the_float32_run(rule, options, kernel):
    narrow = build(rule, random_params(torch.bfloat16, shapes=SHAPES), rounding="compensated", **options)
    wide = build(rule, [parameter(param.detach().float()) for param in params_of(narrow)], **options)
    for seed, optimizer in itertools.product(range(8), (narrow, wide)):
        narrowed_grads(params_of(optimizer), seed, torch.bfloat16)
        optimizer.step()
    for (weight, state), (want_weight, want_state) in zip(snapshot(narrow), snapshot(wide), strict=True):
        torch.testing.assert_close(weight.float(), want_weight, rtol=2**-8, atol=0)
        assert state.pop("compensation").any()
        assert_same(state, want_state)


@every_variant
def test_stochastic_rounding_keeps_updates_that_nearest_drops(rule, options, kernel):
    def mean_change(dtype, rounding):
        weight = parameter(torch.full((8192,), 1.5, dtype=dtype), grad=1)
        optimizer = build(rule, [weight], rounding=rounding, **options | {"lr": 0.25 if rule == "Adadelta" else 5e-4})
        for _ in range(10):
            optimizer.step()
        return weight.detach().double().mean().item() - 1.5, weight.detach().double().std().item()

    (got, spread), (want, _) = mean_change(torch.bfloat16, "stochastic"), mean_change(torch.float32, "nearest")
    assert got == pytest.approx(want, rel=0.1)
    assert spread > 0


@every_variant
def test_clipping_and_a_changing_loss_scale_act_on_the_gradient(rule, options, kernel):
    params = random_params(shapes=SHAPES)
    inside, outside = build(rule, clones(params), max_grad_norm=9, **options), build(rule, params, **options)
    for seed, (size, scale) in enumerate([(1, 1024), (0.25, 512), (3, 0.125)]):
        set_grads(params_of(inside), seed, size * scale)
        inside.step(div_scale=scale)
        set_grads(params, seed, size)
        assert_close(inside.grad_norm, torch.nn.utils.clip_grad_norm_(params, 9))
        outside.step()
    assert_follows(inside, outside)


@pytest.mark.parametrize("steps_before", [0, 2])
@every_variant
def test_a_skipped_step_changes_nothing(rule, options, steps_before):
    params = random_params(shapes=SHAPES)
    skipping, plain = (build(rule, own, max_grad_norm=1, **options) for own in (clones(params), params))
    for optimizer in (skipping, plain):
        train(optimizer, steps_before)
    with pytest.warns(Warning, match="skip"):
        train(skipping, 1, scale=math.inf)
    for optimizer in (skipping, plain):
        with native():
            train(optimizer, 2, first=5)
    assert_same(snapshot(skipping), snapshot(plain))
    assert skipping.state_dict()["param_groups"] == plain.state_dict()["param_groups"]


@every_variant
def test_stepping_in_backward_gives_the_same_bits(rule, options, kernel):
    params = random_params(torch.bfloat16, shapes=[(7,), (5, 33), (4,)])
    early, late = (
        build(rule, [{"params": own[:2]}, {"params": own[2:]}], rounding="stochastic", **options)
        for own in (clones(params), params)
    )
    goptim.step_in_backward(early)
    for _, optimizer in itertools.product(range(3), (early, late)):
        sum(param.sin().sum() for param in params_of(optimizer)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_same(snapshot(early), snapshot(late))
    assert early.state_dict()["param_groups"] == late.state_dict()["param_groups"]


def assert_layouts_and_resuming_change_no_bit(rule, options, dtype, state_dtype, rounding):
    options = options | {"state_dtype": state_dtype, "rounding": rounding, "max_grad_norm": 20, "seed": 3}
    plain = build(rule, random_params(dtype, shapes=[LARGE]), **options)
    gapped = torch.empty(LARGE[1], 2 * LARGE[0], dtype=dtype)[:, ::2].t().copy_(params_of(plain)[0].detach())
    strided = build(rule, [parameter(gapped)], **options)
    with native(rows=6):
        train(plain, 3)
        train(strided, 1)
        resumed = build(rule, params_of(strided), **options)
        resumed.load_state_dict(through_disk(strided.state_dict()))
        train(resumed, 1, first=1)
        copied = pickle.loads(pickle.dumps(copy.deepcopy(resumed)))
        train(copied, 1, first=2)
    assert params_of(plain)[0].isfinite().all()
    assert_same(snapshot(copied), snapshot(plain))


@settings(max_examples=120)
@given(st.data(), st.sampled_from(VARIANTS), st.sampled_from([*FLOATS, torch.float64]), st.sampled_from(ROUNDINGS))
def test_drawn_modes_resume_in_any_layout(data, variant, dtype, rounding):
    torch.default_generator.manual_seed(0)
    state_dtype = data.draw(st.sampled_from(state_dtypes(*variant)))
    assert_layouts_and_resuming_change_no_bit(*variant, dtype, state_dtype, rounding)


@pytest.mark.integration
@every_variant
def test_every_mode_resumes_in_any_layout(rule, options):
    for mode in itertools.product([*FLOATS, torch.float64], state_dtypes(rule, options), ROUNDINGS):
        assert_layouts_and_resuming_change_no_bit(rule, options, *mode)


@every_variant
def test_8_bit_state_stays_near_float32_or_is_refused(rule, options):
    params = [parameter(torch.zeros(LARGE))]
    if not declaration(rule, options).int8:
        with pytest.raises(ValueError, match="int8"):
            build(rule, params, state_dtype=torch.int8, **options)
        return
    small, wide = build(rule, clones(params), state_dtype=torch.int8, **options), build(rule, params, **options)
    with native():
        train(small, 10)
        train(wide, 10)
    (weight, state), (want, _) = *snapshot(small), *snapshot(wide)
    assert (weight - want).norm() < 0.2 * want.norm()
    assert all(state[slot.name].dtype == torch.int8 for slot in declaration(rule, options).slots if not slot.wide)


@pytest.mark.parametrize("rule", ["ASGD", "Rprop", "Adadelta"])
def test_a_group_cannot_ask_for_8_bit_state_where_the_rule_has_none(rule):
    optimizer = build(rule, random_params())
    optimizer.param_groups[0]["state_dtype"] = torch.int8
    with refused(optimizer, ValueError, "int8"):
        train(optimizer, 1)


@pytest.mark.parametrize("rule", [rule for rule in ELEMENTWISE if rule not in ("AdamW", "Adam", "Adamax")])
def test_only_adams_bias_correction_can_be_turned_off(rule):
    with pytest.raises(ValueError, match="bias correction"):
        build(rule, [{"params": random_params(), "bias_correction": False}])


def test_the_manuals_table_says_which_options_each_takes():
    page = (Path(__file__).parents[2] / "docs" / "optimizers.md").read_text("utf-8")
    table = re.search(r"^\| Optimizer \|.*?\n\n", page, re.DOTALL | re.MULTILINE).group()
    header, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.strip().splitlines())
    probes = {
        "16-bit state": {"state_dtype": torch.bfloat16},
        "8-bit state": {"state_dtype": torch.int8},
        "lazy": {"lazy": True},
        "offload": {"offload": True},
        "bias_correction": {"bias_correction": False},
    }
    assert header[2:] == list(probes)
    listed = set()
    for name, _, *cells in rows:
        rule, _, flag = name.removesuffix("=True)").partition("(")
        options = {flag: True} if flag else {}
        listed.add(rule)
        assert cells == ["yes" if takes(rule, **options, **probe) else "no" for probe in probes.values()], name
        assert {"max_grad_norm", "rounding", "seed"} <= inspect.signature(OPTIMIZERS[rule]).parameters.keys()
    assert listed == OPTIMIZERS.keys()
