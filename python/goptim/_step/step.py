"""One step of any parameters: prepares and checks all of them, then writes."""

import contextlib
import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .._runtime import library as _library
from .._runtime import metal as _metal
from .._runtime.tensors import refuse_tracing
from .._state import slots as _state
from . import route as _route
from . import torch_path as _fallback
from .route import Work


@contextlib.contextmanager
def blaming(name: str) -> Iterator[None]:
    """Puts a parameter's name in front of the errors that are about it."""
    try:
        yield
    except RuntimeError as error:
        if type(error) is not RuntimeError:
            raise
        raise RuntimeError(f"{name}: {error}") from None


def step(works: Sequence[Work], grad_scale: float, seed: int, *, warn: bool) -> bool:
    """Checks every parameter, then steps them all. Returns whether any took torch's path."""
    for work in works:
        if work.grad.layout != torch.strided:
            raise RuntimeError(work.settings.rule.sparse_error)
    for settings in {id(work.settings): work.settings for work in works}.values():
        settings.check_numbers()
    # By identity, so that a parameter listed twice has one state.
    states: dict[int, tuple[_state.State, _state.State]] = {}
    native: list[Work] = []
    by_torch: list[Work] = []
    for work in works:
        with blaming(work.name):
            if id(work.state) not in states:
                states[id(work.state)] = work.state, _state.conformed(work.state, work.param, work.settings)
            work.state = states[id(work.state)][1]
            work.grad = _route.placed_like(work.param, work.grad)
            reason = _route.torch_reason(work)
            if reason:
                _fallback.check(work, reason)
        if reason and warn and not by_torch:
            message = (
                f"goptim steps {work.name} with torch's code: {reason}. goptim.explain() lists all such parameters"
            )
            warnings.warn(message, stacklevel=2)
        (by_torch if reason else native).append(work)

    if native:
        refuse_tracing("goptim's step")
    groups = _groups(native)
    if any(work.param.is_mps for work in native):
        _metal.synchronize()
    with _interrupts_deferred():
        if native:
            try:
                _library.step(groups, grad_scale, seed)
            except _library.TensorError as error:
                raise RuntimeError(f"{native[error.index].name}: {error}") from None
            # The library has seen only views and shards of some.
            torch._C._increment_version([work.param for work in native])
        for stored, current in states.values():
            stored.clear()
            stored.update(current)
        _fallback.step(by_torch, grad_scale)
    return bool(by_torch)


def _groups(works: Sequence[Work]) -> list[_library.Group]:
    groups: list[_library.Group] = []
    settings = None
    for work in works:
        if work.settings is not settings:
            settings = work.settings
            groups.append((settings.hyper(), []))
        groups[-1][1].append(_route.row(work))
    return groups


@contextlib.contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Holds Ctrl-C back until the end, so that it finds the whole step done."""
    handler: Callable[..., Any] | int | None = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    pending: list[tuple[Any, ...]] = []
    signal.signal(signal.SIGINT, lambda *arguments: pending.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pending:
            handler(*pending[0])
