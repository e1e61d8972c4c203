"""Tells one backward pass from the next. A pass includes those that reentrant checkpointing nests inside it."""

import threading

import torch
from torch import Tensor

_running_task = torch._C._current_graph_task_id
_running_node = torch._C._current_autograd_node
_queue_callback = torch.autograd.Variable._execution_engine.queue_callback

_NO_TASK = -1


class Pass:
    """One call of `backward()`."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.task = _NO_TASK
        self.stepped: set[Tensor] = set()

    def follow_running_task(self) -> None:
        """Stays open until autograd's present task ends."""
        self.task = _running_task()
        if self.task != _NO_TASK:
            _queue_callback(_End(self))

    def is_open(self) -> bool:
        return self.task != _NO_TASK

    def is_running(self) -> bool:
        """A device's hooks run on another thread than the CPU's, and a nested pass is another task."""
        return self.is_open() and (self.task == _running_task() or self.thread == threading.get_ident())


class _End:
    """Autograd calls this when a task succeeds, and drops it when the task is over in any way."""

    def __init__(self, backward: Pass) -> None:
        self._pass = backward

    def __call__(self) -> None:
        if _running_node() is None:  # a nested task ends inside a node of the outer one
            self._pass.task = _NO_TASK

    def __del__(self) -> None:
        if self._pass.is_open():
            self._pass.follow_running_task()  # the outer one, if there is one
