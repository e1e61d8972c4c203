"""Times steps against one another, so that whatever else the machine does falls on all alike."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping

import torch

Rounds = dict[int, float]
"""Seconds, by round."""

_SECONDS_PER_CONTESTANT = 1.2
_FEWEST_ROUNDS, _MOST_ROUNDS = 11, 1001
_FEWEST_SLOW_ROUNDS = 3
_SLOW = 4  # a contestant that takes this many times as long as the first sits most rounds out
_SHORT_STEP = 0.02  # seconds: a quicker one never does, since it alone would then start from cold caches
_LONG_STEP = 0.5  # seconds


class Clock:
    """Times a step straight after a torch operator, as in training: torch's threads are still spinning."""

    def __init__(self, device: str) -> None:
        self._activations = torch.zeros(1 << 17)
        self._wait: Callable[[], None] = torch.get_device_module(device).synchronize

    def __call__(self, step: Callable[[], object]) -> float:
        self._activations.add_(1)
        self._wait()
        start = time.perf_counter()
        step()
        self._wait()
        return time.perf_counter() - start

    def warm_up(self, step: Callable[[], object]) -> float:
        """Returns a rough time. The first call may compile or allocate, so it does not count."""
        self(step)
        seconds = self(step)
        return seconds if seconds > _LONG_STEP else min(seconds, self(step), self(step))


def usual_rounds(seconds: float) -> int:
    return min(max(round(_SECONDS_PER_CONTESTANT / seconds), _FEWEST_ROUNDS), _MOST_ROUNDS)


def share_rounds(estimates: Mapping[str, float], rounds: int | None) -> dict[str, int]:
    """How many rounds each contestant runs. The first runs them all."""
    first = next(iter(estimates.values()))
    total = rounds or usual_rounds(first)
    slow = max(_SLOW * first, _SHORT_STEP)
    return {
        name: total if seconds < slow else min(total, max(_FEWEST_SLOW_ROUNDS, round(total * first / seconds)))
        for name, seconds in estimates.items()
    }


def interleave(timers: Mapping[str, Callable[[], float]], shares: Mapping[str, int]) -> dict[str, Rounds]:
    """Calls each timer in its share of the rounds, evenly spread, in an order that rotates and reverses."""
    names, total = list(timers), max(shares.values())
    times: dict[str, Rounds] = {name: {} for name in names}
    gc.disable()
    try:
        for index in range(total):
            lap, start = divmod(index, len(names))
            order = names[start:] + names[:start]
            # Under rotation alone, each would always inherit the caches of the same neighbour.
            for name in reversed(order) if lap % 2 else order:
                if index * shares[name] % total < shares[name]:
                    times[name][index] = timers[name]()
    finally:
        gc.enable()
    return times


def paired_ratio(theirs: Rounds, ours: Rounds) -> float:
    """How many times as fast ours is: the median of the ratios within each round."""
    return statistics.median(_ratios(theirs, ours))


def paired_spread(theirs: Rounds, ours: Rounds) -> tuple[float, float]:
    """The range of the middle half of those ratios."""
    ratios = sorted(_ratios(theirs, ours))
    quarter = len(ratios) // 4
    return ratios[quarter], ratios[-1 - quarter]


def _ratios(theirs: Rounds, ours: Rounds) -> list[float]:
    return [seconds / ours[index] for index, seconds in theirs.items()]
