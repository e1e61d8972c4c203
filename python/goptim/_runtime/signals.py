"""Holds Python's signal handlers back while a step writes in more than one call."""

import _signal  # type: ignore[import-not-found]  # the public module makes an enum of each answer, 20 times slower
import contextlib
import ctypes
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

_NUMBERS = tuple(_signal.valid_signals())


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Runs the handlers of the signals that arrive inside it at its end, so that they find the whole step done."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    installed = zip(_NUMBERS, map(_signal.getsignal, _NUMBERS), strict=True)
    handlers = {number: handler for number, handler in installed if callable(handler)}
    pending: list[tuple[int, Any]] = []
    holding = True

    def stand_in(number: int, frame: Any) -> None:
        if holding:
            pending.append((number, frame))
        else:  # another handler raised before this one was put back
            handlers[number](number, frame)

    try:
        for number in handlers:
            _set_handler(number, stand_in)
        yield
    finally:
        try:
            for number, handler in handlers.items():
                _set_handler(number, handler)
        finally:
            holding = False
            with contextlib.ExitStack() as late:  # each runs, even if an earlier one raises
                for number, frame in reversed(pending):
                    late.callback(handlers[number], number, frame)


if sys.platform == "win32":
    _set_handler = _signal.signal
else:
    _sigaction = ctypes.CDLL(None).sigaction
    _Action = ctypes.c_long * 32  # room for any system's struct sigaction

    def _set_handler(number: int, handler: Callable[..., Any]) -> None:
        """Changes Python's handler alone. The process's own may be another library's, such as faulthandler's."""
        action = _Action()
        _sigaction(number, None, action)
        try:
            _signal.signal(number, handler)
        finally:
            _sigaction(number, action, None)
