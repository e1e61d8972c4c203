"""Turns the words after `goptim run` into a command line: a script's or a module's in this Python, or any other."""

import os
import re
import shutil
import sys
import sysconfig
import zipfile
from pathlib import Path

_PYTHON_SUFFIXES = (".py", ".pyw", ".pyc", ".pyz")
_FIRST_BYTES = 256


def command_line(program: list[str], rank: list[str]) -> list[str] | None:
    """It starts with the path of an executable. None if nothing has that name. `rank` goes to the program."""
    name = program[0]
    if not name.startswith(("-m", "-c")):
        if not _is_script(Path(name)):
            if command := _find(name):
                return [command, *program[1:], *rank]
            if not name.endswith(_PYTHON_SUFFIXES):  # Python has its own words for a missing script
                return None
        elif _names_its_python(Path(name)):
            return [*program, *rank]
    length = 2 if name in ("-m", "-c") else 1
    return [sys.executable, *_interpreter_options(), *program[:length], *rank, *program[length:]]


def is_isolated(line: list[str]) -> bool:
    """Whether it starts a Python that reads no PYTHONPATH or imports no sitecustomize."""
    if not re.fullmatch(r"python[\d.]*(\.exe)?", Path(line[0]).name):
        return False
    words = iter(line[1:])
    for word in words:
        option = re.fullmatch(r"-([^-cmWX]*)([cmWX]?)(.*)", word, re.DOTALL)
        if option is None:
            break
        flags, with_value, value = option.groups()
        if set(flags) & set("EIS"):
            return True
        if with_value in ("c", "m"):
            break
        if with_value and not value:
            next(words, None)
    return False


def _is_script(path: Path) -> bool:
    """Whether Python can run it. These tests of os.path take a name of any length."""
    if os.path.isdir(path):  # noqa: PTH112
        return (path / "__main__.py").exists()
    if path.suffix in _PYTHON_SUFFIXES or not os.path.isfile(path):  # noqa: PTH113
        return os.path.exists(path)  # noqa: PTH110  # as /dev/stdin does
    if not os.access(path, os.R_OK) or path.suffix in (".exe", ".bat", ".cmd", ".sh"):
        return False
    with path.open("rb") as file:
        start = file.readline(_FIRST_BYTES)
    if start.startswith(b"#!"):
        return b"python" in start
    return b"\0" not in start or zipfile.is_zipfile(path)


def _names_its_python(script: Path) -> bool:
    """Whether it is a command like those that pip installs, whose Python may be another environment's."""
    if sys.platform == "win32" or script.suffix in _PYTHON_SUFFIXES or not script.is_file():
        return False
    with script.open("rb") as file:
        return file.read(2) == b"#!" and os.access(script, os.X_OK)


def _find(name: str) -> str | None:
    """What the shell would run, or else a command of this environment, which need not be active, or a file here."""
    found = shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts"))
    return found or (str(Path(name).absolute()) if os.path.isfile(name) else None)  # noqa: PTH113


def _interpreter_options() -> list[str]:
    """Those of `python -u -m goptim`. There are none if a script, such as `goptim`, called `main`."""
    line = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
    if line[-1:] == ["-mgoptim"]:
        return line[1:-1]
    if line[-1:] != ["goptim"] or len(line) < 3 or not line[-2].endswith("m"):
        return []
    joined = line[-2].removesuffix("m")  # as in -um
    return line[1:-2] if joined == "-" else [*line[1:-2], joined]
