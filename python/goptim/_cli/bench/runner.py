"""Runs one case."""

import dataclasses
import functools
import gc
import statistics

import torch

from ..._runtime import library as _library
from ..._runtime import metal as _metal
from ..process import in_new_process, supported_isas
from . import memory, timing
from .cases import CASES, Bar, Case
from .contestants import OURS, Step
from .results import Result, Timing, Verdict
from .shapes import elements, shrunk


def run(name: str, rounds: int | None, shrink: int) -> Result:
    gc.collect()  # an optimizer is a cycle, which holds the last case's tensors
    case = dataclasses.replace(CASES[name], shapes=shrunk(CASES[name].shapes, shrink))
    threads = torch.get_num_threads()
    result = Result(name, case.title, elements(case.shapes), case.threads or threads, case.isa or _library.isa())
    result.skipped = _obstacle(case)
    if result.skipped:
        return result
    if result.isa != _library.isa():
        return in_new_process(functools.partial(run, name, rounds, shrink), result.isa)
    if case.measure_memory:
        result.megabytes, verdict = in_new_process(functools.partial(case.measure_memory, case.shapes))
        result.verdicts.append(verdict)
        return result
    torch.set_num_threads(result.threads)
    try:
        _race(case, rounds, result)
    finally:
        torch.set_num_threads(threads)
    return result


def _obstacle(case: Case) -> str | None:
    if case.device == "mps" and not _metal.available():
        return "Metal failed its self-check" if torch.backends.mps.is_available() else "there is no mps device"
    if case.isa not in (None, _library.isa()) and case.isa not in supported_isas():
        return f"this CPU lacks {case.isa}"
    if case.measure_memory and not memory.MEASURABLE:
        return "memory is measured only on Linux"
    needed, available = case.footprint * elements(case.shapes), memory.available_bytes()
    if needed > available:
        return f"it needs {needed / 1e9:.1f} GB of memory, and {available / 1e9:.1f} GB is available"
    return None


def _race(case: Case, rounds: int | None, result: Result) -> None:
    workload, clock = case.workload(case.shapes, case.layout, case.device), timing.Clock(case.device)
    steps: dict[str, Step] = {}
    estimates: dict[str, float] = {}
    for contestant in case.contestants:
        try:
            step = contestant.prepare(workload)
            estimates[contestant.name], steps[contestant.name] = clock.warm_up(step), step
        except Exception as error:
            if not contestant.optional:
                raise
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            result.notes.append(f"{contestant.name} did not run: {reason}")

    timers = {name: functools.partial(clock, step) for name, step in steps.items()}
    times = timing.interleave(timers, timing.share_rounds(estimates, rounds))
    ratios = {name: timing.paired_ratio(theirs, times[OURS]) for name, theirs in times.items()}
    for name, _, traffic, _ in case.contestants:
        if name in times:
            seconds = statistics.median(times[name].values())
            speed = traffic * result.elements / seconds / 1e9
            result.timings.append(Timing(name, len(times[name]), 1e3 * seconds, speed, ratios[name]))
    result.verdicts = [judge(bar, ratios) for bar in case.bars]


def judge(bar: Bar, ratios: dict[str, float]) -> Verdict:
    rival = min((name for name in bar.rivals if name in ratios), key=ratios.__getitem__, default=None)
    if rival is None:
        return Verdict(f"{bar.ratio:g}x", "no peer ran", None)
    return Verdict(f"{bar.ratio:g}x {rival}", f"{ratios[rival]:.2f}x", ratios[rival] >= bar.ratio)
