"""Tells one backward pass from the next. A pass includes those that reentrant checkpointing nests inside it."""

import threading

from torch import Tensor

from .._runtime.torch_private import queue_backward_callback, running_backward_node, running_backward_task
from . import frameworks

_NO_TASK = -1


class Pass:
    """One call of `backward()`."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.task = _NO_TASK
        self.stepped: set[Tensor] = set()
        self.may_be_nested = False  # once it has ended: whether it may have been part of another thread's

    def follow_running_task(self) -> None:
        """Stays open until autograd's present task ends."""
        self.task = running_backward_task()
        if self.task != _NO_TASK:
            queue_backward_callback(_End(self))

    def is_open(self) -> bool:
        return self.task != _NO_TASK

    def is_running(self) -> bool:
        """A device's hooks run on another thread than the CPU's, and a nested pass is another task."""
        return self.is_open() and (self.task == running_backward_task() or self.thread == threading.get_ident())


class _End:
    """Autograd calls this when a task succeeds, and drops it when the task is over in any way."""

    def __init__(self, backward: Pass) -> None:
        self._pass = backward

    def __call__(self) -> None:
        if running_backward_node() is None:  # a nested task ends inside a node of the outer one
            self._pass.task = _NO_TASK
            self._pass.may_be_nested = frameworks.is_another_backward_running()

    def __del__(self) -> None:
        if self._pass.is_open():
            self._pass.follow_running_task()  # the outer one, if there is one
