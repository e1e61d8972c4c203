"""Running commands in the checkout."""

import contextlib
import os
import shlex
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


class BuildError(Exception):
    """A failure whose message is all that the user needs."""


def announce(step: str) -> None:
    print(f"==> {step}", flush=True)


def run(*command: str | Path, env: Mapping[str, str] | None = None) -> None:
    """Runs a command at the root of the checkout, with `env` added to the environment."""
    status = subprocess.run(command, cwd=ROOT, env={**os.environ, **(env or {})}, check=False).returncode
    _require_success(command, status)


@contextlib.contextmanager
def meanwhile(step: str, *command: str | Path) -> Iterator[None]:
    """Runs a command beside the body, and shows its output afterwards, even if the body has failed."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=subprocess.STDOUT)
        try:
            yield
        finally:
            announce(step)
            status = process.wait()
            output.seek(0)
            print(output.read(), end="", flush=True)
    _require_success(command, status)


def _require_success(command: tuple[str | Path, ...], status: int) -> None:
    if status != 0:
        raise BuildError(f"`{shlex.join(map(str, command))}` failed with status {status}")
