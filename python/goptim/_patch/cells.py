"""Replaces a function inside its last decorator.

The decorated function stays the same object, so all who hold it see the change, and a pickle names it as before.
"""

import contextlib
import inspect
import operator
from collections.abc import Callable
from types import CellType
from typing import Any

Function = Callable[..., Any]


class Replacement:
    """What stands in the decorator. A pickle by value, such as cloudpickle makes, holds the original instead."""

    def __init__(self, original: Function, function: Function) -> None:
        self._original, self._function = original, function

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._function(*arguments, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self._original,), 0)


def replace(decorated: Function, function: Function, undo: contextlib.ExitStack) -> bool:
    """Returns whether a replacement stands there now, which an earlier call's may be."""
    original = inspect.unwrap(decorated)
    for cell in _cells_of_last_decorator(decorated, original):
        if cell.cell_contents is original:
            undo.callback(setattr, cell, "cell_contents", original)
            cell.cell_contents = Replacement(original, function)
        if isinstance(cell.cell_contents, Replacement):
            return True
    return False


def _cells_of_last_decorator(decorated: Function, original: Function) -> tuple[CellType, ...]:
    decorator = inspect.unwrap(decorated, stop=lambda function: getattr(function, "__wrapped__", None) is original)
    return () if decorator is original else getattr(decorator, "__closure__", None) or ()
