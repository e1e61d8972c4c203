"""Whole iterations of unedited programs, with and without `python -m goptim run`."""

import contextlib
import functools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from ..._patch.clipping import clip_grad_norm_
from .. import paced, timing
from ..case import Bar, Case, Effort
from ..contestants import FLOAT32, OURS, TORCH, Contestant, Step
from ..memory import MEASURABLE
from ..race import judge, timings
from ..results import Result, Verdict
from ..shapes import CARTPOLE, DISTILGPT2, GPT2_SMALL, PINN, RESNET18, RESNET50, T5_SMALL, Shapes
from ..workload import Workload

_KERNELS, _REUSE, _FLOOR = "goptim, kernels only", "torch, memory reused", "no optimizer, memory reused"
_REUSE_ONLY = (
    "-c",
    "import goptim, runpy, sys; goptim.reuse_memory(); del sys.argv[0]; runpy.run_path(sys.argv[0], {}, '__main__')",
)
_LAUNCHERS = {
    OURS: paced.RUN,
    TORCH: (),
    _KERNELS: (*paced.RUN, "--no-reuse-memory"),
    _REUSE: _REUSE_ONLY,
    _FLOOR: _REUSE_ONLY,
}
_PAIR = (OURS, TORCH)
_WARM_UPS = 2  # the first makes the optimizer's state
_MOST_DRIFT = 0.01  # of the distance that the weights moved

Judge = Callable[[Mapping[str, paced.Paced]], Verdict]


class Program(NamedTuple):
    name: str  # in programs/train.py
    rounds: int
    contestants: Sequence[str] = tuple(_LAUNCHERS)
    bar: float | None = None
    memory_bars: Sequence[Judge] = ()
    warm_ups: int = _WARM_UPS
    most_drift: float = _MOST_DRIFT


def _fewer_faults(runs: Mapping[str, paced.Paced]) -> Verdict:
    ours, theirs = (statistics.median(runs[name].faults[_WARM_UPS:]) for name in _PAIR)
    return Verdict("95% fewer page faults", f"{ours:,.0f} against {theirs:,.0f}", ours <= 0.05 * theirs)


def _peak_rises_under(share: float) -> Judge:
    def verdict(runs: Mapping[str, paced.Paced]) -> Verdict:
        rise = runs[OURS].peaks[-1] / runs[TORCH].peaks[-1] - 1
        return Verdict(f"peak memory rises under {share:.0%}", f"{rise:+.1%}", rise < share)

    return verdict


def _stays_flat(runs: Mapping[str, paced.Paced]) -> Verdict:
    peaks = runs[OURS].peaks
    rise = peaks[-1] / peaks[len(peaks) // 10] - 1
    return Verdict("peak memory rises under 1% after the first tenth", f"{rise:+.1%}", rise < 0.01)


def _measure(program: Program, result: Result, effort: Effort) -> None:
    rounds = effort.rounds or program.rounds
    arguments = [
        program.name,
        str(program.warm_ups + rounds),
        f"--threads={result.threads}",
        f"--shrink={effort.shrink}",
    ]
    with contextlib.ExitStack() as stack:
        runs = {
            name: stack.enter_context(paced.started(_LAUNCHERS[name], arguments + ["--floor"] * (name == _FLOOR)))
            for name in program.contestants
        }
        for run in runs.values():
            run.wait_until_ready()
        timing.interleave(runs, dict.fromkeys(runs, program.warm_ups))
        result.timings = timings(timing.interleave(runs, dict.fromkeys(runs, rounds)), {})
        endings = {name: run.finish() for name, run in runs.items()}

    if program.bar:
        ratios = {row.contestant: row.ratio for row in result.timings}
        result.verdicts.append(judge(Bar(program.bar, (TORCH,)), ratios))
    moves, errors = endings[OURS]
    if moves and TORCH in endings:
        drift = math.dist(moves, endings[TORCH][0]) / math.hypot(*moves)
        measured = f"apart by {drift:.1e} of the distance moved"
        result.verdicts.append(Verdict("ends on torch's weights", measured, drift < program.most_drift))
        result.notes.append(f"goptim's weights and torch's end {measured}")
    result.notes += [line.removeprefix("goptim: ") for line in errors.splitlines() if line.startswith("goptim: ")]
    if MEASURABLE:
        result.megabytes = {f"peak of {name}": run.peaks[-1] / 1e6 for name, run in runs.items()}
        result.verdicts += [memory_bar(runs) for memory_bar in program.memory_bars]
        faults = (f"{statistics.median(run.faults[program.warm_ups :]):,.0f} ({name})" for name, run in runs.items())
        result.notes.append(f"page faults in an iteration: {'; '.join(faults)}")


def _case(
    program: Program, title: str, shapes: Shapes, seconds: float, *requires: str, threads: int | None = None
) -> Case:
    return Case(
        f"run-{program.name}",
        title,
        shapes,
        measure=functools.partial(_measure, program),
        requires=requires,
        threads=threads,
        footprint=24 * len(program.contestants),
        seconds=seconds,
    )


def _clipping(name: str, what: str, first_limit: float, bar: float) -> Case:
    limit = 0.0  # one for both contestants, since they clip the same gradients

    def prepare(clip: Callable[..., torch.Tensor], workload: Workload) -> Step:
        nonlocal limit
        params = workload.params(FLOAT32)
        limit = first_limit * float(clip(params, math.inf))

        def step() -> None:
            nonlocal limit
            limit *= 0.999  # so that gradients which were clipped once are clipped again
            clip(params, limit)

        return step

    traffic = torch.float32.itemsize * (3 if first_limit <= 1 else 1)
    functions = {OURS: clip_grad_norm_, TORCH: torch.nn.utils.clip_grad_norm_}
    contestants = [Contestant(who, functools.partial(prepare, clip), traffic) for who, clip in functions.items()]
    return Case(name, f"GPT-2 small, clip_grad_norm_ {what}", GPT2_SMALL, contestants, [Bar(bar, (TORCH,))])


_USUAL = (_peak_rises_under(0.1),)
_LOOSE = (_peak_rises_under(0.2),)
_NO_FLOOR = (OURS, TORCH, _KERNELS, _REUSE)  # Trainer always steps

CASES = [
    _clipping("clip-alone", "when it clips", 1, bar=1),
    _clipping("clip-idle", "when it does not clip", 1e6, bar=2),
    _case(
        Program("fused", 11, bar=1.3, memory_bars=(_fewer_faults, *_USUAL)),
        "distilgpt2's iteration, 128 tokens, clipping, AdamW(fused=True)",
        DISTILGPT2,
        55,
        "transformers",
    ),
    _case(
        Program("default", 7, bar=2, memory_bars=_USUAL),
        "distilgpt2's iteration, 128 tokens, clipping, torch's default AdamW",
        DISTILGPT2,
        55,
        "transformers",
    ),
    _case(
        Program("ppo", 15, bar=1.35),
        "Stable-Baselines3's PPO update on CartPole, one thread",
        CARTPOLE,
        35,
        "stable_baselines3",
        threads=1,
    ),
    _case(
        Program("lora", 9, _NO_FLOOR, memory_bars=_USUAL),
        "Trainer's iteration, LoRA on distilgpt2, 128 tokens",
        DISTILGPT2,
        40,
        "transformers",
        "accelerate",
        "peft",
    ),
    _case(
        Program("timm", 7, memory_bars=_USUAL),
        "timm's ResNet-50 with Nesterov SGD, 8 images of 96 x 96",
        RESNET50,
        35,
        "timm",
    ),
    _case(Program("lamb", 11, _PAIR), "timm's ResNet-18 with its LAMB, 8 images of 96 x 96", RESNET18, 20, "timm"),
    _case(
        Program("t5", 7, _PAIR, most_drift=0.03),  # torch itself ends 0.014 apart on one thread and on two
        "Trainer's iteration, t5-small with its Adafactor, 128 tokens",
        T5_SMALL,
        45,
        "transformers",
        "accelerate",
    ),
    _case(Program("pinn", 9, _PAIR, warm_ups=6), "20 iterations of LBFGS on a PINN, its history full", PINN, 20),
    _case(Program("sparse", 101), "The word vectors' iteration, SparseAdam", ((500_000, 64), (4000, 64)), 20),
    _case(
        Program("lengths", 8, _PAIR, memory_bars=_USUAL),
        "distilgpt2's iteration, 32 to 256 tokens",
        DISTILGPT2,
        25,
        "transformers",
    ),
    _case(
        Program("workers", 10, _PAIR, memory_bars=_LOOSE),
        "A dense embedding table, with forked DataLoader workers",
        ((1_000_000, 64),),
        12,
    ),
    _case(
        Program("recommender", 15, memory_bars=_USUAL),
        "A recommender's iteration, dense embeddings, 256 ratings, torch's default Adam",
        ((400_000, 64), (100_000, 64)),
        35,
    ),
    _case(Program("tensor", 20, _PAIR, memory_bars=_LOOSE), "One tensor made and freed in a loop", ((37_500_000,),), 8),
    _case(
        Program("flat", 1000, (OURS,), memory_bars=(_stays_flat,)),
        "1,000 iterations of a small transformer, 16 to 96 tokens",
        ((4000, 128), (4000, 128), (1536, 128)),
        20,
    ),
]
