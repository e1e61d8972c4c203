"""`python -m goptim run`: becomes `python script.py`, with a start-up file that turns goptim on when torch arrives.

Since Python itself runs the program, its argv, sys.path, exit status, tracebacks and signals are Python's own.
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

HELP = "run a program with goptim.patch() and goptim.reuse_memory()"

_SITE = Path(__file__).with_name("run_site")


def start_if_asked() -> None:
    """Under `python -m goptim run` this does not return, which saves importing torch in a process about to end."""
    if getattr(sys, "argv", [])[:1] == ["-m"] and _own_command_line()[-1:] in (["goptim"], ["-mgoptim"]):
        start_if_named(sys.argv[1:])


def start_if_named(arguments: Sequence[str]) -> None:
    # Older launchers, and DeepSpeed's, put this option of the program's before all others.
    rank = [argument for argument in arguments[:1] if argument.startswith(("--local_rank=", "--local-rank="))]
    command, *rest = arguments[len(rank) :] or [""]
    if command == "run":
        _start(rest, rank)


def _own_command_line() -> list[str]:
    """From the interpreter's name to the module's."""
    return sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]


def _interpreter_options() -> list[str]:
    line = _own_command_line()
    if line[-1:] == ["-mgoptim"]:
        return line[1:-1]
    if line[-1:] != ["goptim"] or len(line) < 3:
        return []  # another program called `main`
    joined = line[-2].removesuffix("m")  # as in -um
    return line[1:-2] if joined == "-" else [*line[1:-2], joined]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m goptim run",
        usage="%(prog)s [--no-reuse-memory] (script.py | -m module) [arguments]",
        description=f"{HELP.capitalize()}. Everything after the script or the module is the program's.",
        allow_abbrev=False,
    )
    parser.add_argument("--no-reuse-memory", action="store_true", help="leave the allocator as it is")
    return parser


def _start(arguments: list[str], rank: list[str]) -> NoReturn:
    parser = _parser()
    starts = (at for at, word in enumerate(arguments) if word.startswith("-m") or not word.startswith("-"))
    start = next(starts, len(arguments))
    options = parser.parse_args([word for word in arguments[:start] if word != "--"])
    program = arguments[start:]
    if program in ([], ["-m"]):
        parser.error("name a script, or a module after -m")
    if sys.flags.ignore_environment or sys.flags.no_site:
        parser.error("it starts through PYTHONPATH and the site module, so it cannot work with python -E, -I or -S")

    name_length = 2 if program[0] == "-m" else 1
    line = [sys.executable, *_interpreter_options(), *program[:name_length], *rank, *program[name_length:]]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_SITE), os.environ.get("PYTHONPATH")])),
        "GOPTIM_RUN": json.dumps({"prefix": sys.prefix, "reuse_memory": not options.no_reuse_memory, "first": True}),
    }
    sys.stdout.flush()
    sys.stderr.flush()
    if sys.platform == "win32":  # it cannot replace a process
        signal.signal(signal.SIGINT, lambda *_: None)  # the program gets Ctrl-C too, and decides
        sys.exit(subprocess.call(line, env=environment))
    os.execve(sys.executable, line, environment)
