"""Python imports this as it starts, in a program under `python -m goptim run` and in each Python below that.

It imports neither torch nor goptim: a program may set OMP_NUM_THREADS first, and most helpers never need them.
"""

import atexit
import importlib
import importlib.util
import json
import os
import sys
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


def _report_no_torch(pid: int) -> None:
    if os.getpid() == pid:
        print("goptim: this process did not import torch", file=sys.stderr)


def _wait_for_torch() -> None:
    settings = json.loads(os.environ.get("GOPTIM_RUN", "{}"))
    if settings.get("prefix") != sys.prefix:
        return  # the Python of another environment
    if settings["first"]:
        os.environ["GOPTIM_RUN"] = json.dumps(settings | {"first": False})
        atexit.register(_report_no_torch, os.getpid())

    def turn_on() -> None:
        atexit.unregister(_report_no_torch)
        if "goptim" not in sys.modules:  # by its path, since the program's sys.path need not hold it
            _load("goptim", _PACKAGE / "__init__.py")
        program = importlib.import_module("goptim._patch.program")
        program.begin(reuse_memory=settings["reuse_memory"], first=settings["first"])

    # Both of the others import torch first, and the patch must not find them half imported.
    names = ("torch", "goptim", "deepspeed")
    _load("_goptim_imports", _PACKAGE / "_patch" / "imports.py").after_import(names, turn_on)


def _step_aside() -> None:
    """Leaves sys.path as it would have been, and runs the sitecustomize that this one hid."""
    sys.path[:] = [entry for entry in sys.path if Path(entry) != _FOLDER]
    own = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, own)  # the import that is under way expects one


_wait_for_torch()
_step_aside()
