"""Loads the extension module, whose Go runtime is a guest in this process."""

import contextlib
import ctypes
import importlib.machinery
import importlib.util
import os
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch

from . import forks, limits
from .errors import refusal
from .torch_private import EXTENSION_PATH, HAS_OPENMP, probe_layout

_NAME = "goptim._native"
_ABI_VERSION = 3


class Runtime(NamedTuple):
    pid: int
    native: ModuleType
    forked: bool
    parallel: int  # the address of GOMP_parallel in torch's OpenMP runtime, or 0 to use goroutines
    reads_tensors: bool  # if not, Python must describe each tensor to it, which is slower


class _Failure(NamedTuple):
    kind: type[Exception]
    reason: str


_current: Runtime | None = None
# By pid, since another thread may have held the parent's lock during a fork.
_locks: dict[int, threading.Lock] = {}
_lasting_failures: dict[int, _Failure] = {}  # likewise
_isa_faults: dict[int, str | None] = {}


def obstacle() -> str | None:
    """Why no kernel can run now, or None if they can. It loads the library if need be."""
    library = _current if _current is not None and _current.pid == os.getpid() else _start()
    if isinstance(library, _Failure):
        return library.reason
    shortage = limits.shortage(limits.TO_RUN) if library.native.is_limited() else None
    if shortage:
        return shortage
    if library.pid not in _isa_faults:
        _isa_faults[library.pid] = _isa_fault(library)
    return _isa_faults[library.pid]


def runtime() -> Runtime:
    """The library, for a call that enters Go."""
    library = loaded()
    shortage = limits.shortage(limits.TO_RUN) if library.native.is_limited() else None
    if shortage:
        raise MemoryError(shortage)
    return library


def loaded() -> Runtime:
    """The library for this process, loaded on first use."""
    if _current is not None and _current.pid == os.getpid():
        return _current
    library = _start()
    if isinstance(library, _Failure):
        raise library.kind(library.reason)
    return library


def module() -> ModuleType:
    """For its functions that do not enter Go, and so still work after a fork."""
    return (_current or loaded()).native


def _start() -> Runtime | _Failure:
    global _current
    pid = os.getpid()
    with _locks.setdefault(pid, threading.Lock()):
        if _current is not None and _current.pid == pid:
            return _current
        if pid in _lasting_failures:
            return _lasting_failures[pid]
        shortage = limits.shortage(limits.TO_START)
        if shortage:
            return _Failure(MemoryError, shortage)
        library = _load(pid)
        if isinstance(library, _Failure):
            _lasting_failures[pid] = library
        else:
            _current = library
        return library


def _isa_fault(library: Runtime) -> str | None:
    try:
        library.native.isa()
    except ValueError as error:
        if "GOPTIM_ISA" not in str(error):
            raise  # a signal handler's
        return str(error)
    return None


def _load(pid: int) -> Runtime | _Failure:
    spec = importlib.util.find_spec(_NAME)
    if spec is None or spec.origin is None:
        advice = "install the package with `pip install .` or `pip install -e .`"
        return _Failure(ImportError, f"{_NAME} is not built: {advice}")
    # A fork keeps only the calling thread, so neither an inherited Go runtime nor an OpenMP team can run.
    forked = forks.is_forked()
    try:
        with _signals_blocked():
            native = _load_copy(spec.origin) if forked else importlib.import_module(_NAME)
    except (ImportError, OSError) as error:
        if not (error.path if isinstance(error, ImportError) else error.errno):
            raise  # a signal handler's
        return _Failure(ImportError, f"{_NAME} cannot be loaded: {error}")
    if native.ABI_VERSION != _ABI_VERSION:
        return _Failure(
            ImportError, f"{spec.origin} has ABI {native.ABI_VERSION}, not {_ABI_VERSION}: reinstall goptim"
        )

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
    team = _team_of(library, spec.origin) if has_team else 0
    if team:
        forks.end_team_before_forks()
        openmp = ctypes.CDLL("libiomp5md.dll") if sys.platform == "win32" else library
        native.bind_thread_number(ctypes.cast(openmp.omp_get_thread_num, ctypes.c_void_p).value)
    return Runtime(pid, native, forked, team, reads_tensors)


def _team_of(torch_library: ctypes.CDLL, origin: str) -> int:
    """The address of a function like GOMP_parallel that runs work on torch's threads, or 0."""
    if sys.platform == "win32":
        find = ctypes.CDLL(origin).goptim_private_torch_team
        find.restype = ctypes.c_void_p
        return find() or 0
    if not hasattr(torch_library, "GOMP_parallel"):
        return 0
    return ctypes.cast(torch_library.GOMP_parallel, ctypes.c_void_p).value or 0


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


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    """Go's threads keep the mask that the library was loaded under, and must take no signal that the program blocks."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGSEGV, signal.SIGBUS})
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
