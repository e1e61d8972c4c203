"""Which threads and cores a step uses, and what it leaves on them."""

import concurrent.futures
import contextlib
import ctypes
import mmap
import os
import platform
import sys
import threading
from pathlib import Path

import pytest
import torch

import goptim
from support import assert_same, native, parameter, snapshot, train
from workers import TWO_THREADS, Workers, in_children, in_worker

CORES = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else [0]
PAGES = 4096

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
two_cores = pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")

on_last_core = Workers(env=TWO_THREADS, launcher=["taskset", "--cpu-list", str(CORES[-1])])
bound = Workers(env=TWO_THREADS | {"OMP_PROC_BIND": "close", "OMP_PLACES": "threads"})


def page_faults():
    faults = {}
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # a thread that a smaller team let go
            faults[int(task.name)] = int((task / "stat").read_text().rpartition(")")[2].split()[7])
    return faults


def threads_that_write(write):
    """The first thread to write to a page of a new mapping is charged a page fault, which shows who did the work."""
    few = PAGES // 16
    for _ in range(20):
        memory = mmap.mmap(-1, PAGES * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        memory[:: mmap.PAGESIZE]  # takes the faults of reading, which leaves one per page for writing
        before = page_faults()
        write(torch.frombuffer(memory, dtype=torch.float32))
        taken = {thread: faults - before.get(thread, 0) for thread, faults in page_faults().items()}
        # More faults than pages are of other memory, and could make a bystander look like a worker.
        if PAGES <= sum(taken.values()) <= PAGES + few:
            return {thread for thread, faults in taken.items() if faults > few}
    raise AssertionError(f"the page faults never added up to {PAGES}: {taken}")


def torch_threads():
    return threads_that_write(lambda tensor: tensor.fill_(1))


def stepper():
    """A function that steps the tensor it is given, with everything else already in memory."""
    weight = parameter(torch.ones(PAGES * mmap.PAGESIZE // 4), 1)
    optimizer = goptim.AdamW([weight])
    optimizer.step()

    def step(tensor):
        weight.data = tensor
        with native(rows=1):
            optimizer.step()

    return step


def threads_of_steps(step, count):
    """Steps until `count` threads have been seen: one that the system runs late may find its share done."""
    seen = set()
    for attempt in range(500):
        threads = threads_that_write(step)
        assert 1 <= len(threads) <= count, f"{len(threads)} threads worked, with {count} allowed"
        seen |= threads
        if attempt >= 3 and len(seen) >= count:
            return seen
    raise AssertionError(f"only {len(seen)} of {count} threads ever worked")


def cores_of(threads):
    return sorted(sorted(os.sched_getaffinity(thread)) for thread in threads)


@on_linux
@pytest.mark.parametrize("count", [1, 3, 2])
@in_worker
def test_step_runs_on_torchs_threads(count):
    torch.set_num_threads(count)
    assert threads_of_steps(stepper(), count) == torch_threads()
    assert goptim.info().threads == count


@on_linux
@pytest.mark.parametrize("count", [1, 2])
@in_worker
def test_forked_child_obeys_the_thread_count(count):
    step = stepper()

    def child():
        torch.set_num_threads(count)  # LLVM's OpenMP forgets the parent's
        step(torch.empty(PAGES * mmap.PAGESIZE // 4))  # takes the faults of copying the parent's state
        threads_of_steps(step, count)

    in_children(child)


@in_worker
def test_two_python_threads_step_different_optimizers():
    torch.set_num_threads(2)
    together = threading.Barrier(2)

    def run(rule, wait):
        params = [parameter(torch.linspace(-1, 1, size)) for size in (100_000, 7)]
        optimizer = rule(params, max_grad_norm=1.0)
        for step in range(20):
            wait()
            train(optimizer, 1, first=step)
        return snapshot(optimizer)

    rules = [goptim.AdamW, goptim.Adamax]
    alone = [run(rule, lambda: None) for rule in rules]
    with native(), concurrent.futures.ThreadPoolExecutor(2) as pool:
        at_once = list(pool.map(lambda rule: run(rule, lambda: together.wait(60)), rules))
    assert_same(at_once, alone)


def keeps_subnormals():
    """For each element of an operator that runs on all of torch's threads."""
    subnormals = torch.full((1 << 18,), 64, dtype=torch.int32).view(torch.float32)
    return (subnormals * 2).view(torch.int32) == 128


@pytest.mark.parametrize("flush", [False, True])
@in_worker
def test_subnormal_mode_of_every_thread_is_unchanged(flush):
    torch.set_num_threads(2)
    optimizer = goptim.AdamW([parameter(torch.ones(1 << 20), 1)])
    assert torch.set_flush_denormal(flush)
    before = keeps_subnormals()
    assert before[0] != flush
    with native():
        for _ in range(20):
            optimizer.step()
    assert_same(keeps_subnormals(), before)
    torch.set_flush_denormal(False)


@in_worker
def test_rounding_mode_is_unchanged_and_does_not_change_the_result():
    libc = ctypes.CDLL(None)
    upward = 0x800 if platform.machine() == "x86_64" else 0x400000
    values, one, tiny = torch.randn(100_000), 1.0, 1e-30
    usual, rounding_up = (goptim.AdamW([parameter(values.clone(), values.flip(0))]) for _ in range(2))
    with native(rows=2):
        usual.step()
        assert libc.fesetround(upward) == 0
        rounding_up.step()
    assert one + tiny > one
    libc.fesetround(0)
    assert_same(snapshot(rounding_up), snapshot(usual))


@pytest.mark.slow
@on_linux
@two_cores
@on_last_core
def test_taskset_is_obeyed():
    torch.set_num_threads(2)
    assert len(CORES) == 1
    assert cores_of(threads_of_steps(stepper(), 2)) == [CORES, CORES]
    assert all(cores == CORES for cores in cores_of(page_faults()))


@pytest.mark.slow
@on_linux
@two_cores
@bound
def test_omp_proc_bind_is_obeyed():
    torch.set_num_threads(2)
    team = torch_threads()
    (first,), (second,) = pinned = cores_of(team)
    assert first != second
    assert threads_of_steps(stepper(), 2) == team
    assert cores_of(team) == pinned
