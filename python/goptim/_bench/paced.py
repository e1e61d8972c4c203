"""A program of programs/train.py in a process of its own, which takes one iteration each time it is called."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from .memory import MEASURABLE, proc_bytes

PROGRAM = Path(__file__).parent / "programs" / "train.py"
RUN = ("-m", "goptim", "run")

_SPIN_SECONDS = 0.01  # OpenMP's threads keep a core busy for a moment after their last work


class Paced:
    def __init__(self, process: "subprocess.Popen[str]", errors: IO[str]) -> None:
        self._process = process
        self._errors = errors
        self._workers_bytes = 0
        self.faults: list[int] = []  # by iteration, as is the next
        self.peaks: list[int] = []  # the most bytes resident so far, with what forked workers hold of their own

    def wait_until_ready(self) -> None:
        self._reply()

    def __call__(self) -> float:
        """Returns the iteration's seconds, by the program's own clock."""
        faults = self._faults()
        seconds = float(self._ask())
        if MEASURABLE:
            self.faults.append(self._faults() - faults)
            self._workers_bytes = max(self._workers_bytes, self._held_by_workers())
            self.peaks.append(proc_bytes(f"/proc/{self._process.pid}/status", "VmHWM") + self._workers_bytes)
        time.sleep(_SPIN_SECONDS)
        return seconds

    def finish(self) -> tuple[list[float], str]:
        """How far a sample of the weights moved, and what the program wrote on stderr."""
        moves = json.loads(self._ask())
        return moves, self._stderr()

    def _ask(self) -> str:
        print(file=self._process.stdin, flush=True)
        return self._reply()

    def _reply(self) -> str:
        line = self._process.stdout.readline() if self._process.stdout else ""
        if not line:
            raise RuntimeError(f"a benchmarked program failed:\n{self._stderr()[-2000:]}")
        return line

    def _stderr(self) -> str:
        self._process.wait()
        self._errors.seek(0)
        return self._errors.read()

    def _faults(self) -> int:
        stat = Path(f"/proc/{self._process.pid}/stat")
        return int(stat.read_text().rpartition(")")[2].split()[7]) if MEASURABLE else 0

    def _held_by_workers(self) -> int:
        pid = str(self._process.pid)
        workers = [stat.parent.name for stat in Path("/proc").glob("[0-9]*/stat") if _parent_in(stat) == pid]
        if not workers:
            return 0
        shares = sum(proc_bytes(f"/proc/{member}/smaps_rollup", "Pss_Anon") for member in (pid, *workers))
        return shares - proc_bytes(f"/proc/{pid}/smaps_rollup", "Anonymous")


def _parent_in(stat: Path) -> str | None:
    try:
        return stat.read_text().rpartition(")")[2].split()[1]
    except OSError:  # it has ended
        return None


@contextlib.contextmanager
def started(launcher: Sequence[str], arguments: Sequence[str]) -> Iterator[Paced]:
    line = [sys.executable, *launcher, str(PROGRAM), *arguments]
    environment = {name: value for name, value in os.environ.items() if name != "GOPTIM_RUN"}
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(line, stdin=pipe, stdout=pipe, stderr=errors, text=True, env=environment) as process,
    ):
        yield Paced(process, errors)
