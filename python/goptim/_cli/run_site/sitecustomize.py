"""Python imports this as it starts, in a program under `goptim run` and in each Python below that.

It imports neither torch nor goptim: a program may set OMP_NUM_THREADS first, and most helpers never need them.
A command may start any version of Python 3, so the syntax here is old.
"""

# ruff: noqa: E402
import sys

_IMPORTED_BEFORE = frozenset(sys.modules)

import atexit
import importlib
import importlib.util
import json
import os
from pathlib import Path
from types import ModuleType

_FOLDER = Path(__file__).parent
_PACKAGE = _FOLDER.parent.parent


def _load(name: str, path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError(f"cannot load {path}")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class _Start:
    """Turns goptim on when torch arrives, or says at exit why it never did."""

    def __init__(self, settings: str) -> None:
        self._settings = json.loads(settings)
        self._pid = os.getpid()
        self._first = self._settings["pid"] == self._pid
        if sys.platform == "win32" and self._settings["pid"]:  # there the program is a child of `run`
            self._first = True
            os.environ["GOPTIM_RUN"] = json.dumps({**self._settings, "pid": 0})
        self._stderr = _load("_goptim_stderr", _PACKAGE / "_patch" / "stderr.py")
        self._settings["stderr"] = self._stderr.identity()
        atexit.register(self._report)
        if os.path.realpath(self._settings["prefix"]) != os.path.realpath(sys.prefix):
            self._why_off = f"did nothing, since {sys.executable} is not of its environment, {self._settings['prefix']}"
            return
        self._why_off = "this process did not import torch"
        # Both of the others import torch, and the patch must not find them half imported.
        packages = ("torch", "goptim", "deepspeed")
        _load("_goptim_imports", _PACKAGE / "_patch" / "imports.py").after_import(packages, self._turn_on)

    def _turn_on(self) -> bool:
        if sys.modules.get("torch") is None:
            return False
        try:
            if "goptim" not in sys.modules:  # by its path, since the program's sys.path need not hold it
                _load("goptim", _PACKAGE / "__init__.py")
            chosen = {name: self._settings[name] for name in ("reuse_memory", "rounding", "stderr")}
            importlib.import_module("goptim._patch.program").begin(first=self._first, **chosen)
        except (ImportError, AttributeError) as error:  # as with a stub of torch, or too old a version
            self._why_off = f"did nothing, since it could not start: {error}"
        else:
            atexit.unregister(self._report)
        return True

    def _report(self) -> None:
        if os.getpid() == self._pid and (self._first or sys.modules.get("torch")):
            self._stderr.write(f"goptim: {self._why_off}\n", self._settings["stderr"])


def _forget_imports() -> None:
    """The program's folder is not on sys.path yet, and may have a select.py or a json.py that ours would hide."""
    for name in list(sys.modules):
        package = name.partition(".")[0]
        if not (package in _IMPORTED_BEFORE or package in sys.builtin_module_names or package.startswith("_goptim_")):
            del sys.modules[name]


def _step_aside() -> None:
    """Leaves sys.path as it would have been, and runs the sitecustomize that this one hid."""
    sys.path[:] = [entry for entry in sys.path if Path(entry) != _FOLDER]
    own = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, own)  # the import that is under way expects one


if os.environ.get("GOPTIM_RUN"):
    _Start(os.environ["GOPTIM_RUN"])
_forget_imports()
_step_aside()
