"""`goptim run`: becomes the program, with a start-up file that turns goptim on in each Python when torch arrives.

Since the program replaces this process, its argv, sys.path, exit status, tracebacks and signals are its own.
The start-up file is found through the environment, so it also reaches every Python that the program starts.
This module does not import torch.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from .._patch.options import ROUNDINGS
from . import commands

HELP = "run a script, a module or any command with goptim.patch() and goptim.reuse_memory()"

_SITE = Path(__file__).with_name("run_site")
_CANNOT_RUN, _NOT_FOUND = 126, 127  # a shell's statuses


def start_if_named(arguments: Sequence[str]) -> None:
    # Older launchers, and DeepSpeed's, put this option of the program's before all others.
    rank = [argument for argument in arguments[:1] if argument.startswith(("--local_rank=", "--local-rank="))]
    command, *rest = arguments[len(rank) :] or [""]
    if command == "run":
        _start(rest, rank)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="goptim run",
        usage="%(prog)s [options] (script.py | -m module | -c code | command) [arguments]",
        description=f"{HELP.capitalize()}. Everything after the program's name is the program's.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--rounding", choices=ROUNDINGS, default="nearest", help="stochastic lets 16-bit weights keep small updates"
    )
    parser.add_argument("--no-reuse-memory", action="store_true", help="leave the allocator as it is")
    return parser


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Our options, and the program with its own."""
    for at, word in enumerate(arguments):
        if word == "--":
            return arguments[:at], arguments[at + 1 :]
        is_value = at > 0 and arguments[at - 1] == "--rounding"
        if word.startswith(("-m", "-c")) or not (word.startswith("-") or is_value):
            return arguments[:at], arguments[at:]
    return arguments, []


def _start(arguments: list[str], rank: list[str]) -> NoReturn:
    parser, (own, program) = _parser(), _split(arguments)
    options = parser.parse_args(own)
    if program in ([], ["-m"], ["-c"]):
        parser.error("name a script, a command, a module after -m, or code after -c")
    line = commands.command_line(program, rank)
    if line is None:
        parser.exit(_NOT_FOUND, f"{parser.prog}: error: there is no script or command {program[0]!r}\n")
    if commands.is_isolated(line):
        parser.error("it starts through PYTHONPATH and the site module, so it cannot work with python -E, -I or -S")

    settings = {
        "prefix": sys.prefix,
        "pid": os.getpid(),
        "reuse_memory": not options.no_reuse_memory,
        "rounding": options.rounding,
    }
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_SITE), os.environ.get("PYTHONPATH")])),
        "GOPTIM_RUN": json.dumps(settings),
    }
    try:
        _become(line, environment)
    except OSError as error:
        parser.exit(_CANNOT_RUN, f"{parser.prog}: error: cannot run {program[0]!r}: {error.strerror}\n")


def _become(line: list[str], environment: dict[str, str]) -> NoReturn:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    if sys.platform == "win32":  # it cannot replace a process
        signal.signal(signal.SIGINT, lambda *_: None)  # the program gets Ctrl-C too, and decides
        sys.exit(subprocess.call(line, env=environment))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and a command would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execve(line[0], line, environment)
