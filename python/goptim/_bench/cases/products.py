"""Whole iterations in 16 bits under `run`, beside the same in float32, and what the gate costs a float32 program."""

import argparse
import contextlib
import functools
import gc
import time
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from ..._patch import products
from ..._patch.handle import patch
from .. import paced, timing
from ..case import Bar, Case, Effort
from ..contestants import OURS, TORCH
from ..memory import MEASURABLE
from ..programs import train
from ..race import judge, timings
from ..results import Result, Verdict
from ..shapes import CARTPOLE

_FLOAT32, _NO_GATE = "goptim, float32", "goptim, no gate"
_WARM_UPS = 2  # the first makes the optimizer's state
_TORCH_SECONDS = 10  # in all, since one of its iterations can take longer than that
_PPO_SHRINK = 16  # short updates, so that the machine changes little within a pair


class Program(NamedTuple):
    name: str  # in programs/train.py
    rounds: int
    bar: float
    memory_bar: float | None = None
    with_torch: bool = True


def _against_float32(program: Program, result: Result, effort: Effort) -> None:
    rounds = effort.rounds or program.rounds
    arguments = [program.name, str(_WARM_UPS + rounds), f"--threads={result.threads}", f"--shrink={effort.shrink}"]
    lines = {OURS: (paced.RUN, arguments), _FLOAT32: (paced.RUN, [*arguments, "--float32"]), TORCH: ((), arguments)}
    shares = dict.fromkeys([OURS, _FLOAT32, *[TORCH] * program.with_torch], rounds)
    with contextlib.ExitStack() as stack:
        runs = {name: stack.enter_context(paced.started(*lines[name])) for name in shares}
        for run in runs.values():
            run.wait_until_ready()
        timing.interleave({name: runs[name] for name in (OURS, _FLOAT32)}, {OURS: _WARM_UPS, _FLOAT32: _WARM_UPS})
        if program.with_torch:
            shares[TORCH] = min(max(int(_TORCH_SECONDS / runs[TORCH]()), 1), rounds)
        result.timings = timings(timing.interleave(runs, shares), {})

    result.verdicts.append(judge(Bar(program.bar, (_FLOAT32,)), {row.contestant: row.ratio for row in result.timings}))
    if MEASURABLE:
        result.megabytes = {f"peak of {name}": run.peaks[-1] / 1e6 for name, run in runs.items()}
        share, most = runs[OURS].peaks[-1] / runs[_FLOAT32].peaks[-1], program.memory_bar
        if most:
            result.verdicts.append(Verdict(f"under {most:.0%} of float32's peak", f"{share:.0%}", share < most))


class _Alternating(train.Pace):
    """Opens the gate for every other iteration of one process, since two processes differ by more than it costs."""

    def __init__(self) -> None:
        self.times: dict[str, timing.Rounds] = {OURS: {}, _NO_GATE: {}}
        self._laps = -_WARM_UPS
        self._start = 0.0

    def begin(self, params: Iterable[Tensor] = ()) -> None:
        gc.disable()

    def lap(self) -> None:
        if self._laps >= 0:
            self.times[self._contestant()][self._laps // 2] = time.perf_counter() - self._start
        self._laps += 1
        close = products.install()
        if self._contestant() == _NO_GATE:
            close()
        self._start = time.perf_counter()

    def _contestant(self) -> str:
        return (OURS, _NO_GATE, _NO_GATE, OURS)[self._laps % 4]


def _cost_of_the_gate(result: Result, effort: Effort) -> None:
    iterations, pace = _WARM_UPS + 2 * (effort.rounds or 150), _Alternating()
    with patch():
        train.ppo(argparse.Namespace(iterations=iterations, shrink=_PPO_SHRINK * effort.shrink, floor=False), pace)
    result.timings = timings(pace.times, {})
    cost = 1 / result.timings[1].ratio - 1
    result.verdicts.append(Verdict("slows by under 2%", f"{cost:+.1%}", cost < 0.02))


def _case(program: Program, title: str, weights: int, package: str) -> Case:
    measure = functools.partial(_against_float32, program)
    return Case(
        f"run-{program.name}", title, ((weights,),), measure=measure, requires=(package,), footprint=50, seconds=60
    )


CASES = [
    _case(
        Program("smollm2", 9, 0.85, 0.7), "SmolLM2-135M's iteration in bf16, 128 tokens", 134_515_008, "transformers"
    ),
    _case(
        Program("autocast", 15, 0.75), "ResNet-18's iteration under autocast, 8 images of 96 x 96", 11_689_512, "timm"
    ),
    _case(
        Program("vit", 11, 0.75, with_torch=False),  # whose loops would take minutes
        "ViT-Small's iteration in fp16, 2 images of 224 x 224",
        22_050_664,
        "timm",
    ),
    Case(
        "gate",
        "PPO's update in float32 under patch, with and without the gate, one thread",
        CARTPOLE,
        measure=_cost_of_the_gate,
        requires=("stable_baselines3",),
        threads=1,
        own_process=True,
        seconds=20,
    ),
]
