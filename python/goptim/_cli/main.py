"""Parses the command line, and calls the command."""

import argparse
import dataclasses
import sys
from collections.abc import Sequence

import torch

from .._runtime.info import info
from .._version import __version__
from . import run
from .bench import bench
from .bench.cases import CASES, DEFAULT_CASES
from .check import check


def _positive(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 2**31):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer below 2**31")
    return int(text)


def _case(name: str) -> str:
    if name not in CASES:
        raise argparse.ArgumentTypeError(f"there is no case {name!r}. Use any of {', '.join(CASES)}")
    return name


def _info(_: argparse.Namespace) -> int:
    for name, value in (dataclasses.asdict(info()) | {"torch": torch.__version__}).items():
        print(f"{name:8} {value}")
    return 0


def _check(_: argparse.Namespace) -> int:
    return 0 if check() else 1


def _bench(options: argparse.Namespace) -> int:
    if options.threads:
        torch.set_num_threads(options.threads)
    names = list(CASES) if options.all else options.cases or DEFAULT_CASES
    bench(names, rounds=options.rounds, shrink=options.shrink, as_json=options.json)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m goptim")
    parser.add_argument("--version", action="version", version=f"goptim {__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("info", help="show the version, the instruction set and the threads").set_defaults(run=_info)
    commands.add_parser("check", help="verify every kernel that this machine can run").set_defaults(run=_check)
    commands.add_parser("run", help=run.HELP)  # for the listing: it reads its own arguments

    listing = "".join(f"\n {' *'[name in DEFAULT_CASES]}{name:22} {case.title}" for name, case in CASES.items())
    command = commands.add_parser(
        "bench",
        help="time goptim against its peers",
        epilog=f"cases (* runs by default):{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    command.set_defaults(run=_bench)
    command.add_argument("cases", nargs="*", type=_case, metavar="case", help="a case to run")
    command.add_argument("--all", action="store_true", help="run every case")
    command.add_argument("--threads", type=_positive, metavar="N", help="default: as many as torch uses")
    command.add_argument("--rounds", type=_positive, metavar="N", help="default: more for quicker cases")
    command.add_argument("--shrink", type=_positive, default=1, metavar="N", help="a trial on tensors N times smaller")
    command.add_argument("--json", action="store_true", help="print JSON, and the tables on stderr")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    run.start_if_named(sys.argv[1:] if arguments is None else arguments)
    options = _parser().parse_args(arguments)
    try:
        info()  # a bad GOPTIM_ISA, or a library that was never built, shows here
        return int(options.run(options))
    except (ImportError, MemoryError, RuntimeError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
