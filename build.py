"""Builds, demonstrates, tests and packages goptim. Needs Python, Go and a C compiler, and installs the rest."""

import argparse
import sys

if sys.version_info < (3, 10):  # noqa: UP036 (an older Python would fail obscurely on the imports)
    sys.exit("error: goptim needs Python 3.10 or newer")

from tools import cross, native
from tools.environment import development
from tools.lint import check_all
from tools.process import ROOT, BuildError, announce, meanwhile
from tools.wheels import build as build_wheels


def demo(arguments: list[str]) -> None:
    """train a small transformer with torch's AdamW and with goptim's (options go to examples/demo.py)"""
    environment = development()
    announce("Running the demo")
    # torch warns on import where NumPy is absent, and nothing here needs it.
    environment.python("-W", "ignore:Failed to initialize NumPy", "examples/demo.py", *arguments)


def test(arguments: list[str]) -> None:
    """run the Go tests and pytest (options go to pytest; --slow and --integration add tests)"""
    environment = development("test", "integration") if "--integration" in arguments else development("test")
    announce("Python tests, with the Go tests beside them")
    # A file's tests share their child processes, so they stay together. Spinning threads would starve other workers.
    workers = ("--numprocesses=logical", "--maxprocesses=4", "--dist=loadfile")
    short = [] if {"--slow", "--integration"} & set(arguments) else ["-short"]
    with meanwhile("Go tests", "go", "test", *short, "./gosrc/..."):
        environment.python("-m", "pytest", *workers, *arguments, env={"OMP_WAIT_POLICY": "passive"})


def lib(arguments: list[str]) -> None:
    """build the C library and its header into build/"""
    library = native.build_library(native.host(), ROOT / "build")
    announce(f"Built {library.relative_to(ROOT)}, beside goptim.h")


def lint(arguments: list[str]) -> None:
    """run the linters and mypy, and check that generated files are current"""
    check_all()


def wheels(arguments: list[str]) -> None:
    """build the sdist and the wheels into dist/, on Linux (name platforms to build only those)"""
    build_wheels(arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="command")
    for command in (demo, test, lib, lint, wheels):
        commands.add_parser(command.__name__, help=command.__doc__, description=command.__doc__).set_defaults(
            command=command
        )
    options, arguments = parser.parse_known_args()
    if arguments and options.command in (lib, lint):
        parser.error(f"unrecognized arguments: {' '.join(arguments)}")
    if options.command is wheels and not set(arguments) <= set(cross.PLATFORMS):
        parser.error(f"platforms are {', '.join(cross.PLATFORMS)}")
    try:
        options.command(arguments)
    except BuildError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
