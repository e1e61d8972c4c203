"""reuse_memory, in processes of its own. These count pages: speed and the peaks of real programs are benchmarked."""

import contextlib
import ctypes
import mmap
import os
import random
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

import goptim
from goptim._patch import allocator
from support import require_tool
from workers import Workers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reuse_memory needs Linux")

MB = 1 << 20
OWN_ALLOCATOR = "this build of torch has an allocator of its own"
HUGE_PAGES = "".join(path.read_text() for path in Path("/sys/kernel/mm").glob("transparent_hugepage/enabled"))

# Through a shell's fork, since a program that pytest starts itself inherits pytest's peak of resident memory.
reusing = Workers(env={"OMP_NUM_THREADS": "1"}, launcher=("sh", "-c", '"$@"; exit', "sh"))


@pytest.fixture(scope="module", autouse=True)
def torch_uses_malloc():
    require_tool("nm")
    imports = subprocess.check_output(["nm", "-Du", f"{torch.__path__[0]}/lib/libc10.so"], text=True)
    if "posix_memalign" not in imports:
        assert allocator.install() == OWN_ALLOCATOR
        pytest.skip(OWN_ALLOCATOR)


def turn_on():
    with mock.patch.object(allocator, "_SWEEP_MILLISECONDS", 1000):
        assert goptim.reuse_memory() is True
    if "[always]" in HUGE_PAGES:
        ctypes.CDLL(None).prctl(41, 1, 0, 0, 0)  # PR_SET_THP_DISABLE: huge pages alone would hide most faults
    in_a_fork(lambda: 0)  # which returns what the last test left spare


def in_a_fork(function):
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            os.write(writer, str(function()).encode())
        finally:
            os._exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    with os.fdopen(reader) as pipe:
        return int(pipe.read())


def status_bytes(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


def resident_bytes():
    return status_bytes("VmRSS")


def peak_bytes(work):
    Path("/proc/self/clear_refs").write_text("5")
    work()
    return status_bytes("VmHWM")


@contextlib.contextmanager
def limited(name, most):
    import resource

    limits = resource.getrlimit(getattr(resource, name))
    resource.setrlimit(getattr(resource, name), (most, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(getattr(resource, name), limits)


def block(megabytes):
    return torch.ones(int(megabytes * MB), dtype=torch.uint8)


def faults(work):
    import resource

    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    work()
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


@reusing
def test_older_tensors_stay_valid_and_new_ones_stop_faulting():
    older = block(40)
    turn_on()
    assert faults(lambda: block(40)) > 500
    assert faults(lambda: block(40)) < 50
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(faults, lambda: block(40)).result() < 100
    assert older.resize_(41 * MB)[: 40 * MB].all()
    assert allocator.reused_bytes() >= 80 * MB
    assert "goptim._native" not in sys.modules


@reusing
def test_a_large_tensor_starts_as_zeros():
    turn_on()
    for _ in range(3):
        reused = allocator.reused_bytes()
        fresh = torch.Tensor(4096, 4096)
        assert not fresh.any()
        fresh.fill_(float("nan"))
        del fresh
    assert allocator.reused_bytes() >= reused + 64 * MB


@reusing
def test_fused_sgd_trains_after_a_skipped_first_step():
    """Torch then leaves the momentum as `empty_like` made it."""
    turn_on()
    weight = torch.zeros(9 * MB, requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight], lr=1, momentum=0.9, fused=True), torch.amp.GradScaler("cpu")
    for factor in (float("inf"), 1):
        scaler.scale(weight.sum() * factor).backward()
        torch.full([20 * MB], float("nan"))
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert weight.aminmax() == (-1, -1)


@reusing
def test_pages_that_are_never_written_take_no_memory():
    turn_on()
    before = resident_bytes()
    for column in range(0, 250_000, 25_000):
        rows = torch.empty(500, 250_000)
        assert not rows[:, max(column - 25_000, 0)].any()
        rows[:, column : column + 250] = 1
        assert resident_bytes() < before + 20 * MB
        del rows
    for _ in range(2):
        assert torch.empty(25 * MB).sum() == 0
        assert resident_bytes() < before + 20 * MB


@pytest.mark.parametrize(("limit", "field"), [("RLIMIT_AS", "VmSize"), ("RLIMIT_DATA", "VmData")])
@pytest.mark.parametrize("freed_first", [False, True])
@reusing
def test_a_later_limit_leaves_the_program_as_much_room(limit, field, freed_first):
    turn_on()
    most, tensors = status_bytes(field) + 300 * MB, [torch.empty(200 * MB, dtype=torch.uint8)]
    assert most < 32 << 30
    if freed_first:
        tensors.clear()
    with limited(limit, most):
        tensors.clear()
        for _ in range(2):
            mmap.mmap(-1, 200 * MB, flags=mmap.MAP_PRIVATE).close()
            torch.empty(200 * MB, dtype=torch.uint8)
        assert "ulimit" in allocator.obstacle()
    block(40)
    assert faults(lambda: block(40)) < 50


@reusing
def test_spare_memory_makes_way_for_other_allocations():
    turn_on()
    others, before = [], resident_bytes()
    peak_bytes(lambda: None)
    block(400)
    while resident_bytes() > before + 350 * MB:
        others.append(b"x" * 4 * MB)
        time.sleep(0.005)
        assert len(others) < 40
    assert others


@reusing
def test_the_pool_holds_little_more_than_the_tensors_ever_needed():
    turn_on()
    before, kept = resident_bytes(), []

    def grow_between_survivors():
        for megabytes in range(40, 70, 5):  # no hole fits the next one
            large = block(megabytes)
            kept.append(block(0.1))
            del large

    assert peak_bytes(grow_between_survivors) - before < 100 * MB


@reusing
def test_tensors_of_any_size_on_any_thread_keep_their_values():
    def churn(seed):
        choose, live = random.Random(seed), {}
        for _ in range(1500):
            slot = choose.randrange(1, 60)
            if slot in live:
                assert live.pop(slot).aminmax() == (slot, slot)
            else:
                live[slot] = torch.full((int(2 ** choose.uniform(13, 22)),), slot, dtype=torch.uint8)
                assert live[slot].data_ptr() % 64 == 0

    turn_on()
    with ThreadPoolExecutor(3) as pool:
        runs = [pool.submit(churn, seed) for seed in range(3)]
        for _ in range(5):
            assert in_a_fork(lambda: int(block(1).max())) == 1
        for run in runs:
            run.result()


@reusing
def test_a_forked_child_keeps_none_of_the_parents_memory():
    turn_on()
    inherited = [block(60)]
    block(100)
    with_spare = resident_bytes()

    def free_the_inherited():
        before = resident_bytes()
        assert before < with_spare - 90 * MB
        assert inherited.pop().min() == 1
        return before - resident_bytes()

    assert in_a_fork(free_the_inherited) > 40 * MB
    assert inherited[0].min() == 1


@reusing
def test_memory_that_goes_unused_is_given_back():
    turn_on()
    kept, before = block(1), resident_bytes()
    block(80)
    assert resident_bytes() > before + 70 * MB
    deadline = time.monotonic() + 60
    while resident_bytes() > before + 10 * MB:
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert kept.min() == 1


@reusing
def test_torchs_error_and_its_profiler_are_unchanged():
    turn_on()
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        torch.empty(1 << 60, dtype=torch.uint8)
    with torch.profiler.profile(profile_memory=True) as profile:
        block(3)
    assert max(event.cpu_memory_usage for event in profile.events()) == 3 * MB


_OBSTACLES = """
import goptim
from goptim._patch import allocator
print(goptim.reuse_memory(), allocator.install())
"""
_ANOTHER_ALLOCATOR = """
#include <stddef.h>
void *__libc_memalign(size_t, size_t);
int posix_memalign(void **result, size_t alignment, size_t bytes) {
    return (*result = __libc_memalign(alignment, bytes)) ? 0 : 12;
}
"""


def test_a_preloaded_allocator_is_left_alone(tmp_path):
    library = tmp_path / "libother.so"
    compiler = [require_tool("cc"), "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(compiler, input=_ANOTHER_ALLOCATOR, text=True, check=True)
    environment = os.environ | {"LD_PRELOAD": str(library)}
    output = subprocess.check_output([sys.executable, "-c", _OBSTACLES], env=environment, text=True)
    assert output == "False another allocator is preloaded\n"


@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_a_limited_process_is_left_alone(limit):
    with limited(limit, 1 << 44):
        assert goptim.reuse_memory() is False
        assert "ulimit" in allocator.install()


def test_a_system_that_does_not_overcommit_is_left_alone(tmp_path, monkeypatch):
    (tmp_path / "overcommit_memory").write_text("2\n")
    monkeypatch.setattr(allocator, "_OVERCOMMIT", tmp_path / "overcommit_memory")
    assert allocator.install() == "the system does not overcommit memory"
    assert allocator.reused_bytes() is None
