"""goptim.random as an interface: seeds, dtypes, out= and errors."""

import doctest
import functools
import math

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from goptim import random
from support import FLOATS, NARROW

DEVICES = ["cpu", *["mps"] * torch.backends.mps.is_available(), *["cuda"] * torch.cuda.is_available()]
SAMPLERS = {
    "uniform": random.uniform,
    "normal": functools.partial(random.normal, mean=1, std=2),
    "exponential": functools.partial(random.exponential, rate=3),
    "stable": functools.partial(random.stable, alpha=1.5, beta=0.5),
}


@pytest.fixture(params=SAMPLERS)
def sample(request):
    return SAMPLERS[request.param]


def test_docstring_examples():
    results = doctest.testmod(random)
    assert (results.failed, results.attempted) == (0, 4)


def test_uniform_shows_the_known_answer_of_philox():
    words = torch.tensor([0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8], dtype=torch.float64)
    torch.testing.assert_close(random.uniform(1024, seed=0)[::256].double(), words / 2**32, rtol=2**-23, atol=0)


def test_a_value_depends_on_the_seed_and_its_index_alone(sample, set_threads):
    values = sample(100_000, seed=1)
    assert torch.equal(sample(7, seed=1), values[:7])
    assert torch.equal(sample((3, 5, 700), seed=1).flatten(), values[:10_500])
    assert not torch.equal(sample(100_000, seed=1 + 2**32), values)
    for count in (1, 3):
        set_threads(count)
        assert torch.equal(sample(100_000, seed=1), values)


def test_manual_seed_repeats_a_run(sample):
    def run():
        torch.manual_seed(3)
        return torch.stack([sample(50), sample(50)])

    first = run()
    assert torch.equal(first, run())
    assert not torch.equal(first[0], first[1])


def test_a_generator_or_a_seed_leaves_the_default_generator_alone(sample):
    state, generator = torch.get_rng_state(), torch.Generator().manual_seed(4)
    first = sample(50, generator=generator)
    assert not torch.equal(sample(50, generator=generator), first)
    assert torch.equal(sample(50, generator=generator.manual_seed(4)), first)
    sample(50, seed=4)
    assert torch.equal(torch.get_rng_state(), state)


class Noise(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return random.normal(50_000)


@pytest.mark.skipif("fork" not in torch.multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_dataloader_workers_differ_and_repeat():
    def epoch():
        torch.manual_seed(5)
        return torch.cat(list(DataLoader(Noise(), num_workers=2, multiprocessing_context="fork", timeout=60)))

    random.normal(50_000)  # the parent's threads are running when it forks
    first = epoch()
    assert len(first.unique(dim=0)) == 4
    assert torch.equal(first, epoch())


@pytest.mark.parametrize("dtype", NARROW)
def test_16_bit_values_are_the_float32_ones_rounded(sample, dtype):
    assert torch.equal(sample(5000, seed=6, dtype=dtype), sample(5000, seed=6).to(dtype))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", FLOATS)
def test_ranges_hold_after_rounding(dtype, device):
    options = {"seed": 7, "dtype": dtype, "device": device}
    values = random.uniform(100_000, **options)
    assert values.min() > 0 and values.max() <= 1
    for rate in (1e-300, 1e-5, 1, 1e7, 1e300):
        values = random.exponential(10_000, rate, **options)
        assert values.min() > 0 and values.isfinite().all()
    assert random.normal(10_000, 3e38, 3e38, **options).isfinite().all()
    for alpha in (1e-300, 0.01, 1, 2):
        for beta in (-1, 0, 1):
            assert random.stable(10_000, alpha, beta, **options).isfinite().all()


LAYOUTS = {
    "contiguous": lambda t: t,
    "offset": lambda t: t[1],
    "transposed": lambda t: t.transpose(0, 3),
    "channels-last": lambda t: t.permute(0, 3, 1, 2),
    "sliced": lambda t: t[:, 1:, ::2, 3:40],
    "diagonal": lambda t: t.diagonal(0, 2, 3),
    "scalar": lambda t: t[1, 2, 3, 4],
    "empty": lambda t: t[:, :0],
    "negated": lambda t: t._neg_view(),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_out_takes_any_layout(sample, layout, dtype, device):
    base, expected = (torch.full((2, 3, 30, 50), 7, dtype=dtype, device=device) for _ in range(2))
    out = LAYOUTS[layout](base)
    assert sample(out.shape, seed=8, out=out) is out
    LAYOUTS[layout](expected).copy_(sample(out.shape, seed=8, dtype=dtype, device=device))
    assert torch.equal(base, expected)


@pytest.mark.skipif(DEVICES == ["cpu"], reason="needs a GPU")
@pytest.mark.parametrize("device", DEVICES[1:])
def test_other_devices_follow_the_cpu(sample, device):
    values = sample(5000, seed=9, device=device)
    assert values.device.type == device
    torch.testing.assert_close(values.cpu(), sample(5000, seed=9))


def test_out_bumps_the_version_that_autograd_checks():
    weight, noise = torch.ones(4, requires_grad=True), torch.ones(4)
    loss = (weight * noise).sum()
    random.normal(out=noise)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_out_that_requires_grad_behaves_as_in_torch():
    weight = torch.nn.Parameter(torch.ones(4))
    with pytest.raises(RuntimeError, match="no_grad"):
        random.normal(out=weight)
    assert weight.tolist() == [1] * 4

    random.normal(out=weight * 2).sum().backward()
    assert weight.grad.tolist() == [0] * 4

    with torch.no_grad():
        random.normal(out=weight, seed=1)
    assert torch.equal(weight, random.normal(4, seed=1))


def test_an_inference_tensor_is_filled_only_in_inference_mode():
    with torch.inference_mode():
        out = random.normal(4, seed=1)
    assert torch.equal(out, random.normal(4, seed=1))
    with pytest.raises(RuntimeError, match="inference"):
        random.normal(out=out)


def test_a_subclass_sees_the_write():
    class Watched(torch.Tensor):
        def copy_(self, values):
            self.copied = True
            return super().copy_(values)

    out = random.normal(out=torch.zeros(4).as_subclass(Watched), seed=1)
    assert out.copied and torch.equal(out, random.normal(4, seed=1))


def test_the_default_device_applies():
    with torch.device("meta"):
        assert random.normal((2**20, 2**20)).is_meta
        assert random.normal(4, device="cpu").isfinite().all()
        with pytest.raises(ValueError, match="std"):
            random.normal(4, std=-1, seed=0)


@pytest.mark.parametrize(("default", "expected"), [(torch.bfloat16, torch.bfloat16), (torch.float64, torch.float32)])
def test_the_default_dtype_applies_where_it_can(default, expected):
    torch.set_default_dtype(default)
    try:
        assert random.uniform(4).dtype == expected
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_draw_is_a_constant_under_torch_func():
    torch.manual_seed(0)
    gradient = torch.func.grad(lambda x: (x * random.normal(3)).sum())(torch.ones(3))
    torch.manual_seed(0)
    assert torch.equal(gradient, random.normal(3))


@pytest.mark.filterwarnings("error:Dynamo")
def test_a_compiled_function_draws_fresh_values():
    noisy = torch.compile(lambda x: x + random.normal(x.shape), backend="eager")
    torch.manual_seed(1)
    compiled = [noisy(torch.zeros(5)) for _ in range(2)]
    torch.manual_seed(1)
    assert all(torch.equal(values, random.normal(5)) for values in compiled)


def test_arguments_take_any_ordinary_form():
    expected = random.normal((2, 3), 1.0, 2.0, seed=2**64 - 1)
    for size in ([2, 3], torch.Size([2, 3]), np.array([2, 3]), (np.int64(2), torch.tensor(3))):
        assert torch.equal(random.normal(size, 1, np.float32(2), seed=-1), expected)
    assert torch.equal(
        random.normal(np.int32(6), torch.tensor(1), torch.tensor([2.0]), seed=np.int8(-1)), expected.view(6)
    )
    assert random.normal(()).shape == ()
    assert random.normal(3, 5, 0).tolist() == [5, 5, 5]


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("normal", {"mean": math.nan}, ValueError, "^mean is NaN"),
        ("normal", {"std": -1}, ValueError, "^std is -1"),
        ("normal", {"std": "1"}, TypeError, "^std must be one real number"),
        ("normal", {"mean": torch.zeros(4)}, TypeError, "^mean must be one real number"),
        ("normal", {"mean": 1j}, TypeError, "^mean must be one real number"),
        ("exponential", {"rate": 0}, ValueError, "^rate is 0"),
        ("exponential", {"rate": math.inf}, ValueError, "^rate is"),
        ("stable", {"alpha": 0}, ValueError, "^alpha is 0"),
        ("stable", {"alpha": 2.01}, ValueError, "^alpha is 2.01"),
        ("stable", {"beta": -1.5}, ValueError, "^beta is -1.5"),
        ("stable", {"loc": 1e39}, ValueError, "^loc is"),
        ("stable", {"scale": 0}, ValueError, "^scale is 0"),
        ("stable", {"parameterization": "S2"}, ValueError, "^parameterization is 'S2'"),
        ("uniform", {"size": 5}, ValueError, "^size is 5, but out has shape"),
        ("uniform", {"size": (2, -1), "out": None}, ValueError, "^size is"),
        ("uniform", {"size": 4.0}, TypeError, "^size must be"),
        ("uniform", {"size": None, "out": None}, TypeError, "^size must be"),
        ("uniform", {"dtype": torch.float16}, ValueError, "^dtype is torch.float16, but out is"),
        ("uniform", {"dtype": torch.float64, "out": None}, ValueError, "^dtype is torch.float64, but must be"),
        ("uniform", {"device": "meta"}, ValueError, "^device is 'meta', but out is on cpu"),
        ("uniform", {"seed": 2**64}, ValueError, "^Invalid seed"),
        ("uniform", {"seed": 1.5}, ValueError, "^Invalid seed"),
        ("uniform", {"seed": 1, "generator": torch.Generator()}, ValueError, "not both"),
        ("uniform", {"generator": 1}, TypeError, "^generator must be"),
        ("uniform", {"out": np.zeros(4)}, TypeError, "^out must be a tensor"),
        ("uniform", {"out": torch.zeros(4, dtype=torch.int32)}, ValueError, "^dtype is torch.int32"),
        ("uniform", {"out": torch.zeros(4).to_sparse()}, ValueError, "^out must be a dense tensor"),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(name, arguments, error, message):
    out, state = torch.zeros(4), torch.get_rng_state()
    with pytest.raises(error, match=message):
        SAMPLERS[name](**{"size": 4, "out": out, **arguments})
    assert not out.any() and out._version == 0
    assert torch.equal(torch.get_rng_state(), state)


def test_out_that_cannot_hold_the_values_is_refused():
    base = torch.zeros(4)
    with pytest.raises(RuntimeError, match="^out "):
        random.uniform(out=base.expand(3, 4))
    assert not base.any()
    base.untyped_storage().resize_(4)
    with pytest.raises(RuntimeError, match="freed or resized"):
        random.uniform(out=base)
