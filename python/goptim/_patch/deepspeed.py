"""Gives DeepSpeed goptim's CPU ops in place of those that it would compile, once a program imports it."""

import contextlib
import functools
import os
import shutil
import sys
import warnings
from collections.abc import Callable, MutableMapping
from typing import Any

from . import deepspeed_ops
from .imports import after_import

_OPS = {
    "CPUAdamBuilder": deepspeed_ops.CPUAdam,
    "CPUAdagradBuilder": deepspeed_ops.CPUAdagrad,
    "CPULionBuilder": deepspeed_ops.CPULion,
}
_SHARED_MEMORY_OP = "deepspeed_shm_comm"


def install() -> Callable[[], None]:
    """Returns a function that undoes it."""
    undo = contextlib.ExitStack()
    undo.callback(after_import(("deepspeed",), functools.partial(_replace_ops, undo)))
    return undo.close


def _replace_ops(undo: contextlib.ExitStack) -> bool:
    """False until the real package is there. Programs also block its import, or put a stub in its place."""
    names = ("deepspeed", "deepspeed.ops.op_builder", "deepspeed.git_version_info")
    deepspeed, builders, versions = modules = [sys.modules.get(name) for name in names]
    if not (deepspeed and builders and versions and all(getattr(module, "__file__", None) for module in modules)):
        return False
    for name, op in _OPS.items():
        builder = getattr(builders, name, None)
        if getattr(builder, "NAME", None) != f"cpu_{op.name}":
            continue  # this accelerator has no such op
        loaded = getattr(builder, "_loaded_ops", None)  # where load() looks first
        if loaded is None:
            warnings.warn(
                f"goptim cannot replace the CPU ops of DeepSpeed {deepspeed.__version__}, whose OpBuilder has no "
                "_loaded_ops: DeepSpeed will compile and use its own",
                stacklevel=2,
            )
            return True
        key = f"cpu_{op.name}"
        _set(loaded, key, op(functools.partial(_real_op, builder, loaded, key)), undo)
    # A run on the CPU would compile this too, and can use gloo without it.
    compatible = getattr(deepspeed.ops, "__compatible_ops__", None)
    if compatible and not versions.installed_ops.get(_SHARED_MEMORY_OP) and not _can_compile():
        _set(compatible, _SHARED_MEMORY_OP, False, undo)
    return True


def _can_compile() -> bool:
    compiler = os.environ.get("CXX", "c++").split()
    return bool(compiler and shutil.which(compiler[0]) and shutil.which("ninja"))


def _set(table: MutableMapping[str, Any], key: str, value: object, undo: contextlib.ExitStack) -> None:
    if key in table:
        undo.callback(table.__setitem__, key, table[key])
    else:
        undo.callback(table.pop, key, None)
    table[key] = value


def _real_op(builder: Any, loaded: MutableMapping[str, Any], key: str) -> Any:
    current = loaded.pop(key, None)
    try:
        return builder().load()
    finally:
        if current is not None:
            loaded[key] = current
