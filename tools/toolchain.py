"""Checks that this machine can build the library, with messages that say what to install."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from tools.process import ROOT, BuildError

_COMPILER_ADVICE = {
    "darwin": "Run `xcode-select --install`",
    "win32": "Install MinGW-w64's gcc, for example from https://www.msys2.org (Go cannot use MSVC)",
}


def require_go() -> None:
    needed = _version(re.findall(r"^go (\S+)", (ROOT / "go.mod").read_text(), re.MULTILINE)[0])
    advice = f"Building goptim needs Go {'.'.join(map(str, needed))} or newer: install it from https://go.dev/dl"
    if shutil.which("go") is None:
        raise BuildError(f"`go` is not on PATH. {advice}")
    # Asked inside the module, so that a Go which may fetch a newer toolchain does so.
    answer = _go_env("GOVERSION")
    if answer.returncode != 0:
        raise BuildError(f"`go` failed: {answer.stderr.strip()}\n{advice}")
    if _version(answer.stdout) < needed:
        raise BuildError(f"`go` is {answer.stdout.strip() or 'too old'}. {advice}")


def c_compiler() -> str:
    """The command that Go compiles C with."""
    return _go_env("CC").stdout.strip()


def split_command(command: str) -> list[str]:
    return [word.strip("\"'") for word in shlex.split(command, posix=os.name == "posix")]


def require_c_compiler() -> None:
    compiler = split_command(c_compiler())[0]
    if shutil.which(compiler) is None:
        advice = _COMPILER_ADVICE.get(sys.platform, "Install gcc (`apt install gcc` or `dnf install gcc`)")
        raise BuildError(f"Building goptim needs a C compiler, and `{compiler}` is not on PATH. {advice}, or set CC.")


def require_supported_python() -> None:
    if sys.implementation.name != "cpython" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise BuildError("goptim needs CPython's stable ABI, which free-threaded builds and other Pythons lack.")
    if "musl" in (sysconfig.get_config_var("HOST_GNU_TYPE") or ""):
        raise BuildError("Go libraries cannot be loaded on musl (Alpine). Use a Linux with glibc.")


def python_headers() -> Path:
    folder = Path(sysconfig.get_path("include"))
    if not (folder / "Python.h").is_file():
        raise BuildError(
            f"Building goptim needs Python.h, which is not in {folder}. "
            "Install Python's headers (`apt install python3-dev` or `dnf install python3-devel`)."
        )
    return folder


def _go_env(name: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(["go", "env", name], cwd=ROOT, capture_output=True, text=True, check=False)


def _version(text: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", text)[:2])
