"""How a step's speed grows from one thread to all of them."""

import functools
from collections.abc import Mapping

import torch

from ... import Adafactor
from .. import timing
from ..case import Case, Effort
from ..contestants import FLOAT32, OURS, Contestant, Step, ours, require_kernel, torch_fused
from ..race import timings
from ..results import Result
from ..shapes import GPT2_SMALL, shrunk
from ..workload import Workload


def thread_counts(most: int) -> list[int]:
    """All of the threads, and then each power of two below that."""
    return [most, *(2**power for power in reversed(range((most - 1).bit_length())))]


def _on_threads(count: int, clock: timing.Clock, step: Step) -> float:
    torch.set_num_threads(count)
    return clock(step)


def _measure(contestants: Mapping[str, Contestant], result: Result, effort: Effort) -> None:
    workload, clock = Workload(shrunk(GPT2_SMALL, effort.shrink)), timing.Clock("cpu")
    steps = {name: contestant.prepare(workload) for name, contestant in contestants.items()}
    estimates = [clock.warm_up(step) for step in steps.values()]
    timers, moved = {}, {}
    for name, step in steps.items():
        for count in thread_counts(result.threads):
            label = name if count == result.threads else f"{name}, {count} of {result.threads} threads"
            timers[label] = functools.partial(_on_threads, count, clock, step)
            moved[label] = contestants[name].traffic * result.elements
    rounds = effort.rounds or timing.usual_rounds(estimates[0])
    result.timings = timings(timing.interleave(timers, dict.fromkeys(timers, rounds)), moved)


def _adafactor(workload: Workload) -> Step:
    optimizer = Adafactor(workload.params(FLOAT32), lr=1e-4)
    require_kernel(optimizer)
    return optimizer.step


def _case(name: str, what: str, *contestants: Contestant) -> Case:
    measure = functools.partial(_measure, {contestant.name: contestant for contestant in contestants})
    return Case(name, f"GPT-2 small, {what}, from one thread to all", GPT2_SMALL, measure=measure, seconds=10)


CASES = [
    _case("scaling", "fp32", ours(), torch_fused()),
    _case("scaling-int8", "8-bit moments", ours(FLOAT32._replace(moment=torch.int8))),
    _case("scaling-adafactor", "Adafactor", Contestant(OURS, _adafactor, traffic=0)),
]
