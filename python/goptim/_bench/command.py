"""`python -m goptim bench`: goptim against its peers, interleaved in one process."""

import argparse
import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Iterator, Sequence

import torch

from . import report, runner
from .case import Effort
from .cases import CASES, DEFAULT_CASES


def configure(command: argparse.ArgumentParser) -> None:
    listing = "".join(f"\n {' *'[name in DEFAULT_CASES]}{name:22} {case.title}" for name, case in CASES.items())
    command.epilog = f"cases (* runs by default):{listing}"
    command.formatter_class = argparse.RawDescriptionHelpFormatter
    command.set_defaults(run=_run)
    command.add_argument("cases", nargs="*", type=_case, metavar="case", help="a case to run")
    command.add_argument("--all", action="store_true", help="run every case")
    command.add_argument("--threads", type=_positive, metavar="N", help="default: as many as torch uses")
    command.add_argument("--rounds", type=_positive, metavar="N", help="default: more for quicker cases")
    command.add_argument("--shrink", type=_positive, default=1, metavar="N", help="a trial on tensors N times smaller")
    command.add_argument("--json", action="store_true", help="print JSON, and the tables on stderr")


def _positive(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 2**31):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer below 2**31")
    return int(text)


def _case(name: str) -> str:
    if name not in CASES:
        raise argparse.ArgumentTypeError(f"there is no case {name!r}. Use any of {', '.join(CASES)}")
    return name


def _run(options: argparse.Namespace) -> int:
    if options.threads:
        torch.set_num_threads(options.threads)
    names = list(CASES) if options.all else options.cases or DEFAULT_CASES
    bench(names, rounds=options.rounds, shrink=options.shrink, as_json=options.json)
    return 0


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
