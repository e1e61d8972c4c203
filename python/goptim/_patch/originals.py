"""Tells whether the code that a kernel stands in for is still its package's own, or has some of the program's in it."""

import functools
import inspect
import sys
import types
from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping
from typing import Any, NamedTuple

from torch import Tensor

_BUILT_IN = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_CACHED = type(functools.cache(print))


class _Seen(NamedTuple):
    """What one namespace held."""

    entries: ItemsView[str, Any]
    absent: frozenset[str]
    entries_now: ItemsView[str, Any]  # views, so that comparing takes no Python
    names_now: KeysView[str]


class _Reading:
    """Follows the names in some functions to the helpers in their folder, and on from those."""

    def __init__(self, code: "Code") -> None:
        self._code = code
        self._modules: dict[str, Mapping[str, Any]] = {}
        self._read: set[Any] = set()
        self.names: set[str] = set()
        self.strings: set[str] = set()
        self.seen: list[_Seen] = []
        self.replaced: str | None = None
        classes = code.cls.__mro__[:-1] if code.cls else ()
        self._classes = {cls.__name__: vars(cls) for cls in classes}
        for function in code.functions:
            if module_of(function).startswith(code.folder):
                self._follow(function)
            else:
                self.replaced = f"the program has replaced a function of {code.folder}"
        for title, namespace in (self._modules | self._classes).items():
            self._note(title, namespace, [name for name in self.names if callable(namespace.get(name))])
        # Most methods of a tensor are inherited from C, so that a replacement is a new entry.
        self._note("Tensor", vars(Tensor), [name for name in self.names if callable(getattr(Tensor, name, None))])
        self.methods = frozenset(name for name in self.names if callable(getattr(code.cls, name, None)))

    def _follow(self, function: Any) -> None:
        if function in self._read:
            return
        self._read.add(function)
        codes = list(_with_nested(function.__code__))
        names = {name for code in codes for name in code.co_names}
        self.names |= names
        self.strings |= {constant for code in codes for constant in code.co_consts if isinstance(constant, str)}
        modules = {function.__globals__.get("__name__", ""): function.__globals__}
        namespaces = [function.__globals__, *self._classes.values()]
        for namespace in namespaces:  # it grows
            for value in map(namespace.get, names & namespace.keys()):
                if isinstance(value, types.ModuleType):
                    if self._code.is_of_package(value.__name__) and value.__name__ not in modules:
                        modules[value.__name__] = vars(value)
                        namespaces.append(vars(value))
                elif isinstance(value, types.FunctionType | staticmethod):
                    helper = inspect.unwrap(value)
                    if module_of(helper).startswith(self._code.folder):
                        self._follow(helper)
        self._modules |= modules

    def _note(self, title: str, namespace: Mapping[str, Any], names: list[str]) -> None:
        if names:
            held = {name: namespace[name] for name in names if name in namespace}
            absent = frozenset(names).difference(held)
            self.seen.append(_Seen(held.items(), absent, namespace.items(), namespace.keys()))
        for name in sorted(names):
            if name in namespace and not self._code.is_own(namespace[name]):
                self.replaced = self.replaced or f"the program has replaced {title}.{name}"


class Code:
    """Some functions with all that they call by name: helpers, methods of their class, torch's functions."""

    def __init__(self, folder: str, *functions: Callable[..., Any], cls: type | None = None) -> None:
        self.folder, self.functions, self.cls = folder, functions, cls
        self._packages = {"torch", self.folder.partition(".")[0]}
        self._reading: _Reading | None = None

    def _current(self) -> _Reading:
        reading = self._reading
        if reading is not None:
            for entries, absent, entries_now, names_now in reading.seen:
                if not entries <= entries_now or (absent and not names_now.isdisjoint(absent)):
                    break
            else:
                return reading
        self._reading = reading = _Reading(self)
        return reading

    @property
    def names(self) -> set[str]:
        """Of the globals and the attributes that it uses."""
        return (self._reading or self._current()).names

    @property
    def strings(self) -> set[str]:
        """Those that it spells out, among which are the keys of a group that it reads."""
        return (self._reading or self._current()).strings

    def obstacle(self, instance: object = None) -> str | None:
        """Which of the program's code would run in a call, if any. `instance` is the one whose method it is."""
        reading = self._current()
        if reading.replaced or self.cls is None:
            return reading.replaced
        attributes = vars(instance)
        for name in reading.names.intersection(attributes):
            if callable(attributes[name]) and (name in reading.methods or not self.is_own(attributes[name])):
                return f"it has its own {name}"
        if type(instance) is not self.cls:
            for name in reading.methods:
                if getattr(type(instance), name) != getattr(self.cls, name):
                    return f"it has its own {name}"
        return None

    def is_of_package(self, module: str) -> bool:
        return module.partition(".")[0] in self._packages

    def is_own(self, value: Any) -> bool:
        """Whether a callable, and each that it wraps, comes from the package, from torch or from Python."""
        if isinstance(value, _BUILT_IN):
            return True
        if isinstance(value, types.FunctionType | type):
            module = module_of(value)
            own = self.is_of_package(module) or module.partition(".")[0] in sys.stdlib_module_names
        else:
            module = module_of(type(value))
            own = self.is_of_package(module) or module == "typing" or isinstance(value, _CACHED | staticmethod)
        wrapped = inspect.getattr_static(value, "__wrapped__", None) and value.__wrapped__
        return own and (not wrapped or self.is_own(wrapped))


def module_of(value: Any) -> str:
    """Where it was written. A function's `__module__` may be that of one that it wraps."""
    namespace = getattr(value, "__globals__", None)
    return str(getattr(value, "__module__", "") if namespace is None else namespace.get("__name__", ""))


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)
