"""Times a case's contestants, and judges goptim by its bars."""

import functools
import statistics
from collections.abc import Mapping

from . import timing
from .case import Bar, Case
from .contestants import OURS, Step
from .results import Result, Timing, Verdict


def race(case: Case, result: Result) -> None:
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
    times = timing.interleave(timers, timing.share_rounds(estimates, case.rounds))
    traffic = {contestant.name: contestant.traffic for contestant in case.contestants}
    result.timings = timings(times, {name: traffic[name] * result.elements for name in times})
    ratios = {row.contestant: row.ratio for row in result.timings}
    for bar in case.bars:
        scales = {name: traffic[OURS] / traffic[name] if bar.per_byte else 1 for name in ratios}
        result.verdicts.append(judge(bar, {name: ratio * scales[name] for name, ratio in ratios.items()}))


def timings(times: Mapping[str, timing.Rounds], bytes_moved: Mapping[str, int]) -> list[Timing]:
    """A row for each contestant. One that `bytes_moved` leaves out has no rate."""
    rows = []
    for name, rounds in times.items():
        seconds = statistics.median(rounds.values())
        row = Timing(
            contestant=name,
            rounds=len(rounds),
            ms=1e3 * seconds,
            gb_per_s=bytes_moved.get(name, 0) / seconds / 1e9,
            ratio=timing.paired_ratio(rounds, times[OURS]),
            spread=timing.paired_spread(rounds, times[OURS]),
        )
        rows.append(row)
    return rows


def judge(bar: Bar, ratios: Mapping[str, float]) -> Verdict:
    rival = min((name for name in bar.rivals if name in ratios), key=ratios.__getitem__, default=None)
    if rival is None:
        return Verdict(f"{bar.ratio:g}x", "no peer ran", None)
    against = f"the byte rate of {rival}" if bar.per_byte else rival
    return Verdict(f"{bar.ratio:g}x {against}", f"{ratios[rival]:.2f}x", ratios[rival] >= bar.ratio)
