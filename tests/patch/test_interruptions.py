"""Wherever a signal handler raises, its error comes out, and the work was done at most once."""

import contextlib
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from patched import class_named, made

import goptim
from goptim._runtime import loader
from support import handling, parameter, params_of

PACKAGE = str(Path(goptim.__file__).parent)


class Alarm(TypeError, RuntimeError, ValueError, KeyError, MemoryError, ArithmeticError):
    """Whatever of these some code catches, it catches this."""


class AlarmOfTheSystem(TimeoutError):
    """An OSError, which cannot join the others."""


@contextlib.contextmanager
def signalled_at(line, error):
    """A real signal arrives when goptim first reaches that line. Yields the lines that it has reached."""
    reached = {}

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        place = (frame.f_code.co_filename, frame.f_lineno)
        if event == "line" and place not in reached:
            reached[place] = True
            if place == line:
                signal.raise_signal(signal.SIGINT)
        return trace

    def handler(*_):
        raise error

    tracer = sys.gettrace()
    # `enable_grad` also mends the grad mode if the signal cuts short a return to it.
    with handling(handler=handler), torch.enable_grad():
        sys.settrace(trace)
        try:
            yield reached
        finally:
            sys.settrace(tracer)


def assert_done_once_or_not_at_all(prepare, look, error=Alarm, within=""):
    """`prepare` returns an object and the work to do on it."""
    for _ in range(2):  # the first fills the caches
        subject, work = prepare()
        before = look(subject)
        with signalled_at(None, error) as lines:
            work()
    after, outcomes = look(subject), set()
    for line in (line for line in lines if within in line[0].removeprefix(PACKAGE)):
        subject, work = prepare()
        with contextlib.suppress(error), signalled_at(line, error) as reached:
            work()
            assert line not in reached, f"the error was swallowed at {line}"
        got = look(subject)
        assert got in (before, after), f"half was done at {line}"
        outcomes.add(got == after)
    return outcomes


def snapshot(optimizer):
    states = [{key: value.tolist() for key, value in state.items()} for state in optimizer.state.values() if state]
    return [param.tolist() for param in params_of(optimizer)], states


def stepping(cls, earlier_steps, **options):
    def prepare():
        optimizer = made(cls, [parameter(torch.ones(2, 3), 1.0) for _ in range(2)], lr=0.1, **options)
        for _ in range(earlier_steps):
            optimizer.step()
        return optimizer, optimizer.step

    return prepare


@pytest.mark.parametrize(("earlier_steps", "options"), [(0, {}), (1, {"max_grad_norm": 1.0})], ids=str)
def test_in_a_step_of_our_own(earlier_steps, options):
    outcomes = assert_done_once_or_not_at_all(stepping(goptim.AdamW, earlier_steps, **options), snapshot)
    assert outcomes == {False, True}


@pytest.mark.parametrize(
    ("name", "earlier_steps", "within"), [("AdamW", 0, ""), ("AdamW", 1, ""), ("Muon", 1, "_step")]
)
def test_in_a_patched_step(name, earlier_steps, within):
    prepare = stepping(getattr(torch.optim, name), earlier_steps)
    with goptim.patch():
        assert assert_done_once_or_not_at_all(prepare, snapshot, within=within) == {False, True}


@pytest.mark.slow
def test_in_a_probe():
    prepare = stepping(class_named("lion_pytorch.Lion"), 0)
    with goptim.patch():
        assert assert_done_once_or_not_at_all(prepare, snapshot, within="probe.py") == {False}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])  # the loop for small gradients, and the kernel
def test_in_patched_clipping(dtype):
    def prepare():
        params = [parameter(torch.ones(3, dtype=dtype), 1.0) for _ in range(2)]
        return params, lambda: torch.nn.utils.clip_grad_norm_(params, 0.5)

    with goptim.patch():
        outcomes = assert_done_once_or_not_at_all(prepare, lambda params: [param.grad.tolist() for param in params])
    assert outcomes == {False, True}


@pytest.mark.parametrize("error", [Alarm, AlarmOfTheSystem])
def test_in_the_first_use_of_the_library(error):
    def prepare():
        optimizer, step = stepping(torch.optim.SGD, 0)()
        loader._current = None
        loader._isa_faults.clear()
        loader._locks.clear()
        return optimizer, step

    loader.loaded()
    with goptim.patch(), mock.patch.object(loader, "_current", None):
        assert assert_done_once_or_not_at_all(prepare, snapshot, error, within="loader.py") == {False}
        optimizer, step = prepare()
        step()
        assert loader.obstacle() is None
    assert params_of(optimizer)[0][0, 0].item() == pytest.approx(0.9)
