"""A step works in a forked child, whatever the parent was doing."""

import contextlib
import subprocess
import sys
import threading

import pytest
import torch

import goptim
from support import assert_close, assert_same, native, parameter
from workers import TWO_THREADS, Workers, in_children, in_worker

# Enough for torch and for goptim to use their threads.
LARGE = 1 << 18

never_loaded = Workers(env=TWO_THREADS)


def large_optimizer(dtype=torch.float32, **options):
    """Building it starts torch's OpenMP team, which a forked child cannot use."""
    return goptim.AdamW([parameter(torch.ones(LARGE, dtype=dtype), 1)], lr=0.1, weight_decay=0, **options)


def weight_of(optimizer):
    return optimizer.param_groups[0]["params"][0]


def step_to(optimizer, value):
    with native(rows=1):
        optimizer.step()
    assert_filled(weight_of(optimizer), value)


def assert_filled(tensor, value):
    # In pieces that torch handles on one thread: its own operators may hang after a fork.
    for piece in tensor.detach().split(1 << 14):
        assert_close(piece, torch.full(piece.shape, value))


@contextlib.contextmanager
def in_another_thread(function):
    """Calls the function over and over."""
    started, stop = threading.Event(), threading.Event()

    def repeat():
        while not stop.is_set():
            started.set()
            function()

    thread = threading.Thread(target=repeat)
    thread.start()
    started.wait()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@never_loaded
def test_parent_used_openmp_but_never_loaded_the_library():
    optimizer = large_optimizer()
    in_children(lambda: step_to(optimizer, 0.9))
    assert "goptim._native" not in sys.modules


@never_loaded
def test_parent_is_loading_the_library_in_another_thread():
    optimizer = large_optimizer()

    def load_and_fork():
        with in_another_thread(goptim.info):
            in_children(*[lambda: step_to(optimizer, 0.9)] * 3)

    in_children(load_and_fork)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_goptim_first_imported_in_the_child():
    script = """if True:
        import os, signal, torch
        torch.set_num_threads(2)
        weight, grad, *moments = (torch.full((1 << 18,), value) for value in (1.0, 1.0, 0.0, 0.0))
        if os.fork() == 0:
            signal.alarm(60)
            import goptim
            goptim.functional.adam_step([weight], [grad], moments[:1], moments[1:], [torch.tensor(0.0)], lr=0.1)
            print(*{round(value, 5) for value in weight.tolist()})
        else:
            print(os.wait()[1])
    """
    result = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True, timeout=180, check=True)
    assert result.stdout.split() == ["0.9", "0"]


@in_worker
def test_idle_parent_and_its_children_each_go_on():
    optimizer = large_optimizer()
    step_to(optimizer, 0.9)
    in_children(*[lambda: step_to(optimizer, 0.8)] * 3)
    step_to(optimizer, 0.8)


@in_worker
def test_parent_is_stepping_in_another_thread():
    busy, optimizer = large_optimizer(), large_optimizer()
    step_to(busy, 0.9)
    with in_another_thread(busy.step):
        in_children(*[lambda: step_to(optimizer, 0.9)] * 8)
    assert busy.state[weight_of(busy)]["step"] > 1


@in_worker
def test_grandchildren():
    optimizer = large_optimizer()

    def generation(steps):
        step_to(optimizer, 1 - 0.1 * steps)
        if steps < 4:
            in_children(lambda: generation(steps + 1))

    generation(1)


@pytest.mark.parametrize(
    "options",
    [
        dict(amsgrad=True),
        dict(max_grad_norm=1.0),
        dict(state_dtype=torch.int8),
        dict(dtype=torch.bfloat16, rounding="compensated"),
        dict(dtype=torch.bfloat16, rounding="stochastic", state_dtype=torch.bfloat16),
    ],
    ids=["amsgrad", "clipped", "int8", "compensated", "stochastic"],
)
@in_worker
def test_first_step_in_the_child_creates_large_state(options):
    in_parent, in_child = large_optimizer(**options), large_optimizer(**options)
    weight_of(in_child).share_memory_()

    def two_steps(optimizer):
        with native(rows=2):
            optimizer.step()
            optimizer.step()

    two_steps(in_parent)
    in_children(lambda: two_steps(in_child))
    assert_same(weight_of(in_child), weight_of(in_parent))


@in_worker
def test_hogwild():
    shared = large_optimizer()
    weight_of(shared).share_memory_()
    large_optimizer().step()  # the parent has used the library
    turn = torch.multiprocessing.get_context("fork").Lock()

    def train():
        for _ in range(3):
            with turn, native(rows=1):  # in turns, so that no update is lost and the result is known
                shared.step()

    in_children(train, train)
    assert_filled(weight_of(shared), 0.4)


class Adapting(torch.utils.data.Dataset):
    """Each item takes a step and a draw."""

    def __len__(self):
        return 4

    def __getitem__(self, index):
        step_to(large_optimizer(), 0.9)
        return goptim.random.normal(LARGE, seed=index)


@in_worker
def test_dataloader_workers():
    in_parent = [Adapting()[index] for index in range(4)]
    loader = torch.utils.data.DataLoader(Adapting(), None, num_workers=2, multiprocessing_context="fork", timeout=60)
    assert_same(list(loader), in_parent)
