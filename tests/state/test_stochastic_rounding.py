"""`rounding="stochastic"`: unbiased, and keyed by the seed, the step, the element and its numbers alone."""

import itertools
import math

import pytest
import torch

import goptim
from support import NARROW, RULES, assert_same, clones, native, parameter, random_params, snapshot, train

COUNT = 1 << 16
SIGMAS = 4.5


def assert_unbiased(got, exact):
    """Every value is a neighbour of `exact`, and the upper one as often as its distance says."""
    got, exact = got.detach().cpu(), exact.item()
    low, high = got.min(), got.max()
    assert torch.nextafter(low, high) == high
    assert low.item() < exact < high.item()
    chance = (exact - low.item()) / (high.item() - low.item())
    assert abs((got == high).double().mean() - chance) < SIGMAS * math.sqrt(chance * (1 - chance) / got.numel())


@pytest.mark.parametrize(("start", "lr"), [(1, 1e-4), (1, 3e-3), (-3, 7e-4), (2.0**-20, 1e-8), (0, 1e-7)])
@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("rule", RULES)
def test_weights_and_moments_are_unbiased(rule, dtype, start, lr, device, kernel):
    weight = parameter(torch.full((COUNT,), start, dtype=dtype, device=device), 0.75)
    master = parameter(torch.tensor(float(start)), 0.75)
    options = {"lr": lr, "weight_decay": 0, "eps": 1e-4}
    narrow = getattr(goptim, rule)([weight], rounding="stochastic", state_dtype=dtype, **options)
    wide = getattr(goptim, rule)([master], **options)
    narrow.step()
    wide.step()
    assert_unbiased(weight, master)
    for key in wide.state[master].keys() - {"step"}:
        assert_unbiased(narrow.state[weight][key], wide.state[master][key])


def coin_flips(dtype, seed=0, step=0):
    """For the weight and each moment, which elements rounded up in a step whose results lie halfway."""
    half = torch.finfo(dtype).eps / 2
    params = [parameter(torch.ones(COUNT, dtype=dtype), 1)]
    options = {"lr": half / 2, "betas": (half / 2, half / 2), "bias_correction": False, "eps": 0}
    optimizer = goptim.Adam([{"params": p} for p in params], rounding="stochastic", seed=seed, **options)
    moments = {key: torch.zeros(COUNT, dtype=dtype) for key in ("exp_avg", "exp_avg_sq")}
    optimizer.state[params[-1]] = {"step": torch.tensor(float(step)), **moments}
    optimizer.step()
    return [(tensor == 1).double() for tensor in (params[-1], *moments.values())]


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_noise_is_independent_across_keys_operands_and_neighbours(dtype, kernel):
    keys = [{}, {"seed": 1}, {"seed": 2**32}, {"seed": -1}, {"step": 1}, {"step": 2}]
    flips = [flip for key in keys for flip in coin_flips(dtype, **key)]
    flips += [flips[0].roll(lag) for lag in (1, 2, 3, 16, 128, 1024)]
    assert all(abs(flip.mean() - 0.5) < 0.01 for flip in flips)
    correlations = torch.corrcoef(torch.stack(flips)).fill_diagonal_(0)
    assert correlations.abs().max() < SIGMAS / math.sqrt(COUNT)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_errors_of_successive_steps_add_as_independent_ones(dtype, kernel):
    spacing, steps, chance = torch.finfo(dtype).eps, 100, 0.25
    weight = parameter(torch.full((4096,), 1.875, dtype=dtype), 1)
    optimizer = goptim.Adam([weight], lr=chance * spacing, rounding="stochastic")
    for _ in range(steps):
        optimizer.step()
    moves, variance = (1.875 - weight.detach().double()) / spacing, steps * chance * (1 - chance)
    assert abs(moves.mean() - steps * chance) < SIGMAS * math.sqrt(variance / 4096)
    assert abs(moves.var() / variance - 1) < SIGMAS * math.sqrt(2 / 4096)


def test_torchs_generator_is_neither_read_nor_advanced(device, kernel):
    params, results = random_params(torch.bfloat16, device), []
    for global_seed in (1, 2):
        before = torch.default_generator.manual_seed(global_seed).get_state()
        optimizer = goptim.AdamW(clones(params), rounding="stochastic", state_dtype=torch.bfloat16)
        train(optimizer, 3)
        assert torch.equal(torch.get_rng_state(), before)
        results.append(snapshot(optimizer))
    assert_same(*results)


def test_noise_ignores_groups_and_other_parameters_gradients(device, kernel):
    results = []
    for split, other_grad in itertools.product([False, True], [None, 1]):
        params = [parameter(torch.ones(500, dtype=torch.bfloat16, device=device), grad) for grad in (other_grad, 1)]
        optimizer = goptim.AdamW([{"params": p} for p in params] if split else params, rounding="stochastic")
        optimizer.step()
        optimizer.step()
        results.append(params[1])
    assert_same(results, results[:1] * 4)


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        ("SGD", {}),
        ("Lion", {"state_dtype": torch.bfloat16}),
        ("AdamW", {}),
        ("AdamW", {"rounding": "compensated", "state_dtype": torch.bfloat16}),
        ("AdamW", {"rounding": "nearest", "state_dtype": torch.int8}),
    ],
    ids=str,
)
def test_replicas_that_list_their_parameters_in_another_order_stay_identical(rule, options, kernel):
    params = [parameter(torch.randn(length).bfloat16()) for length in (5000, 4096, 33)]
    replica, start = clones(params), clones(params)
    optimizers = [getattr(goptim, rule)(listed, lr=1e-3, **options) for listed in (params, replica[::-1])]
    for _ in range(10):
        for param, twin in zip(params, replica, strict=True):
            param.grad = twin.grad = torch.randn_like(param)
        for optimizer in optimizers:
            optimizer.step()
    assert_same(replica, params)
    assert (params[0] != start[0]).float().mean() > 0.1


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_an_sgd_that_is_rebuilt_for_every_step_learns_without_bias(dtype, kernel):
    weight, exact = parameter(torch.ones(4096, dtype=dtype)), torch.ones(4096)
    for _ in range(200):
        weight.grad = (1 + torch.randn(4096)).to(dtype)
        goptim.SGD([weight], lr=1e-4).step()
        exact -= 1e-4 * weight.grad.float()
    fall = 1 - weight.detach().float()
    assert fall.mean().item() == pytest.approx(1 - exact.mean().item(), rel=0.1)
    assert (fall == 0).float().mean() < 0.1
    assert fall.max() < 0.08


@pytest.mark.parametrize("rounding", ["stochastic", "compensated"])
def test_float32_is_not_rounded(rounding, device, kernel):
    params = random_params(device=device)
    rounded, plain = goptim.AdamW(clones(params), rounding=rounding), goptim.AdamW(params)
    for optimizer in (rounded, plain):
        train(optimizer, 2)
    assert_same(snapshot(rounded), snapshot(plain))


@pytest.mark.parametrize("rounding", ["stochastic", "compensated"])
@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_every_16_bit_value_survives_a_step_that_moves_nothing(dtype, rounding, kernel):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    weight = parameter(values.clone(), 0)
    optimizer = goptim.Adam([weight], eps=1e-20, rounding=rounding, state_dtype=dtype)
    optimizer.step()
    optimizer.step()
    assert_same(weight.detach(), values)


@pytest.mark.parametrize("state_dtype", [None, torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize(
    ("shape", "order"),
    [((1100, 70), (1, 0)), ((40, 77, 3, 3), (0, 2, 3, 1)), ((300, 3, 3, 3), (0, 2, 3, 1))],
    ids=["transposed", "channels_last", "few channels"],
)
def test_a_permuted_weight_gets_the_bits_of_a_contiguous_one(shape, order, state_dtype):
    def permuted(tensor):
        return tensor.permute(order).contiguous().permute(torch.tensor(order).argsort().tolist())

    weight, grad = torch.randn(2, *shape).bfloat16()
    params = parameter(permuted(weight), permuted(grad)), parameter(weight, grad)
    optimizers = [goptim.AdamW([param], rounding="stochastic", state_dtype=state_dtype) for param in params]
    with native(rows=4):
        for optimizer in optimizers * 2:
            optimizer.step()
    assert_same(*map(snapshot, optimizers))
