"""What `python -m goptim run` does in each process that imports torch, and the summary that it prints."""

import atexit
import contextlib
import multiprocessing.util
import os
import sys
from collections.abc import Iterator

from . import allocator, optimizers, tally
from .handle import patch


def begin(*, reuse_memory: bool, first: bool) -> None:
    """`first` is true in the program's own process, which prints a summary even if it has stepped nothing."""
    obstacle = allocator.install() if reuse_memory else "--no-reuse-memory was given"
    patch()
    summary = _Summary(obstacle, os.getpid() if first else None)
    atexit.register(summary.print)
    multiprocessing.util.register_after_fork(summary, _Summary.print_when_worker_ends)


class _Summary:
    def __init__(self, obstacle: str | None, first_pid: int | None) -> None:
        self._memory = f"freed memory was not reused: {obstacle}" if obstacle else "freed memory was reused"
        self._first_pid = first_pid
        self._pid = os.getpid()
        self._printed_by = 0

    def print_when_worker_ends(self) -> None:
        """A worker that multiprocessing forked skips atexit."""
        multiprocessing.util.Finalize(None, self.print, exitpriority=0)

    def print(self) -> None:
        pid = os.getpid()
        lines = list(_counted())
        if pid == self._pid:  # a forked process cannot tell its parent's optimizers from its own
            lines += _uncounted()
        if self._printed_by == pid or not (lines or pid == self._first_pid):
            return
        self._printed_by = pid
        lines = [*(lines or ["no optimizer stepped in this process"]), self._memory]
        prefix = self._prefix()
        # One write, so that ranks do not interleave. The program may have closed the stream.
        with contextlib.suppress(AttributeError, OSError, ValueError):
            sys.stderr.write("".join(f"{prefix}: {line}\n" for line in lines))
            sys.stderr.flush()

    def _prefix(self) -> str:
        if "RANK" in os.environ:
            return f"goptim (rank {os.environ['RANK']})"
        return "goptim" if os.getpid() == self._first_pid else f"goptim (process {os.getpid()})"


def _counted() -> Iterator[str]:
    for entry, count in tally.counts.items():
        times = "once" if count == 1 else f"{count:,} times"
        where = f"the {entry.kernel} kernel" if entry.kernel else f"its original code: {entry.reason}"
        yield f"{entry.what} ran {times} on {where}"


def _uncounted() -> Iterator[str]:
    counted = {entry.what for entry in tally.counts}
    for name, reason in optimizers.bystanders():
        if name not in counted:
            yield f"{name} {reason}"
