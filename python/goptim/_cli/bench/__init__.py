"""`python -m goptim bench`: goptim against its peers, interleaved in one process."""

import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Iterator, Sequence

from . import report, runner
from .case import Effort


def bench(names: Sequence[str], *, rounds: int | None, shrink: int, as_json: bool) -> None:
    """Prints each case's table as it ends. With `as_json` those go to stderr, and stdout has only the JSON."""
    tables, machine, results = sys.stderr if as_json else sys.stdout, report.machine(), []
    print(report.heading(machine, shrink), file=tables, flush=True)
    effort = Effort(rounds, shrink)
    print(forecast(names, effort), file=tables, flush=True)
    for number, name in enumerate(names, 1):
        print(f"[{number}/{len(names)}] {name}", file=sys.stderr, flush=True)
        with _stdout_on_stderr():
            results.append(runner.run(name, effort))
        print(report.table(results[-1]), file=tables, flush=True)
    print(report.summary(results), file=tables)
    if as_json:
        cases = [dataclasses.asdict(result) for result in results]
        print(json.dumps({"machine": machine, "shrink": shrink, "cases": cases}, indent=1))


def forecast(names: Sequence[str], effort: Effort) -> str:
    cases = [runner.sized(name, effort) for name in names]
    runnable = [case for case in cases if not runner.obstacle(case)]
    seconds = sum(map(runner.expected_seconds, runnable))
    return report.forecast(seconds, max(map(runner.needed_bytes, runnable), default=0))


@contextlib.contextmanager
def _stdout_on_stderr() -> Iterator[None]:
    """Peers log to stdout, from Python and from the compilers that they start."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
