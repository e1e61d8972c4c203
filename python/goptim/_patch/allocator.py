"""Keeps the memory of freed tensors. The pool itself is the extension module goptim._pool."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

import torch  # noqa: F401 (the pool goes under its libc10)

_NAME = "goptim._pool"
_SWEEP_MILLISECONDS = 10_000
_OVERCOMMIT = Path("/proc/sys/vm/overcommit_memory")
_STRICT = "2"
_LIMITED = "a limit was set with `ulimit -v` or `ulimit -d`"

_pool: ModuleType | None = None  # a forked child inherits both this and the pool
_refusal: str | None = None


def reuse_memory() -> bool:
    """Keeps the memory of freed CPU tensors for the next ones, and returns whether it could.

    Otherwise malloc hands each large gradient back to the system, and the next backward pass faults it in again.
    The change holds for the whole process and cannot be undone. Spare memory still goes back to the system after
    10 to 20 seconds without use, when the rest of the process grows, and before a fork.

    It needs Linux with glibc on x86-64. Elsewhere, under a preloaded allocator or with a limit on memory, it
    returns False and changes nothing.

    Example:
        >>> import goptim
        >>> reusing = goptim.reuse_memory()  # doctest: +SKIP
    """
    return install() is None


def install() -> str | None:
    """Turns reuse on, or returns why it cannot."""
    if _pool is None:
        decline(_open())
    return obstacle()


def decline(reason: str | None) -> None:
    global _refusal
    _refusal = reason


def _open() -> str | None:
    global _pool
    if sys.platform != "linux":
        return "it needs Linux"
    if importlib.util.find_spec(_NAME) is None:
        return f"{_NAME} is not built"
    # There every mapped page is one that another allocation, or another process, may be refused.
    if _OVERCOMMIT.exists() and _OVERCOMMIT.read_text().strip() == _STRICT:
        return "the system does not overcommit memory"
    pool = importlib.import_module(_NAME)
    refusal: str | None = _LIMITED if pool.is_limited() else pool.install(_SWEEP_MILLISECONDS)
    if refusal is None:
        _pool = pool
    return refusal


def obstacle() -> str | None:
    """Why the pool could not be installed, or why it stands aside now."""
    if _pool is None:
        return _refusal
    return _LIMITED if _pool.is_limited() else None


def reused_bytes() -> int | None:
    """How many bytes of this process's tensors lay where others had lain. None without the pool."""
    return None if _pool is None else int(_pool.reused_bytes())
