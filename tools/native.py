"""Builds gosrc/cmd/libgoptim, as a Python extension module or as the plain C library, and the modules in C."""

import contextlib
import os
import platform
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tools import toolchain
from tools.process import ROOT, run

PACKAGE = ROOT / "gosrc" / "cmd" / "libgoptim"
OLDEST_PYTHON = (3, 10)
OLDEST_MACOS = 13

_LIBRARY_NAMES = {"darwin": "libgoptim.dylib", "windows": "goptim.dll"}
_WARNINGS = ("-Wall", "-Wextra", "-Werror")  # as in strict.go
_GO_ARCHITECTURES = {"x86_64": "amd64", "amd64": "amd64", "aarch64": "arm64", "arm64": "arm64"}


@dataclass(frozen=True)
class Target:
    """A platform, and how to compile for it."""

    goos: str
    wheel_platform: str
    env: Mapping[str, str] = field(default_factory=dict)
    strict: bool = True  # whether a warning is an error
    linker_flags: tuple[str, ...] = ()
    # Where the extension module finds CPython. None means the running interpreter's folders.
    python_headers: Path | None = None
    python_libraries: Path | None = None

    @property
    def wheel_tag(self) -> str:
        return f"cp{OLDEST_PYTHON[0]}{OLDEST_PYTHON[1]}-abi3-{self.wheel_platform}"


def host() -> Target:
    """The running interpreter's platform, once its toolchain is known to be there."""
    toolchain.require_go()
    toolchain.require_c_compiler()
    goos, machine = platform.system().lower(), platform.machine().lower()
    env = {"GOOS": goos}
    if machine in _GO_ARCHITECTURES:  # Go's own default differs under Rosetta
        env["GOARCH"] = _GO_ARCHITECTURES[machine]
    if goos == "darwin":
        env["MACOSX_DEPLOYMENT_TARGET"] = f"{OLDEST_MACOS}.0"
        return Target(goos, f"macosx_{OLDEST_MACOS}_0_{machine}", env)
    return Target(goos, sysconfig.get_platform().replace("-", "_").replace(".", "_"), env)


def build_extension(target: Target, folder: Path = ROOT / "python" / "goptim") -> list[Path]:
    """Builds goptim._native and goptim._gate into `folder`, and for Linux also goptim._pool."""
    toolchain.require_supported_python()
    compiler_flags = [f"-I{target.python_headers or toolchain.python_headers()}"]
    linker_flags = ["-lm"]
    if target.goos == "darwin":
        linker_flags = ["-Wl,-undefined,dynamic_lookup"]
    if target.goos == "windows":
        compiler_flags.append("-DMS_WIN64=")  # older headers define it for MSVC alone
        linker_flags = [f"-L{target.python_libraries or Path(sys.base_prefix, 'libs')}", "-lpython3"]
    suffix = ".pyd" if target.goos == "windows" else ".abi3.so"
    native, gate, pool = (folder / f"_{name}{suffix}" for name in ("native", "gate", "pool"))
    _link(target, native, ["python"], compiler_flags, linker_flags)
    _link_c(target, gate, ROOT / "gate", [*compiler_flags, "-fexceptions", *linker_flags])
    if target.goos != "linux":
        return [native, gate]
    _link_c(target, pool, ROOT / "pool", [*compiler_flags, "-pthread", "-ldl"])
    return [native, gate, pool]


def _link_c(target: Target, output: Path, sources: Path, flags: list[str]) -> None:
    compiler = toolchain.split_command(target.env.get("CC") or toolchain.c_compiler())
    shared = ["-O2", "-shared", "-fPIC", "-fvisibility=hidden", *_WARNINGS * target.strict, *target.linker_flags]
    shared += toolchain.split_command(os.environ.get("CFLAGS", ""))
    with _replacing(output) as built:
        run(*compiler, *shared, *sorted(sources.glob("*.c")), *flags, "-o", built, env=target.env)


def build_library(target: Target, folder: Path) -> Path:
    """Builds the C library into `folder`, beside a copy of its header."""
    output = folder / _LIBRARY_NAMES.get(target.goos, "libgoptim.so")
    _link(target, output, [], [], [])
    shutil.copy(PACKAGE / "goptim.h", folder)
    return output


def _link(target: Target, output: Path, tags: list[str], compiler_flags: list[str], linker_flags: list[str]) -> None:
    final_flags = list(target.linker_flags)
    if target.goos == "darwin":
        final_flags += [f"-Wl,-install_name,@rpath/{output.name}", "-Wl,-headerpad_max_install_names"]
    env = {
        **target.env,
        "CGO_ENABLED": "1",
        "GOWORK": "off",
        "CGO_CFLAGS": _extend("CGO_CFLAGS", ["-O2", *compiler_flags]),
        "CGO_LDFLAGS": _extend("CGO_LDFLAGS", ["-O2", *final_flags, *linker_flags]),
    }
    # Go's preemption signals would crash in any handler that the host installs without SA_ONSTACK.
    go_linker_flags = "-w -X=runtime.godebugDefault=asyncpreemptoff=1"
    with _replacing(output) as built:
        options = [
            "-buildmode=c-shared",
            "-trimpath",
            "-buildvcs=false",
            f"-tags={','.join(tags + ['strict'] * target.strict)}",
            f"-ldflags={go_linker_flags}",
        ]
        run("go", "build", *options, "-o", built, PACKAGE, env=env)


@contextlib.contextmanager
def _replacing(output: Path) -> Iterator[Path]:
    """Built aside and renamed: a running process may have the old file mapped, and Go leaves a header of its own."""
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".linking-", dir=output.parent) as scratch:
        built = Path(scratch, output.name)
        yield built
        built.replace(output)


def go_arguments(arguments: Iterable[str]) -> str:
    """Joins arguments as Go splits CC and CGO_CFLAGS: quotes group, and nothing escapes."""
    return " ".join(f'"{argument}"' if " " in argument else argument for argument in arguments)


def _extend(variable: str, flags: list[str]) -> str:
    return f"{go_arguments(flags)} {os.environ.get(variable, '')}".strip()
