"""Times a step's closure, since the forward and backward passes are no part of the step that calls them."""

import functools
import operator
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from .._runtime.torch_private import is_under_dynamo
from . import tally

Closure = Callable[..., Any]

_TIMED = (FunctionType, MethodType, functools.partial)
_OWN_ATTRIBUTES = ("__wrapped__", "__reduce_ex__", "_goptim_stopwatch")
_NOT_FORWARDED = frozenset(
    (
        *("__call__", "__getattribute__", "__getattr__", "__reduce_ex__"),
        *("__class__", "__new__", "__init__", "__del__", "__init_subclass__", "__subclasshook__", "__class_getitem__"),
    )
)


class Stopwatch:
    seconds = 0.0

    def timed(self, closure: Closure) -> Closure:
        """A stand-in that only `is` and `type` can tell from the closure. Other callables are left untimed."""
        if closure.__class__ not in _TIMED:
            return closure
        cls: Any = type(closure)
        return _stand_in_class(cls)(closure, self)


class _StandIn:
    """All other attributes are the closure's, and so is `__class__`, which `isinstance` asks for."""

    def __init__(self, closure: Closure, stopwatch: Stopwatch) -> None:
        object.__setattr__(self, "__wrapped__", closure)
        object.__setattr__(self, "_goptim_stopwatch", stopwatch)

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name in _OWN_ATTRIBUTES else getattr(self.__wrapped__, name)

    def __reduce_ex__(self, _protocol: object) -> tuple[Any, ...]:
        return operator.getitem, ((self.__wrapped__,), 0)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_under_dynamo():
            return self.__wrapped__(*args, **kwargs)
        stopwatch, start = self._goptim_stopwatch, tally.clock()
        result = self.__wrapped__(*args, **kwargs)
        stopwatch.seconds += tally.clock() - start
        return result


@functools.lru_cache(maxsize=16)
def _stand_in_class(cls: type) -> type[_StandIn]:
    """Python looks for special methods on the class, so it needs those of the closure's, and no others."""
    names = (name for name in dir(cls) if name.startswith("__") and name not in _NOT_FORWARDED)
    methods = {name: _forwarding(method) for name in names if callable(method := getattr(cls, name, None))}
    return type(cls.__name__, (_StandIn,), methods)


def _forwarding(method: Callable[..., Any]) -> Callable[..., Any]:
    def forward(*args: Any) -> Any:
        return method(*(one.__wrapped__ if issubclass(type(one), _StandIn) else one for one in args))

    return forward
