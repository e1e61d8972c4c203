"""The Python side of Metal. TestOnGPU runs on a Mac's GPU, and on Linux in a child process on the stand-in."""

import contextlib
import gc
import os
import shutil
import subprocess
import sys
import sysconfig
import warnings
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch

import goptim
from goptim._runtime import library as _library
from goptim._runtime import metal as _metal
from goptim._step import sort
from metal_standin import StandIn
from support import native, parameter, require_tool

ROOT = Path(__file__).parents[2]
STANDIN = "GOPTIM_TEST_STANDIN" in os.environ


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_view_is_described_by_its_storage_and_an_offset_in_elements(dtype):
    whole = torch.zeros(4, 5, 6, dtype=dtype)
    described = _metal.describe(whole[1:3, 2, 1::2].t())
    assert described == (whole.data_ptr(), whole.nbytes, 43, (3, 2), (2, 30), _library.DTYPE_CODES[dtype], 1)


def test_a_complex_offset_counts_reals():
    described = _metal.describe(torch.view_as_real(torch.zeros(5, dtype=torch.complex64)[2:]))
    assert described[1:5] == (40, 4, (3, 2), (2, 1))


def test_a_description_keeps_a_temporary_alive():
    tensor = torch.ones(3)
    storage, described = weakref.ref(tensor.untyped_storage()), _metal.describe(tensor)
    del tensor
    gc.collect()
    assert storage() is not None
    del described
    assert storage() is None


@pytest.mark.skipif(sys.platform == "darwin", reason="a Mac has Metal")
def test_without_metal_a_described_tensor_is_an_error():
    assert not goptim.info().metal
    with pytest.raises(RuntimeError, match="no Metal"):
        _library.sum_squares([_metal.describe(torch.ones(3))])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in takes the place of a Mac on Linux")
def test_the_whole_path_on_the_stand_in(tmp_path):
    require_tool("go")
    require_tool("g++")
    package = shutil.copytree(Path(goptim.__file__).parent, tmp_path / "goptim", ignore=shutil.ignore_patterns("*.so"))
    build = ["go", "build", "-buildmode=c-shared", "-trimpath", "-buildvcs=false", "-tags=python,metalstandin"]
    flags = {"CGO_ENABLED": "1", "CGO_CFLAGS": f"-O2 -I{sysconfig.get_path('include')}"}
    build += ["-o", package / "_native.abi3.so", "./gosrc/cmd/libgoptim"]
    subprocess.run(build, cwd=ROOT, env=os.environ | flags, check=True)
    child = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"{__file__}::TestOnGPU"],
        env=os.environ | {"PYTHONPATH": str(tmp_path), "GOPTIM_TEST_STANDIN": "1"},
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0 and "skipped" not in child.stdout.splitlines()[-1], child.stdout + child.stderr


@pytest.fixture(scope="module")
def standin(tmp_path_factory):
    return StandIn(tmp_path_factory.mktemp("standin")) if STANDIN else None


@pytest.fixture
def gpu(standin):
    """A context manager that gives the device."""
    return standin.posing if standin else lambda: contextlib.nullcontext("mps")


@pytest.fixture
def unchecked():
    _metal._verdict.cache_clear()
    yield
    _metal._verdict.cache_clear()


def train(device, rule, dtype=torch.float32, **options):
    """Three steps on a sliced, a channels-last and a complex weight. Returns the optimizer and their storages."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape, dtype=dtype):
        return torch.randn(shape, generator=generator, dtype=dtype).to(device)

    storages = [random(9, 12), random(4, 3, 3, 5), random(7, dtype=torch.complex64)]
    params = [storages[0][1:, 3::2], storages[1].permute(0, 3, 1, 2), storages[2]]
    optimizer = rule(params, lr=0.1, weight_decay=0.1, **options)
    for _ in range(3):
        params[0].grad = random(5).expand(8, 5)
        params[1].grad = random(4, 5, 3, 3)
        params[2].grad = random(7, dtype=torch.complex64).conj()
        optimizer.step(div_scale=4.0)
    return optimizer, [storage.cpu() for storage in storages]


def backends(optimizer):
    return {route.backend for route in goptim.explain(optimizer)}


@pytest.mark.skipif(not (STANDIN or torch.backends.mps.is_available()), reason="no mps device")
class TestOnGPU:
    @pytest.mark.parametrize("rule", [goptim.AdamW, goptim.Adam, goptim.Adamax])
    @pytest.mark.parametrize(
        "options",
        [
            {"maximize": True, "bias_correction": False},
            {"max_grad_norm": 0.5},
            {"dtype": torch.float16},
            {"dtype": torch.bfloat16, "state_dtype": torch.bfloat16, "rounding": "stochastic", "seed": 3},
            {"dtype": torch.bfloat16, "rounding": "compensated"},
        ],
    )
    def test_steps_follow_the_cpu(self, gpu, rule, options):
        reference, want = train("cpu", rule, **options)
        with gpu() as device:
            assert goptim.info().metal  # the self-check steps too
            with native(rows=9):
                optimizer, got = train(device, rule, **options)
            assert backends(optimizer) == {"metal"}
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(optimizer.grad_norm, reference.grad_norm)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
    @pytest.mark.parametrize(
        ("sampler", "arguments"), [("uniform", ()), ("normal", (1, 2)), ("exponential", (3,)), ("stable", (1.5, 0.5))]
    )
    def test_samplers_follow_the_cpu(self, gpu, sampler, arguments, dtype):
        def sample(device):
            storage = torch.zeros(3000, dtype=dtype, device=device)
            for out in (storage[5:1500], storage[1501::2]):
                getattr(goptim.random, sampler)(None, *arguments, seed=7, out=out)
            return storage.cpu()

        want = sample("cpu")
        with gpu() as device:
            assert goptim.info().metal
            torch.testing.assert_close(sample(device), want)

    @pytest.mark.parametrize("rounding", ["auto", "compensated"])
    def test_rows_that_are_ready_are_routed_once_for_each_kind(self, gpu, rounding):
        def fit(device):
            dtypes = [torch.float32, torch.bfloat16] * 10
            params = [parameter(torch.ones(9, 5, dtype=dtype, device=device)[1:], 0.5) for dtype in dtypes]
            optimizer = goptim.AdamW(params, rounding=rounding, max_grad_norm=1)
            optimizer.step()
            with native(rows=20), mock.patch.object(sort, "route", wraps=sort.route) as routed:
                optimizer.step()
            return [param.detach().cpu() for param in params], routed.call_count

        want, _ = fit("cpu")
        with gpu() as device:
            got, routed = fit(device)
        assert routed == 2
        torch.testing.assert_close(got, want)

    def test_8_bit_state_is_refused(self, gpu):
        with gpu() as device:
            param = torch.ones(1 << 14, device=device)
            param.grad = torch.ones_like(param)
            optimizer = goptim.AdamW([param], state_dtype=torch.int8)
            assert backends(optimizer) == {"refused"}
            with pytest.raises(RuntimeError, match="int8"):
                optimizer.step()
            assert (param == 1).all()

    @pytest.mark.filterwarnings("ignore:goptim steps")
    @pytest.mark.parametrize(
        ("weight", "grad", "backend"),
        [
            (((4, 1), 0), ((4, 1), 2), "torch"),  # interleaved
            (((2, 3), 0), ((2, 1), 12), "torch"),  # strides that do not nest
            (((4, 1), 0), ((4, 1), 10), "metal"),  # side by side
            (((4, 1), 0), ((4, 1), 0), "metal"),  # its own gradient
        ],
    )
    def test_views_of_one_storage_step_where_explain_says(self, gpu, weight, grad, backend):
        with gpu() as device:
            storage = torch.ones(20, device=device)
            param = storage.as_strided((3, 2), *weight)
            param.grad = storage.as_strided((3, 2), *grad)
            optimizer = goptim.Adam([param], lr=0.1)
            assert backends(optimizer) == {backend}
            optimizer.step()
        torch.testing.assert_close(param.cpu(), torch.full((3, 2), 0.9))

    @pytest.mark.parametrize("field", [2, 5], ids=["wrong offset", "wrong dtype"])
    def test_a_failed_self_check_warns_once_and_leaves_the_step_to_torch(self, gpu, unchecked, field):
        _, want = train("cpu", goptim.AdamW)
        with gpu() as device, pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            describe = _metal.describe

            def spoilt(tensor):
                return tuple(max(value - 1, 0) if i == field else value for i, value in enumerate(describe(tensor)))

            patch.setattr(_metal, "describe", spoilt)
            optimizer, got = train(device, goptim.AdamW)
            assert backends(optimizer) == {"torch"}
            assert "self-check" in goptim.explain(optimizer)[0].reason
            assert not goptim.info().metal
        assert sum("will not use Metal" in str(warning.message) for warning in caught) == 1
        torch.testing.assert_close(got, want)

    def test_the_self_check_ignores_and_keeps_global_state(self, gpu, unchecked):
        state = torch.get_rng_state()
        with gpu(), torch.inference_mode(), torch.device("meta"):
            assert _metal.available()
        assert torch.equal(torch.get_rng_state(), state)

    if STANDIN:

        def test_a_step_is_one_command_buffer_and_its_failure_an_exception(self, gpu, standin):
            with gpu() as device:
                optimizer, _ = train(device, goptim.AdamW, amsgrad=True)
                before = standin.commits()
                optimizer.step()
                assert standin.commits() == before + 1
                standin.fail("execution")
                with pytest.raises(RuntimeError, match="injected execution failure"):
                    optimizer.step()
            assert [int(state["step"]) for state in optimizer.state.values()] == [4, 4, 4]
