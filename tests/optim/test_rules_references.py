"""Every element-wise rule beside its reference: arguments, numbers, state and checkpoints."""

import inspect
import itertools
import math

import pytest
import torch

import goptim
from goptim._cli.optimizers import OPTIMIZERS
from support import (
    ELEMENTWISE,
    PACKAGES,
    VARIANTS,
    Subclass,
    assert_follows,
    assert_same,
    build,
    clones,
    counting,
    native,
    pair,
    parameter,
    params_of,
    random_params,
    reference,
    reference_class,
    refused,
    set_grads,
    snapshot,
    through_disk,
    train,
)

every_rule = pytest.mark.parametrize("rule", ELEMENTWISE)
every_variant = pytest.mark.parametrize(("rule", "options"), VARIANTS, ids=str)
SHAPES = ((), (0,), (7,), (5, 33))
# The lion-pytorch package has no complex weights, and the kernels take none for that rule.
TYPED_VARIANTS = [
    (rule, options, dtype)
    for rule, options in VARIANTS
    for dtype in (torch.float32, torch.float64, torch.complex64, torch.complex128)
    if not dtype.is_complex or rule not in PACKAGES
]


def settings_of(optimizer):
    groups = optimizer.state_dict()["param_groups"]
    return [{key: value for key, value in group.items() if key != "foreach"} for group in groups]


@every_rule
def test_the_arguments_and_defaults_are_the_references(rule):
    ours, theirs = getattr(goptim, rule), reference_class(rule)
    got, want = (
        [(p.name, p.kind, p.default) for p in inspect.signature(cls).parameters.values()] for cls in (ours, theirs)
    )
    assert got[: len(want)] == want
    assert {kind for _, kind, _ in got[len(want) :]} == {inspect.Parameter.KEYWORD_ONLY}
    assert ours(random_params()).defaults == theirs(random_params()).defaults
    assert rule in PACKAGES or issubclass(ours, theirs)
    assert rule in goptim.__all__


@pytest.mark.parametrize(("rule", "options", "dtype"), TYPED_VARIANTS, ids=str)
def test_a_run_follows_the_reference(rule, options, dtype, kernel):
    ours, theirs = pair(rule, random_params(dtype, shapes=SHAPES), **options)
    train(ours, 7)  # RAdam changes its formula at step 6
    train(theirs, 7)
    assert_follows(ours, theirs)
    assert settings_of(ours) == settings_of(theirs)
    for (_, state), (_, want) in zip(snapshot(ours), snapshot(theirs), strict=True):
        assert {key: (v.dtype, v.shape) for key, v in state.items()} == {k: (v.dtype, v.shape) for k, v in want.items()}


@every_variant
def test_groups_change_and_gradients_come_late(rule, options, device, kernel):
    ours, theirs = pair(rule, random_params(device=device, shapes=SHAPES), **options)
    late = torch.randn(9).to(device)
    for optimizer in (ours, theirs):
        optimizer.step()
        set_grads(params_of(optimizer)[:3], 0)
        optimizer.step()
        optimizer.add_param_group({"params": parameter(late.clone()), "lr": 0.003})
        optimizer.param_groups[0]["lr"] /= 2
        train(optimizer, 3, first=1)
    assert_follows(ours, theirs)


@every_variant
def test_checkpoints_swap_both_ways(rule, options, kernel):
    ours, theirs = pair(rule, random_params(shapes=SHAPES), **options)
    straight = reference(rule, clones(params_of(ours)), **options)
    for first in (0, 3, 6):  # the first swap comes before any step
        from_ours, from_theirs = through_disk(ours.state_dict()), through_disk(theirs.state_dict())
        ours, theirs = build(rule, params_of(theirs), **options), reference(rule, params_of(ours), **options)
        ours.load_state_dict(from_theirs)
        theirs.load_state_dict(from_ours)
        for optimizer in (ours, theirs, straight):
            train(optimizer, 3, first)
        assert_follows(ours, straight)
        assert_follows(theirs, straight)


@pytest.mark.filterwarnings("ignore:Optimizer.load_state_dict currently casts")
@every_variant
def test_a_16_bit_checkpoint_of_the_reference_loads_widened(rule, options, kernel):
    ours, theirs = pair(rule, random_params(torch.bfloat16, shapes=SHAPES), **options)
    train(theirs, 2)
    theirs.load_state_dict(theirs.state_dict())  # which also narrows the scalars
    ours.load_state_dict(through_disk(theirs.state_dict()))
    widened = [{key: value.float() for key, value in state.items()} for _, state in snapshot(theirs)]
    assert_same([state for _, state in snapshot(ours)], widened)
    train(ours, 1)


@pytest.mark.parametrize(
    ("rule", "options", "steps"),
    [
        *((rule, OPTIMIZERS[rule]._family.examples[-1], 200) for rule in ELEMENTWISE),
        *(pytest.param(*variant, 2000, marks=pytest.mark.integration) for variant in VARIANTS),
    ],
    ids=str,
)
def test_a_long_run_errs_no_more_than_the_reference(rule, options, steps, kernel):
    ours, theirs = pair(rule, random_params(shapes=[(1000,)]), **options)
    exact = reference(rule, [parameter(params_of(ours)[0].detach().double())], **options)
    for grad in torch.randn(steps, 1000):
        for optimizer in (ours, theirs, exact):
            params_of(optimizer)[0].grad = grad.to(params_of(optimizer)[0], copy=True)
            optimizer.step()
    got, want, truth = (params_of(optimizer)[0].detach().double() for optimizer in (ours, theirs, exact))
    # A quantile, since a rule that takes signs parts from float64 by a whole step wherever rounding flips one.
    assert (got - truth).abs().quantile(0.98) <= 1.5 * (want - truth).abs().quantile(0.98)


@every_variant
def test_torchs_path_follows_the_reference(rule, options):
    params = random_params(shapes=[(), (5, 33)])
    theirs = reference(rule, clones(params), **options)
    ours = build(rule, [param.detach().as_subclass(Subclass).requires_grad_() for param in params], **options)
    with counting() as count, pytest.warns(UserWarning, match="with torch's code"):
        train(ours, 4)
        for seed in range(4, 7):
            set_grads(params_of(ours), seed, scale=4)
            ours.step(div_scale=4)
    train(theirs, 7)
    assert (count.rows, count.by_torch) == (0, 7 * len(params))
    assert_follows(ours, theirs)


@every_variant
def test_non_finite_values_spread_as_in_the_reference(rule, options, kernel):
    special = [math.nan, math.inf, -math.inf, 1e30, 0, 1]
    grads = torch.tensor(list(itertools.product(special, special))).t()
    ours, theirs = pair(rule, [parameter(torch.ones(36))], **options)
    for optimizer in (ours, theirs):
        for grad in grads:
            params_of(optimizer)[0].grad = grad.clone()
            optimizer.step()
    got, want = params_of(ours)[0], params_of(theirs)[0]
    assert_same(got.isfinite(), want.isfinite())
    torch.testing.assert_close(got[want.isfinite()], want[want.isfinite()])


@every_rule
def test_a_tensor_rate_gives_the_same_bits(rule, kernel):
    params = random_params(shapes=SHAPES)
    optimizers = build(rule, clones(params), lr=torch.tensor(0.25)), build(rule, params, lr=0.25)
    for optimizer in optimizers:
        train(optimizer, 3)
    assert_same(*map(snapshot, optimizers))


@every_variant
def test_any_number_that_turns_nan_stops_the_whole_step(rule, options):
    optimizer = build(rule, [{"params": param} for param in random_params(shapes=[(3,), (4,)])], **options)
    with native():
        train(optimizer, 1)
    group = optimizer.param_groups[1]
    declared = {value.name for value in optimizer._family.rule(group).values if not value.flag}
    pairs = {key for key, _, _ in optimizer._family.pairs}
    # Adagrad reads its first sum from the constructor alone.
    for key in (declared | pairs) & group.keys() - {"initial_accumulator_value"}:
        good = group[key]
        group[key] = (good[0], math.nan) if key in pairs else math.nan
        with refused(optimizer, ValueError, "(?i) is nan, but must be"):
            train(optimizer, 1)
        group[key] = good
