"""What `goptim run` does in each process that imports torch, and what `%load_ext goptim` does in a notebook."""

import atexit
import contextlib
import multiprocessing.util
import os
from typing import Any

from . import allocator, summary, tally
from .handle import patch
from .stderr import write

_extension = contextlib.ExitStack()


def begin(*, reuse_memory: bool, rounding: str, first: bool, stderr: str) -> None:
    """`first` is true in the program's own process, which prints a summary even if it has no optimizer."""
    patch(rounding)
    if reuse_memory:
        allocator.install()
    else:
        allocator.decline("--no-reuse-memory was given")
    farewell = _Farewell(stderr, os.getpid() if first else None)
    atexit.register(farewell.print)
    multiprocessing.util.register_after_fork(farewell, _Farewell.print_when_worker_ends)


class _Farewell:
    def __init__(self, stderr: str, first_pid: int | None) -> None:
        self._stderr = stderr
        self._first_pid = first_pid
        self._printed_by = 0

    def print_when_worker_ends(self) -> None:
        """A worker that multiprocessing forked skips atexit."""
        multiprocessing.util.Finalize(None, self.print, exitpriority=0)

    def print(self) -> None:
        pid = os.getpid()
        if self._printed_by == pid or not (pid == self._first_pid or tally.has_seen_an_optimizer()):
            return
        self._printed_by = pid
        write(summary.text("goptim" if pid == self._first_pid else f"goptim (process {pid})") + "\n", self._stderr)


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext goptim` calls `goptim.patch()` and `goptim.reuse_memory()`."""
    _extension.enter_context(patch())
    allocator.install()
    shell.events.register("post_run_cell", _end_cell)
    _extension.callback(shell.events.unregister, "post_run_cell", _end_cell)


def unload_ipython_extension(shell: Any) -> None:
    """`%unload_ext goptim` removes the patch. Memory is still reused."""
    _extension.close()


def _end_cell(_result: object) -> None:
    """The time between two cells is no part of a training loop."""
    tally.loop.pause()
