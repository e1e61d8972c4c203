"""Loads the extension module, whose Go runtime is a guest in this process."""

import contextlib
import ctypes
import importlib.machinery
import importlib.util
import mmap
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch

from .errors import refusal
from .torch_private import EXTENSION_PATH, HAS_OPENMP, probe_layout

_NAME = "goptim._native"
_ABI_VERSION = 2

_IMPORTING_PID = os.getpid()


class _Room(NamedTuple):
    address_space: int
    data: int  # the part of it that is writable


# Go dies beyond recovery when it cannot map memory, so a limit is probed first.
_ROOM_TO_START = _Room(address_space=2 << 30, data=160 << 20)
_ROOM_TO_RUN = _Room(address_space=160 << 20, data=64 << 20)


class Runtime(NamedTuple):
    pid: int
    native: ModuleType
    forked: bool
    parallel: int  # the address of GOMP_parallel in torch's OpenMP runtime, or 0 to use goroutines
    reads_tensors: bool  # if not, Python must describe each tensor to it, which is slower


_current: Runtime | None = None
# By pid, since another thread may have held the parent's lock during a fork.
_locks: dict[int, threading.Lock] = {}


def runtime() -> Runtime:
    """The library, for a call that enters Go."""
    library = loaded()
    _require(_ROOM_TO_RUN)
    return library


def loaded() -> Runtime:
    """The library for this process, loaded on first use."""
    global _current
    pid = os.getpid()
    if _current is None or _current.pid != pid:
        with _locks.setdefault(pid, threading.Lock()):
            if _current is None or _current.pid != pid:
                _require(_ROOM_TO_START)
                _current = _load(pid)
    return _current


def _load(pid: int) -> Runtime:
    spec = importlib.util.find_spec(_NAME)
    if spec is None or spec.origin is None:
        raise ImportError(f"{_NAME} is not built: install the package with `pip install .` or `pip install -e .`")
    # A fork keeps only the calling thread, so neither an inherited Go runtime nor an OpenMP team can run.
    forked = pid != _IMPORTING_PID or _forked_before_import()
    native = _load_copy(spec.origin) if forked else importlib.import_module(_NAME)
    if native.ABI_VERSION != _ABI_VERSION:
        raise ImportError(f"{spec.origin} has ABI {native.ABI_VERSION}, not {_ABI_VERSION}: reinstall goptim")

    # Symbols are looked up in torch's own libraries, so that they are the ones it uses.
    library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else EXTENSION_PATH)

    def address(name: str) -> int:
        return ctypes.cast(library[name], ctypes.c_void_p).value or 0

    native.bind_refusal(refusal)
    layout, reads_tensors = probe_layout(), False
    if layout is not None:
        with contextlib.suppress(AttributeError):  # a function of the shim is missing
            native.bind_torch(lambda name: address(f"aoti_torch_{name}"), (torch.Tensor, torch.nn.Parameter), layout)
            reads_tensors = True
    has_team = not forked and HAS_OPENMP
    return Runtime(pid, native, forked, _team_of(library, spec.origin) if has_team else 0, reads_tensors)


def _team_of(torch_library: ctypes.CDLL, origin: str) -> int:
    """The address of a function like GOMP_parallel that runs work on torch's threads, or 0."""
    if sys.platform == "win32":
        find = ctypes.CDLL(origin).goptim_private_torch_team
        find.restype = ctypes.c_void_p
        return find() or 0
    if not hasattr(torch_library, "GOMP_parallel"):
        return 0
    return ctypes.cast(torch_library.GOMP_parallel, ctypes.c_void_p).value or 0


def _forked_before_import() -> bool:
    stat = Path("/proc/self/stat")
    if sys.platform != "linux" or not stat.exists():
        return False
    forked_without_exec = 0x40  # Linux's PF_FORKNOEXEC
    flags = int(stat.read_bytes().rpartition(b")")[2].split()[6])
    return bool(flags & forked_without_exec)


def _load_copy(origin: str) -> ModuleType:
    """Loads the library from a new path, which gives it a new Go runtime."""
    with _scratch_file() as path:
        shutil.copyfile(origin, path)
        loader = importlib.machinery.ExtensionFileLoader(_NAME, path)
        module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(_NAME, loader, origin=path))
        loader.exec_module(module)
    return module


@contextlib.contextmanager
def _scratch_file() -> Iterator[str]:
    if sys.platform == "linux" and hasattr(os, "memfd_create"):  # the temporary folder may be noexec
        with os.fdopen(os.memfd_create(_NAME), "rb") as file:
            yield str(Path("/proc/self/fd").resolve() / str(file.fileno()))  # with the pid, so no ancestor used it
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield str(Path(folder, "_native.so"))


if sys.platform == "win32":

    def _require(room: _Room) -> None:
        """Windows has no such limits."""

else:
    import resource

    def _require(room: _Room) -> None:
        if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
            _probe(room.address_space, 0, "address space (not memory): raise `ulimit -v`")
        if resource.getrlimit(resource.RLIMIT_DATA)[0] != resource.RLIM_INFINITY:
            _probe(room.data, mmap.PROT_READ | mmap.PROT_WRITE, "data segment: raise `ulimit -d`")

    def _probe(size: int, protection: int, shortage: str) -> None:
        try:
            mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE, prot=protection).close()
        except OSError:
            raise MemoryError(f"goptim's Go runtime needs {size >> 20} MiB of free {shortage}") from None
