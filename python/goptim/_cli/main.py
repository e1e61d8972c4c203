"""Parses the command line, and calls the command. Each imports what it needs, since `run` must not wait for torch."""

import argparse
import dataclasses
import sys
from collections.abc import Sequence

from .._version import __version__
from . import run


def _facts() -> dict[str, object]:
    import torch

    from .._runtime.info import info

    return dataclasses.asdict(info()) | {"torch": torch.__version__}


def _info(_: argparse.Namespace) -> int:
    for name, value in _facts().items():
        print(f"{name:8} {value}")
    return 0


def _check(_: argparse.Namespace) -> int:
    from .check import check

    return 0 if check() else 1


def _parser(arguments: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="goptim")
    parser.add_argument("--version", action="version", version=f"goptim {__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("info", help="show the version, the instruction set and the threads").set_defaults(run=_info)
    commands.add_parser("check", help="verify every kernel that this machine can run").set_defaults(run=_check)
    commands.add_parser("run", help=run.HELP)  # for the listing: it reads its own arguments
    bench = commands.add_parser("bench", help="time goptim against its peers")
    if "bench" in arguments[:1]:
        from .._bench.command import configure

        configure(bench)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    run.start_if_named(arguments)
    options = _parser(arguments).parse_args(arguments)
    try:
        _facts()  # a bad GOPTIM_ISA, or a library that was never built, shows here
        return int(options.run(options))
    except (ImportError, MemoryError, RuntimeError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
