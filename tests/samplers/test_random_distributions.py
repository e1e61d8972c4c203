"""The samplers' statistics, against SciPy and closed forms. Every draw is seeded."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

from goptim import random

COUNT = 200_000
# With some hundreds of checks, a correct sampler fails one of them for about one set of seeds in a thousand.
LEVEL = 1e-5
SIGMAS = 4.5

ALPHAS = [0.3, 0.6, 0.9, 1.0, 1.1, 1.5, 1.9]
BETAS = [-1.0, 0.0, 0.5, 1.0]
GRID = [(alpha, beta) for alpha in ALPHAS for beta in BETAS]

SAMPLERS = {
    "uniform": random.uniform,
    "normal": random.normal,
    "exponential": random.exponential,
    "stable": lambda size, **options: random.stable(size, 1.2, 0.5, **options),
}


def doubles(tensor):
    return tensor.double().numpy()


def seed_of(*parameters):
    return hash(parameters) % 2**64  # the same in every process, for numbers


def levy_stable(parameterization):
    distribution = type(stats.levy_stable)(name="levy_stable")
    distribution.parameterization = parameterization
    return distribution


def assert_count(count, expected):
    assert abs(count - expected) < SIGMAS * math.sqrt(expected)


@pytest.mark.parametrize(
    ("sample", "reference"),
    [
        pytest.param(random.uniform, stats.uniform(), id="uniform"),
        pytest.param(lambda n, seed: random.normal(n, -2, 3, seed=seed), stats.norm(-2, 3), id="normal"),
        pytest.param(lambda n, seed: random.exponential(n, 4, seed=seed), stats.expon(0, 0.25), id="exponential"),
        pytest.param(
            lambda n, seed: random.stable(n, 2, 1, 1, 3, seed=seed), stats.norm(1, 3 * 2**0.5), id="stable-gaussian"
        ),
        pytest.param(lambda n, seed: random.stable(n, 1, 0, 1, 3, seed=seed), stats.cauchy(1, 3), id="stable-cauchy"),
        pytest.param(lambda n, seed: random.stable(n, 0.5, 1, 1, 3, seed=seed), stats.levy(1, 3), id="stable-levy"),
        pytest.param(
            lambda n, seed: random.stable(n, 0.5, -1, 1, 3, "S0", seed=seed), stats.levy_l(4, 3), id="stable-levy-s0"
        ),
    ],
)
def test_closed_forms(sample, reference):
    values = doubles(sample(2_000_000, seed=1))
    assert stats.kstest(values[:COUNT], reference.cdf).pvalue > LEVEL
    for tail in (1e-2, 1e-3, 1e-4, 2e-5):
        assert_count(np.sum(values < reference.ppf(tail)), tail * values.size)
        assert_count(np.sum(values > reference.isf(tail)), tail * values.size)


@pytest.mark.parametrize("parameterization", ["S1", "S0"])
@pytest.mark.parametrize(("alpha", "beta"), GRID)
def test_stable_follows_scipy(alpha, beta, parameterization):
    seed, reference = seed_of(alpha, beta, parameterization == "S0"), levy_stable(parameterization)
    ours = np.sort(doubles(random.stable(COUNT, alpha, beta, -1, 2.5, parameterization, seed=seed)))
    theirs = reference.rvs(alpha, beta, -1, 2.5, size=COUNT // 4, random_state=np.random.default_rng(seed))
    assert stats.ks_2samp(ours, theirs).pvalue > LEVEL

    # SciPy's sampler shares our method. Its distribution function does not, but is too slow for every point.
    levels = np.array([0.02, 0.2, 0.5, 0.8, 0.98])
    found = reference.cdf(ours[(levels * COUNT).astype(int)], alpha, beta, -1, 2.5)
    np.testing.assert_array_less(abs(found - levels), SIGMAS * np.sqrt(levels * (1 - levels) / COUNT))


@pytest.mark.parametrize(("alpha", "beta"), GRID)
def test_stable_tails_follow_the_power_law(alpha, beta):
    count, mass = 2_000_000, 2e-4
    values = random.stable(count, alpha, beta, parameterization="S0", seed=seed_of(alpha, beta))
    # P(X > x) tends to (1 + beta) c x^-alpha. SciPy's distribution function is not accurate this far out.
    far = (math.gamma(alpha) * math.sin(math.pi * alpha / 2) / math.pi / mass) ** (1 / alpha)
    for beyond, weight in ((values > far, 1 + beta), (values < -far, 1 - beta)):
        if weight == 0:
            assert not beyond.any()
        else:
            assert_count(int(beyond.sum()), weight * mass * count)


@pytest.mark.parametrize("alpha", [1e-9, 0.01, 0.1, 0.5, 0.75, 0.8, 0.99])
def test_a_fully_skewed_stable_is_one_sided_below_alpha_1(alpha):
    assert random.stable(COUNT, alpha, 1, seed=2).min() >= 0
    assert random.stable(COUNT, alpha, -1, seed=2).max() <= 0


def test_a_tiny_alpha_splits_between_zero_and_the_largest_float():
    values = random.stable(COUNT, 1e-9, seed=3).abs()
    # |X|^alpha tends to 1 / W, for an exponential W.
    assert_count(int((values == 0).sum()), COUNT / math.e)
    assert_count(int((values == torch.finfo().max).sum()), COUNT * (1 - 1 / math.e))


def test_a_small_scale_brings_back_values_that_would_overflow():
    values, scaled = (random.stable(COUNT, 0.05, scale=scale, seed=4) for scale in (1, 2.0**-100))
    overflowed = values.abs() == torch.finfo().max
    assert overflowed.sum() > 1000
    assert (scaled[overflowed].abs() >= 2.0**28).all()
    assert (scaled[overflowed].abs() < torch.finfo().max).float().mean() > 0.9


@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize("distance", [-1e-3, -1e-5, -1e-9, -1e-15, 1e-15, 1e-9, 1e-5, 1e-3])
def test_s0_is_continuous_through_alpha_1(beta, distance):
    at_one, near = (random.stable(COUNT, a, beta, parameterization="S0", seed=5) for a in (1, 1 + distance))
    moved = ((near - at_one).abs() / (1 + at_one.abs())).max()
    assert moved < 30 * abs(distance) + 3e-6
    if abs(distance) >= 1e-5:
        assert moved > 3 * abs(distance), "alpha was snapped to 1"


@pytest.mark.parametrize("alpha", [1 - 1e-9, 1 - 1e-4, 1 + 1e-4, 1 + 1e-9])
def test_s1_is_s0_shifted_near_alpha_1(alpha):
    shift = 0.5 * 3 / math.tan(math.pi * (1 - alpha) / 2)
    s1, s0 = (random.stable(1000, alpha, 0.5, 0, 3, form, seed=6) for form in ("S1", "S0"))
    torch.testing.assert_close(s1.double(), s0.double() + shift, rtol=0, atol=abs(shift) * 2**-22)


def rank_scores(tensor):
    """Ranks as standard scores: their correlations are meaningful for heavy tails too."""
    ranks = tensor.argsort().argsort().double()
    return ((ranks - ranks.mean()) / ranks.std()).numpy()


def assert_uncorrelated(a, b):
    # Squares show a dependence between magnitudes, which Box-Muller's shared radius could cause.
    for x, y in ((a, b), (a**2, b**2)):
        assert abs(np.corrcoef(x, y)[0, 1]) < SIGMAS / math.sqrt(x.size)


@pytest.mark.parametrize("name", SAMPLERS)
def test_neighbouring_indices_are_uncorrelated(name):
    scores = rank_scores(SAMPLERS[name](COUNT, seed=7))
    for lag in (1, 2, 3, 4, 8, 16, 256, 512, 768, 1024):  # values of one counter lie 256 apart
        assert_uncorrelated(scores[:-lag], scores[lag:])


@pytest.mark.parametrize("name", SAMPLERS)
def test_neighbouring_seeds_are_uncorrelated(name):
    first, *others = (rank_scores(SAMPLERS[name](COUNT // 4, seed=seed)) for seed in (0, 1, 2, 2**32, 2**63))
    for other in others:
        assert_uncorrelated(first, other)
        assert_uncorrelated(first[1:], other[:-1])


def test_the_first_value_of_consecutive_seeds_is_uniform():
    values = doubles(torch.cat([random.uniform(1, seed=seed) for seed in range(5000)]))
    assert stats.kstest(values, "uniform").pvalue > LEVEL
    assert_uncorrelated(values[:-1] - 0.5, values[1:] - 0.5)
