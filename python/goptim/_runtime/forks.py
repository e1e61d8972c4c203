"""What a fork does to torch's OpenMP team, whose threads a child does not inherit."""

import ctypes
import functools
import os
import sys
from pathlib import Path

from . import IMPORTING_PID
from .torch_private import EXTENSION_PATH

_PAUSE_SOFT = 1  # omp_pause_soft, which keeps the settings


def is_forked() -> bool:
    """Whether this process is a copy of another, and has started no program of its own."""
    if os.getpid() != IMPORTING_PID:
        return True
    stat = Path("/proc/self/stat")
    if sys.platform != "linux" or not stat.exists():
        return False
    forked_without_exec = 0x40  # Linux's PF_FORKNOEXEC
    flags = int(stat.read_bytes().rpartition(b")")[2].split()[6])
    return bool(flags & forked_without_exec)


@functools.cache
def end_team_before_forks() -> None:
    """A child hangs in GNU's OpenMP if its parent had a team, and we start one for work that torch does on one thread.

    The next parallel work, in the parent or in the child, starts a new team.
    """
    if sys.platform != "linux" or is_forked():
        return
    pause = getattr(ctypes.CDLL(EXTENSION_PATH), "omp_pause_resource_all", None)
    if pause is None:
        return
    # A process that was forked in another way has a team without threads, which it would wait for.
    owner = os.getpid()
    inherited_none = False

    def before() -> None:
        nonlocal inherited_none
        inherited_none = os.getpid() == owner and pause(_PAUSE_SOFT) == 0

    def in_child() -> None:
        nonlocal owner
        owner = os.getpid() if inherited_none else 0

    os.register_at_fork(before=before, after_in_child=in_child)
