"""Writes to the stderr that the process started with and to nothing else, and never changes how the program ends.

`run` loads this file by its path, before torch and in any version of Python 3. So it stands alone.
"""

import contextlib
import os
import select
import signal
import sys

_DESCRIPTOR = 2
_LONGEST_WAIT = 2  # seconds, for room in a pipe that nobody may be reading


def identity() -> str:
    """Of the file, pipe or terminal that is stderr now. Empty if it is closed."""
    if sys.__stderr__ is None or sys.__stderr__.closed:
        return ""
    try:
        status = os.fstat(_DESCRIPTOR)
    except OSError:
        return ""
    return f"{status.st_dev}:{status.st_ino}"


def write(text: str, wanted: str) -> None:
    """Only if stderr has the wanted identity. It skips sys.stderr, where a failed write would fail again at exit."""
    if not wanted or identity() != wanted:
        return
    with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as undo:
        if sys.platform != "win32":
            if signal.getsignal(signal.SIGPIPE) not in (None, signal.SIG_IGN):
                undo.callback(signal.signal, signal.SIGPIPE, signal.signal(signal.SIGPIPE, signal.SIG_IGN))
            if not select.select([], [_DESCRIPTOR], [], _LONGEST_WAIT)[1]:
                return
        os.write(_DESCRIPTOR, text.encode(errors="replace"))  # at once, so that ranks do not interleave
