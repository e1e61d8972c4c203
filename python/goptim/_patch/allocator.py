"""Keeps the memory of freed tensors. The pool itself is gosrc/cmd/libgoptim/python_pool.c."""

from .._runtime.loader import runtime

_SWEEP_MILLISECONDS = 10_000

_installed = False  # a forked child inherits both this and the pool


def reuse_memory() -> bool:
    """Keeps the memory of freed CPU tensors for the next ones, and returns whether it could.

    Otherwise malloc hands each large gradient back to the system, and the next backward pass faults it in again.
    The change holds for the whole process and cannot be undone. Spare memory still goes back to the system after
    10 to 20 seconds without use, and before a fork.

    It needs Linux with glibc. Elsewhere, under a preloaded allocator or with a limit on the address space, it
    returns False and changes nothing.

    Example:
        >>> import goptim
        >>> reusing = goptim.reuse_memory()  # doctest: +SKIP
    """
    return install() is None


def install() -> str | None:
    """Turns reuse on, or returns why it cannot."""
    global _installed
    if _installed:
        return None
    try:
        obstacle: str | None = runtime().native.reuse_memory(_SWEEP_MILLISECONDS)
    except MemoryError as error:
        return str(error)
    _installed = obstacle is None
    return obstacle
