"""Every static check."""

import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path

from tools import native, toolchain
from tools.environment import development
from tools.process import ROOT, BuildError, announce, run

_GO_PACKAGES = ("./gosrc/...", "./shaders/...")
_MAY_BE_GENERATED = ("gosrc/**/*", "shaders/*", "python/goptim/**/*_gen.py")
# Built from source on first use, unless the program is on PATH.
_GO_TOOLS = {
    "golangci-lint": "github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.12.2",
    "actionlint": "github.com/rhysd/actionlint/cmd/actionlint@v1.7.12",
}


def check_all() -> None:
    """Runs every check, even after one has failed."""
    python = development("lint").python
    with_python = {"CGO_CFLAGS": native.go_arguments(["-O2", f"-I{toolchain.python_headers()}"])}
    checks: dict[str, Callable[[], None]] = {
        "ruff check": lambda: python("-m", "ruff", "check"),
        "ruff format": lambda: python("-m", "ruff", "format", "--check"),
        "mypy": lambda: python("-m", "mypy"),
        "go vet": lambda: run("go", "vet", *_GO_PACKAGES),
        "go vet with Python": lambda: run("go", "vet", "-tags=python", native.PACKAGE, env=with_python),
        "go vet for macOS": lambda: _vet_for("darwin", "arm64"),
        "go vet for Windows": lambda: _vet_for("windows", "amd64"),
        "golangci-lint": _golangci_lint,
        "actionlint": lambda: run(*_go_tool("actionlint")),
        "generated files": _check_generated_files,
    }
    failed = []
    for name, check in checks.items():
        announce(name)
        try:
            check()
        except BuildError as error:
            print(error, flush=True)
            failed.append(name)
    if failed:
        raise BuildError(f"These checks failed: {', '.join(failed)}")


def _vet_for(goos: str, goarch: str) -> None:
    run("go", "vet", *_GO_PACKAGES, env={"GOOS": goos, "GOARCH": goarch, "CGO_ENABLED": "0"})


def _golangci_lint() -> None:
    # Its cache is keyed by content but holds paths, so a shared one replays the findings of another checkout.
    cache = ROOT / "build" / "golangci-lint"
    run(*_go_tool("golangci-lint"), "run", *_GO_PACKAGES, env={"GOLANGCI_LINT_CACHE": str(cache)})


def _check_generated_files() -> None:
    before = _digests()
    run("go", "generate", "./gosrc/...")
    changed = sorted({str(path.relative_to(ROOT)) for path, _ in before ^ _digests()})
    if changed:
        raise BuildError(f"These files were out of date, and are now regenerated: {', '.join(changed)}")


def _digests() -> set[tuple[Path, bytes]]:
    paths = [path for pattern in _MAY_BE_GENERATED for path in ROOT.glob(pattern) if path.is_file()]
    return {(path, hashlib.sha256(path.read_bytes()).digest()) for path in paths}


def _go_tool(name: str) -> list[str]:
    return [name] if shutil.which(name) else ["go", "run", _GO_TOOLS[name]]
