"""Clears new state on the threads that will step it, since a page is placed near the core that first writes it."""

import itertools
from collections import defaultdict

from torch import Tensor

from .._runtime import library
from .._runtime.tensors import Clear, as_real, local, zeroed


class FirstTouch:
    def __init__(self) -> None:
        # A list for each slot, in the order of the rows, so that the threads share it out as they do the weights.
        self._slots: defaultdict[int, list[Tensor]] = defaultdict(list)

    def for_row(self) -> Clear:
        """It only notes the tensors on the CPU. Nothing may read them until `clear` is called."""
        slots = itertools.count()

        def note(fresh: Tensor) -> Tensor:
            if not fresh.is_cpu:
                return zeroed(fresh)
            self._slots[next(slots)].append(as_real(local(fresh)))
            return fresh

        return note

    def clear(self) -> None:
        for tensors in self._slots.values():
            library.zero(tensors)
