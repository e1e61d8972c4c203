"""Ctrl-C finds a step wholly done or not begun, and other libraries' signal handlers are harmless."""

import ctypes
import faulthandler
import itertools
import os
import signal
import subprocess
import sys
import threading
import warnings

import pytest
import torch

import goptim
from support import Subclass, assert_same, counting, handling, native, parameter, require_tool, snapshot
from workers import in_children, in_worker


def optimizer_after(steps, size, mixed):
    params = [parameter(torch.ones(size), 1), parameter(torch.ones(3, dtype=torch.bfloat16), 1)]
    if mixed:
        params.append(parameter(torch.ones(3), torch.ones(3).as_subclass(Subclass)))
    optimizer = goptim.AdamW(params, lr=0.1)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "goptim steps")
        for _ in range(steps):
            optimizer.step()
    return optimizer


def values(optimizer):
    return [(weight.tolist(), {k: v.tolist() for k, v in state.items()}) for weight, state in snapshot(optimizer)]


def step_interrupted_at(line, optimizer, number=signal.SIGINT):
    """Raises a signal when the step has run that many lines of goptim's and torch.optim's. False if it ends before."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            signal.raise_signal(number)
        return trace if frame.f_globals.get("__name__", "").startswith(("goptim", "torch.optim.adam")) else None

    try:
        with torch.enable_grad():
            sys.settrace(trace)
            optimizer.step()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    assert next(lines) <= line, "the interrupt was lost"
    return False


@pytest.mark.parametrize("mixed", [False, True], ids=["native", "mixed"])
@pytest.mark.parametrize("steps", [0, 1], ids=["first", "later"])
@in_worker
def test_ctrl_c_at_any_line(steps, mixed):
    warnings.filterwarnings("ignore", "goptim steps")
    with counting() as count:
        outcomes = [values(optimizer_after(done, 3, mixed)) for done in (steps, steps + 1)]
    assert count.rows > 0
    assert bool(count.by_torch) == mixed
    seen = set()
    for line in itertools.count():
        optimizer = optimizer_after(steps, 3, mixed)
        with handling():
            if not step_interrupted_at(line, optimizer):
                break
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert values(optimizer) in outcomes, f"split at line {line}: {values(optimizer)}"
        seen.add(outcomes.index(values(optimizer)))
    assert seen == {0, 1}


@pytest.mark.slow
@pytest.mark.parametrize("mixed", [False, True], ids=["native", "mixed"])
@in_worker
def test_an_alarm_at_any_line_of_the_first_step(mixed):
    warnings.filterwarnings("ignore", "goptim steps")
    outcomes, seen = [values(optimizer_after(done, 3, mixed)) for done in (0, 1)], []
    for line in itertools.count():
        optimizer = optimizer_after(0, 3, mixed)
        with handling(signal.SIGALRM):
            if not step_interrupted_at(line, optimizer, signal.SIGALRM):
                break
        seen.append(values(optimizer))
    assert all(outcome in outcomes for outcome in seen)
    assert all(outcome in seen for outcome in outcomes)


@pytest.mark.parametrize("mixed", [False, True], ids=["native", "mixed"])
@in_worker
def test_faulthandlers_registration_survives_a_step(mixed, tmp_path):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with (tmp_path / "stacks").open("w") as file:
        faulthandler.register(signal.SIGINT, file)
        optimizer_after(2, 3, mixed)
        signal.raise_signal(signal.SIGINT)
        faulthandler.unregister(signal.SIGINT)
    assert "most recent call first" in (tmp_path / "stacks").read_text()


@pytest.mark.parametrize("mixed", [False, True], ids=["native", "mixed"])
@pytest.mark.parametrize("steps", [0, 1], ids=["first", "later"])
@in_worker
def test_ctrl_c_inside_the_kernel(steps, mixed):
    warnings.filterwarnings("ignore", "goptim steps")
    optimizer, finished = (optimizer_after(done, 1 << 22, mixed) for done in (steps, steps + 1))
    weight = optimizer.param_groups[0]["params"][0].detach()
    start = weight[0].item()

    def interrupt_once_writing_begins():
        while weight[0].item() == start:
            pass
        os.kill(os.getpid(), signal.SIGINT)

    watcher = threading.Thread(target=interrupt_once_writing_begins, daemon=True)
    with handling(), pytest.raises(KeyboardInterrupt):
        watcher.start()
        optimizer.step()
        while True:  # the signal may be late
            watcher.join(0.01)
    assert_same(snapshot(optimizer), snapshot(finished))


# On a goroutine's stack, a few kilobytes with no guard page, a handler overwrites Go's heap, often unnoticed.
HANDLER = """
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>

volatile int calls, calls_on_a_goroutine;
static intptr_t main_stack;

static void handle(int number) {
    stack_t alternate;
    sigaltstack(NULL, &alternate);
    intptr_t here = (intptr_t)&number, thread_stack = (intptr_t)pthread_self(), reach = 64 << 20;
    calls_on_a_goroutine +=
        !(alternate.ss_flags & SS_ONSTACK) && labs(here - main_stack) > reach && labs(here - thread_stack) > reach;
    calls++;
}

void install(int number) {
    main_stack = (intptr_t)&number;
    calls = calls_on_a_goroutine = 0;
    signal(number, handle); /* without SA_ONSTACK */
}
"""


@pytest.fixture
def handler_library(tmp_path):
    path = tmp_path / "handler.so"
    command = [require_tool("cc"), "-shared", "-fPIC", "-xc", "-", "-o", path]
    subprocess.run(command, input=HANDLER, text=True, check=True, timeout=60)
    return path


def assert_steps_survive(library, number, timer=None):
    """Returns how often a handler ran, which was installed after the Go runtime had started."""
    torch.set_num_threads(1)  # for torch's operators in a forked child
    quiet, signalled = (optimizer_after(1, 1 << 20, mixed=False) for _ in range(2))
    torch.set_num_threads(2)
    for _ in range(100):
        quiet.step()
    handler = ctypes.CDLL(str(library))
    handler.install(number)
    if timer is not None:
        signal.setitimer(timer, 0.001, 0.001)
    with native():
        for _ in range(100):
            signalled.step()
    if timer is not None:
        signal.setitimer(timer, 0)
    torch.set_num_threads(1)
    assert_same(snapshot(signalled), snapshot(quiet))
    torch.set_num_threads(2)
    calls, unsafe = (ctypes.c_int.in_dll(handler, name).value for name in ("calls", "calls_on_a_goroutine"))
    assert unsafe == 0, f"{unsafe} of {calls} calls ran on a goroutine's stack"
    return calls


@in_worker
def test_go_sends_no_signals_to_a_later_handler(handler_library):
    def check():
        assert assert_steps_survive(handler_library, signal.SIGURG) == 0

    check()
    in_children(check)


@pytest.mark.parametrize("forked", [False, True], ids=["on torch's threads", "on goroutines"])
@pytest.mark.parametrize("name", ["REAL", "PROF"])
@in_worker
def test_later_c_handler_fires_during_steps(handler_library, name, forked):
    number = signal.SIGALRM if name == "REAL" else signal.SIGPROF

    def check():
        assert assert_steps_survive(handler_library, number, getattr(signal, f"ITIMER_{name}")) > 0

    in_children(check) if forked else check()


@in_worker
def test_a_handler_installed_between_brief_steps_stays_off_go_stacks(handler_library):
    """Steps this small and this frequent block signals, and only now and then look at every handler."""
    optimizer, handler = optimizer_after(1, 30_000, mixed=False), ctypes.CDLL(str(handler_library))
    calls = 0
    handler.install(signal.SIGALRM)
    signal.setitimer(signal.ITIMER_REAL, 0.0001, 0.0001)
    try:
        with native():
            for _ in range(2000):
                handler.install(signal.SIGALRM)
                optimizer.step()
                assert ctypes.c_int.in_dll(handler, "calls_on_a_goroutine").value == 0
                calls += ctypes.c_int.in_dll(handler, "calls").value
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    assert calls > 100
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
