"""Bad memory and too little address space are exceptions, and nothing leaks."""

import contextlib
import ctypes
import gc
import mmap
import sys
import weakref

import psutil
import pytest
import torch

import goptim
from support import assert_close, assert_same, native, parameter, snapshot
from workers import TWO_THREADS, Workers, in_children, in_worker

MIB = 1 << 20

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
never_loaded = Workers(env=TWO_THREADS)


def optimizer_of(size):
    weight = parameter(torch.ones(size), 1)
    return weight, goptim.AdamW([weight], lr=0.1, weight_decay=0)


def assert_still_steps():
    weight, optimizer = optimizer_of(1000)
    with native(rows=1):
        optimizer.step()
    assert_close(weight, torch.full((1000,), 0.9))


@contextlib.contextmanager
def room_for(size):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.mark.slow
@on_linux
@never_loaded
def test_too_little_address_space_to_load():
    assert "goptim._native" not in sys.modules
    weight, optimizer = optimizer_of(1000)
    for size in (16, 512, 1500):
        with room_for(size * MIB), pytest.raises(MemoryError, match="ulimit -v"):
            optimizer.step()
    assert_same(weight.detach(), torch.ones(1000))
    assert not optimizer.state
    with room_for(2100 * MIB):
        assert_still_steps()


@on_linux
@pytest.mark.parametrize("forked", [False, True], ids=["parent", "child"])
@in_worker
def test_address_space_runs_out_after_loading(forked):
    weight, optimizer = optimizer_of(1 << 16)
    many = goptim.AdamW([parameter(torch.ones(2), 1) for _ in range(2000)])

    def check():
        optimizer.step()
        many.step()
        before = weight[:9].clone()
        with room_for(8 * MIB), pytest.raises(MemoryError, match="ulimit -v"):
            optimizer.step()
        assert_same(weight[:9], before)
        assert optimizer.state[weight]["step"] == 1
        with room_for(200 * MIB), native(rows=2001):
            optimizer.step()
            many.step()

    in_children(check) if forked else check()


def spoiled(size, how, folder):
    """Zeros on a mapping of their own, whose last page is out of bounds."""
    length = -(-size * 4 // mmap.PAGESIZE) * mmap.PAGESIZE
    libc = ctypes.CDLL(None)
    with (folder / "mapped").open("w+b") as file:
        file.truncate(length)
        tensor = torch.frombuffer(mmap.mmap(file.fileno(), length), dtype=torch.float32)[:size]
        page = ctypes.c_void_p(tensor.data_ptr() + length - mmap.PAGESIZE), ctypes.c_size_t(mmap.PAGESIZE)
        if how == "truncated":
            file.truncate(length - mmap.PAGESIZE)
        elif how == "read-only":
            assert libc.mprotect(*page, mmap.PROT_READ) == 0
        else:  # faults as an unmapped page does, but no other allocation can move in
            assert libc.mprotect(*page, 0) == 0
    return tensor


@pytest.mark.parametrize("size", [100, 1 << 18], ids=["one thread", "all threads"])
@pytest.mark.parametrize(
    ("role", "how"),
    [
        ("weight", "read-only"),
        ("weight", "inaccessible"),
        ("weight", "truncated"),
        ("grad", "inaccessible"),
        ("exp_avg_sq", "read-only"),
        ("step", "read-only"),
        ("step", "inaccessible"),
    ],
)
@in_worker
def test_memory_fault_is_an_exception(role, how, size, tmp_path):
    weight, optimizer = optimizer_of(size)
    optimizer.step()
    if role == "weight":
        weight.data = spoiled(size, how, tmp_path)
    elif role == "grad":
        weight.grad = spoiled(size, how, tmp_path)
    else:
        optimizer.state[weight][role] = spoiled(1, how, tmp_path)[0] if role == "step" else spoiled(size, how, tmp_path)
    for _ in range(3):
        with pytest.raises(RuntimeError, match="memory fault"):
            optimizer.step()
    assert_still_steps()


@in_worker
def test_memory_fault_in_a_forked_child(tmp_path):
    assert_still_steps()
    weight, optimizer = optimizer_of(1 << 18)
    weight.data = spoiled(1 << 18, "read-only", tmp_path)

    def child():
        with pytest.raises(RuntimeError, match="memory fault"):
            optimizer.step()
        assert_still_steps()

    in_children(child)


@in_worker
def test_memory_fault_in_a_norm_or_a_draw(tmp_path):
    weight, optimizer = optimizer_of(1 << 18)
    optimizer.max_grad_norm = 1.0
    weight.grad = spoiled(1 << 18, "inaccessible", tmp_path)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="memory fault"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)
    with pytest.raises(RuntimeError, match="memory fault"):
        goptim.random.uniform(out=weight.grad)


def assert_no_leak(work, repeats):
    """Measures after a warm-up, in which Go's heap reaches the size at which it is collected."""

    def usage_after(count):
        for index in range(count):
            work(index)
        gc.collect()
        process = psutil.Process()
        return process.memory_info().rss, sys.getallocatedblocks(), process.num_threads()

    before = usage_after(repeats // 5)
    memory, objects, threads = (now - then for now, then in zip(usage_after(repeats), before, strict=True))
    assert memory < 3 * MIB, f"{memory} more bytes"
    assert objects < 500, f"{objects} more Python objects"
    assert threads <= 2, f"{threads} more threads"  # Go starts its few helper threads when it first needs them


@pytest.mark.slow
@in_worker
def test_100_000_steps_leak_nothing():
    small, large = parameter(torch.ones(8), 1), parameter(torch.ones(1 << 15), 1)
    optimizer, grad = goptim.AdamW([small, large]), large.grad

    def step(index):
        large.grad = grad if index % 100 == 0 else None  # wakes the other threads
        optimizer.step()

    with native():
        step(0)
        references = sys.getrefcount(small)
        assert_no_leak(step, 100_000)
    assert sys.getrefcount(small) == references
    assert optimizer.state[small]["step"] == 120_001


@pytest.mark.slow
@in_worker
def test_10_000_optimizers_leak_nothing():
    alive = weakref.WeakSet()

    def make_and_drop(_):
        _, optimizer = optimizer_of(1000)
        optimizer.step()
        alive.add(optimizer)

    with native(rows=12_000):
        assert_no_leak(make_and_drop, 10_000)
    assert not alive
