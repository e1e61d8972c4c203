"""Runs tests in other processes, which a crash or a hang takes down instead of pytest.

Importing torch costs seconds, so consecutive tests share their processes until one fails.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import Connection, wait

import pytest

CHILD_TIMEOUT = 60
# Threads that sleep rather than spin keep the tests quick on a busy machine.
TWO_THREADS = {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"}

_passing = contextlib.ExitStack()  # the workers that the next ones replace


class Workers:
    """A decorator that runs a test in each of `count` processes. Several form a gloo group over loopback.

    They end when others start, unless they are `lasting`.
    """

    def __init__(self, count=1, *, env=(), launcher=(), timeout=180, lasting=False):
        self.count, self.env, self.launcher, self.timeout = count, dict(env), launcher, timeout
        self.pipes = {}
        self._alive = contextlib.ExitStack() if lasting else _passing
        atexit.register(self._alive.close)

    def __call__(self, test):
        @functools.wraps(test)
        def remote(**arguments):
            if not self.pipes:
                self._start()
            try:
                self._run(test, arguments)
            except BaseException:
                self._alive.close()
                raise

        return pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX processes")(remote)

    def _start(self):
        self._alive.close()
        self._alive.callback(self.pipes.clear)
        folder = self._alive.enter_context(tempfile.TemporaryDirectory())
        for rank in range(self.count):
            env = os.environ | self.env | {"PYTHONPATH": os.pathsep.join(sys.path)}
            if self.count > 1:
                env |= _rank_environment(rank, self.count)
            ours, theirs = multiprocessing.Pipe()
            command = [*self.launcher, sys.executable, "-X", "faulthandler", __file__, str(theirs.fileno()), folder]
            with theirs:
                process = subprocess.Popen(command, env=env, pass_fds=[theirs.fileno()], start_new_session=True)
            self.pipes[self._alive.enter_context(ours)] = process
            self._alive.callback(_end, process)

    def _run(self, test, arguments):
        for pipe in self.pipes:
            pipe.send((test.__module__, test.__name__, arguments))
        waiting, deadline = set(self.pipes), time.monotonic() + self.timeout
        while waiting:
            ready = wait(waiting, deadline - time.monotonic())
            if not ready:
                pytest.fail(f"no result after {self.timeout} s", pytrace=False)
            for pipe in ready:
                try:
                    failure = pipe.recv()
                except (EOFError, ConnectionError):
                    failure = f"the process died with status {self.pipes[pipe].wait(CHILD_TIMEOUT)}"
                if failure:
                    pytest.fail(failure, pytrace=False)
            waiting.difference_update(ready)


in_worker = Workers(env=TWO_THREADS, lasting=True)


def _rank_environment(rank, count):
    sizes = dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=count, LOCAL_WORLD_SIZE=count, LOCAL_SIZE=count)
    return {name: str(value) for name, value in sizes.items()} | {
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }


def _end(process):
    """Ends a worker with whatever it forked."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait(CHILD_TIMEOUT)


def in_children(*functions):
    """Calls each function in a forked child, all at once, and fails unless they all return."""
    children = [multiprocessing.get_context("fork").Process(target=function) for function in functions]
    for child in children:
        child.start()
    for child in children:
        child.join(CHILD_TIMEOUT)
        assert child.exitcode is not None, "a forked child hangs"
        assert child.exitcode == 0, f"a forked child ended with status {child.exitcode}"


def _serve(pipe, folder):
    gc.disable()  # the imports make no garbage, and searching them for it slows them
    import torch

    os.set_inheritable(pipe.fileno(), False)
    if "LOCAL_WORLD_SIZE" in os.environ:
        rank, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        torch.distributed.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=count)
    # The first optimizer of a process imports much of torch, which each forked child would otherwise repeat.
    torch.optim.SGD([torch.zeros(1)]).step()
    gc.freeze()
    gc.enable()
    while True:
        module, name, arguments = pipe.recv()
        try:
            torch.manual_seed(0)
            getattr(importlib.import_module(module), name).__wrapped__(**arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())


if __name__ == "__main__":
    with contextlib.suppress(EOFError):
        _serve(Connection(int(sys.argv[1])), sys.argv[2])
