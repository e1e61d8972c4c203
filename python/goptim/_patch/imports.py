"""Waits for a module to be imported. `run` loads this file before torch, so it uses only the standard library."""

import importlib.util
import sys
from collections.abc import Callable, Collection, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(packages: Collection[str], attempt: Callable[[], bool]) -> Callable[[], None]:
    """Attempts now, and after each import from the packages that leaves none half done, until that returns True.

    Returns a function that cancels.
    """
    watcher = _Watcher(packages, attempt)
    if not attempt():
        sys.meta_path.insert(0, watcher)
    return watcher.cancel


class _Watcher:
    """A finder that finds nothing itself, but follows the other finders' loaders."""

    def __init__(self, packages: Collection[str], attempt: Callable[[], bool]) -> None:
        self._packages = packages
        self._attempt = attempt
        self._finding: set[str] = set()
        self._depth = 0  # one of the modules may import another

    def cancel(self) -> None:
        if self in sys.meta_path:
            # A new list, since an import in another thread may be going through the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if self._depth or name.partition(".")[0] not in self._packages or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec is not None and spec.loader is not None:
            loader: Any = _Loader(spec, self)
            spec.loader = loader
        return spec

    def follow(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        self._depth += 1
        try:
            execute(module)
            if self._depth == 1 and self in sys.meta_path and self._attempt():
                self.cancel()
        finally:
            self._depth -= 1


class _Loader:
    """Stands in for a module's loader until the module runs, which then sees only its own."""

    def __init__(self, spec: ModuleSpec, watcher: _Watcher) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._watcher = watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._watcher.follow(self._loader.exec_module, module)
