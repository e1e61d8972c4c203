"""`state_dtype=torch.int8`: block-quantised moments."""

import math

import pytest
import torch

import goptim
from support import (
    MOMENT_SETS,
    RULES,
    assert_close,
    assert_follows,
    assert_same,
    clones,
    parameter,
    random_params,
    reference,
    refused,
    snapshot,
    through_disk,
    train,
)

LEVEL = 1 / 8  # the widest gap between neighbouring codes, relative to the lower


def quantised(rule, params, **options):
    return getattr(goptim, rule)(params, state_dtype=torch.int8, **options)


def widened(optimizer):
    """A float32 optimizer on copies of the parameters, with the same state."""
    wide = type(optimizer)(clones(optimizer.param_groups[0]["params"]), state_dtype=None)
    wide.load_state_dict(through_disk(optimizer.state_dict()))
    return wide


def moments(optimizer):
    return {key: value for key, value in snapshot(optimizer)[0][1].items() if key != "step"}


@pytest.mark.parametrize("shape", [(4096,), (4097,), (300, 333)], ids=str)
@pytest.mark.parametrize("rule", RULES)
def test_both_moments_take_under_2_2_bytes(rule, shape, kernel):
    (weight,) = random_params(shapes=[shape])
    optimizer = quantised(rule, [weight])
    train(optimizer, 2)
    assert sum(value.untyped_storage().nbytes() for value in optimizer.state[weight].values()) < 2.2 * weight.numel()


@pytest.mark.parametrize("rule", RULES)
def test_small_tensors_stay_float32(rule, kernel):
    params = random_params(shapes=[(), (0,), (4095,)])
    ours, plain = quantised(rule, clones(params)), getattr(goptim, rule)(params)
    for optimizer in (ours, plain):
        train(optimizer, 2)
    assert_same(snapshot(ours), snapshot(plain))


@pytest.mark.parametrize("length", [4096, 4097, 4223, 5000])
@pytest.mark.parametrize(("rule", "options"), MOMENT_SETS, ids=str)
def test_a_step_is_the_float32_step_of_the_decoded_moments(rule, options, length, kernel):
    """So the Python decoder reads what the kernels wrote as they do, partial blocks included."""
    (weight,) = random_params(shapes=[(length,)])
    ours = quantised(rule, [weight], lr=0.1, **options)
    for seed in range(3):
        wide = widened(ours)
        for optimizer in (ours, wide):
            train(optimizer, 1, seed, scale=torch.logspace(-9, 5, length))
        assert_same(weight.detach(), snapshot(wide)[0][0])
        for key, got in moments(widened(ours)).items():
            want = moments(wide)[key]
            top = torch.nn.functional.max_pool1d(want.abs()[None], 255, 1, 127)[0]
            assert ((got - want).abs() <= LEVEL * want.abs() + top * (2**-15 if key == "exp_avg" else 2**-31)).all()


@pytest.mark.parametrize("rule", RULES)
def test_moments_follow_float32_ones_on_average(rule, kernel):
    """A second moment changes by far less than a level in a step, which rounding to nearest would lose."""
    params = random_params(shapes=[(8192,)])
    ours, plain = quantised(rule, clones(params), weight_decay=0), getattr(goptim, rule)(params, weight_decay=0)
    for optimizer in (ours, plain):
        train(optimizer, 20)
        train(optimizer, 300, scale=0.01)
    for key, got in moments(widened(ours)).items():
        assert got.abs().mean() == pytest.approx(moments(plain)[key].abs().mean().item(), rel=0.02)


@pytest.mark.parametrize("rule", RULES)
def test_it_minimises_as_float32_does(rule, kernel):
    target, curvature, losses = torch.randn(4500), torch.logspace(-2, 2, 4500)[torch.randperm(4500)], []
    noise = torch.randn(300, 4500)
    for state_dtype in (torch.int8, None):
        weight = parameter(torch.zeros(4500))
        optimizer = getattr(goptim, rule)([weight], lr=0.03, state_dtype=state_dtype)
        for error in noise:
            weight.grad = curvature * (weight.detach() - target + error)
            optimizer.step()
        losses.append((weight - target).square().mean().item())
    assert losses[0] == pytest.approx(losses[1], rel=0.1)
    assert losses[0] < 0.1


@pytest.mark.parametrize(("rule", "options"), MOMENT_SETS, ids=str)
def test_zero_blocks_stay_zero(rule, options, kernel):
    weight = parameter(torch.ones(4500), 0)
    weight.grad[200] = 1
    optimizer = quantised(rule, [weight], weight_decay=0, **options)
    for _ in range(3):
        optimizer.step()
    assert (weight != 1).nonzero().tolist() == [[200]]
    assert moments(widened(optimizer))["exp_avg"].nonzero().tolist() == [[200]]


@pytest.mark.parametrize("outlier", [1e3, 1e5, 1e10, 1e19, 1e30])
@pytest.mark.parametrize(("rule", "options"), MOMENT_SETS, ids=str)
def test_an_outlier_never_blows_up_its_block(rule, options, outlier, kernel):
    weight = parameter(torch.zeros(4500), torch.logspace(-6, 1, 4500)[torch.randperm(4500)])
    weight.grad[::128] = outlier
    optimizer = quantised(rule, [weight], lr=1, weight_decay=0, **options)
    for _ in range(30):
        weight.detach().zero_()
        optimizer.step()
        assert weight.abs().max() <= 1.001
        weight.grad.zero_()


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_non_finite_gradient_spoils_one_weight_only(poison, kernel):
    weight = parameter(torch.zeros(4500), 1)
    weight.grad[200] = poison
    optimizer = quantised("Adam", [weight])
    optimizer.step()
    train(optimizer, 2)
    assert (~weight.isfinite()).nonzero().tolist() == [[200]]


@pytest.mark.parametrize(("rule", "options"), MOMENT_SETS, ids=str)
def test_a_checkpoint_comes_from_torch_and_goes_back(rule, options, kernel):
    params = random_params(shapes=[(70, 70), (3,)])
    theirs = reference(rule, params, **options)
    train(theirs, 3)
    ours = quantised(rule, params)
    ours.load_state_dict(through_disk(theirs.state_dict()))
    assert ours.state[params[0]]["exp_avg"].dtype == torch.int8
    wide = widened(ours)
    assert moments(wide).keys() == moments(theirs).keys()
    for key, got in moments(wide).items():
        torch.testing.assert_close(got, moments(theirs)[key], rtol=LEVEL, atol=2**-15)
        assert key == "exp_avg" or (got >= moments(theirs)[key]).all()
    theirs.load_state_dict(through_disk(wide.state_dict()))
    copy = quantised(rule, clones(params))
    copy.load_state_dict(ours.state_dict())
    for optimizer in (theirs, wide, copy):
        train(optimizer, 1)
    assert_follows(wide, theirs)
    assert_close(snapshot(copy)[0][0], params[0])


def test_the_format_may_change_in_a_run(kernel):
    (weight,) = random_params(shapes=[(5000,)])
    optimizer = quantised("AdamW", [weight])
    train(optimizer, 2)
    wide = widened(optimizer)
    optimizer.state_dtype = None
    for each in (optimizer, wide):
        train(each, 1)
    assert_same(snapshot(optimizer), snapshot(wide))
    optimizer.state_dtype = torch.int8
    train(optimizer, 1)
    assert optimizer.state[weight]["exp_avg"].dtype == torch.int8


@pytest.mark.parametrize("state_dtype", [torch.int8, None], ids=str)
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.update(quant_version=torch.tensor(2)), "version 2"),
        (lambda state: state.pop("quant_version"), "quant_version"),
        (lambda state: state.pop("exp_avg_sq_scale"), "scales"),
        (lambda state: state.update(exp_avg_scale=torch.ones(3)), "exp_avg_scale"),
    ],
)
def test_another_version_or_missing_scales_are_refused(damage, message, state_dtype):
    (weight,) = random_params(shapes=[(5000,)])
    optimizer = quantised("AdamW", [weight])
    train(optimizer, 1)
    checkpoint = through_disk(optimizer.state_dict())
    optimizer.state_dtype = state_dtype
    damage(checkpoint["state"][0])
    with refused(optimizer, RuntimeError, f"parameter 0: .*{message}"):
        optimizer.load_state_dict(checkpoint)
    damage(optimizer.state[weight])
    with refused(optimizer, RuntimeError, f"parameter 0: .*{message}"):
        optimizer.step()


@pytest.mark.parametrize("kind", [{}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize(("rule", "options"), [("AdamW", {}), ("Adagrad", {}), ("SGD", {"momentum": 0.9})], ids=str)
def test_torch_refuses_the_codes_instead_of_reading_them_as_numbers(rule, options, kind):
    params = random_params(shapes=[(70, 70)])
    ours, theirs = quantised(rule, params, **options, **kind), getattr(torch.optim, rule)(params, **kind)
    train(ours, 1)
    theirs.load_state_dict(through_disk(ours.state_dict()))
    with pytest.raises(RuntimeError, match="shape|size"):
        theirs.step()
    assert params[0].isfinite().all()


@pytest.mark.parametrize("carry", [through_disk, dict], ids=["with the note", "without"])
def test_fused_travels_with_8_bit_state(carry, kernel):
    large, small = random_params(shapes=[(70, 70), (3,)])
    saved = quantised("AdamW", [{"params": [large]}, {"params": [small]}], fused=True)
    train(saved, 1)
    resumed = goptim.AdamW([{"params": [param]} for param in clones([large, small])])
    resumed.load_state_dict(carry(saved.state_dict()))
    assert all(group["fused"] is True for group in saved.param_groups + resumed.param_groups)
    assert saved.state_dict()["param_groups"][1]["fused"] is True
