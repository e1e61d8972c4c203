"""What Windows does its own way: its OpenMP has no GOMP_parallel, and a process may hold several C runtimes."""

import ctypes
import subprocess
import sys

import pytest
import torch

import goptim
from goptim._runtime.loader import runtime
from support import assert_same, native, parameter, snapshot, train

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="is about Windows")

Work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
Parallel = ctypes.CFUNCTYPE(None, Work, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)


@pytest.fixture(autouse=True)
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("count", [1, 3, 2])
def test_the_library_is_given_a_team_of_torchs_openmp(count):
    openmp = ctypes.CDLL("libiomp5md.dll")
    seen = []
    assert runtime().parallel
    Parallel(runtime().parallel)(Work(lambda data: seen.append((data, openmp.omp_get_thread_num()))), 42, count, 0)
    assert sorted(seen) == [(42, number) for number in range(count)]
    assert torch.get_num_threads() == 3


def test_the_team_gives_the_bits_of_one_thread():
    results = []
    for count in (3, 1):
        torch.set_num_threads(count)
        optimizer = goptim.AdamW([parameter(torch.arange(300_000.0))], max_grad_norm=1.0)
        with native():
            train(optimizer, 5)
        results.append(snapshot(optimizer))
    assert_same(*results)


def test_an_instruction_set_chosen_from_python_is_seen():
    program = "import os, goptim; os.environ['GOPTIM_ISA'] = 'portable'; print(goptim.info().isa)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "portable"
