"""Rules that are written in Python: beside the built-in kernel, and beside the same function in torch."""

import functools
import importlib
import itertools
import os
import tempfile
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from ... import AdamW, Lamb, Lars, Optimizer, RMSpropTF, Slot
from .. import timing
from ..case import Bar, Case, Effort
from ..contestants import FLOAT32, FUSED, OURS, Contestant, Step, require_kernel
from ..race import race, timings
from ..results import Result, Verdict
from ..shapes import GPT2_BLOCK, shrunk
from ..workload import Workload

_BLOCKS = GPT2_BLOCK * 4
_BUILT_IN, _EAGER, _COMPILED, _TIMM = "goptim AdamW", "eager torch", "torch.compile", "timm"
_HYPER: dict[str, Any] = {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
_FIRST_STEP_ROUNDS, _MOST_EXTRA_MS = 7, 50

Build = Callable[[list[Tensor]], torch.optim.Optimizer]


class _WrittenAdamW(Optimizer):
    slots = MappingProxyType({"m": Slot(), "v": Slot(squared=True)})

    @staticmethod
    def update(weight: Tensor, grad: Tensor, state: dict[str, Tensor], group: Mapping[str, Any], step: Any) -> Any:
        beta1, beta2 = group["betas"]
        state["m"] = beta1 * state["m"] + (1 - beta1) * grad
        state["v"] = beta2 * state["v"] + (1 - beta2) * grad * grad
        direction = state["m"] / (1 - beta1**step) / ((state["v"] / (1 - beta2**step)).sqrt() + group["eps"])
        return weight * (1 - group["lr"] * group["weight_decay"]) - group["lr"] * direction


def _written(**options: Any) -> Build:
    return lambda params: _WrittenAdamW(params, dict(_HYPER), **options)


def _rate(step: int) -> float:
    return float(_HYPER["lr"]) * (1 + 1 / step)


def _scheduled(name: str, build: Build, traffic: int = 28) -> Contestant:
    def prepare(workload: Workload) -> Step:
        optimizer, steps = build(workload.params(FLOAT32)), itertools.count(1)
        if name in (OURS, _BUILT_IN):
            require_kernel(optimizer)

        def step() -> None:
            optimizer.param_groups[0]["lr"] = _rate(next(steps))
            optimizer.step()

        return step

    return Contestant(name, prepare, traffic, optional=name == _TIMM)


def _in_place(weight: Tensor, grad: Tensor, m: Tensor, v: Tensor, lr: float | Tensor, step: int | Tensor) -> None:
    state = {"m": m, "v": v}
    weight.copy_(_WrittenAdamW.update(weight, grad, state, _HYPER | {"lr": lr}, step))
    m.copy_(state["m"])
    v.copy_(state["v"])


def _by_torch(name: str, workload: Workload) -> Step:
    """The compiler gets flat tensors of any length, and the changing numbers as tensors, so it compiles once."""
    function = torch.compile(_in_place, dynamic=True, fullgraph=True) if name == _COMPILED else _in_place
    pairs = zip(workload.params(FLOAT32), workload.moments(torch.float32), strict=True)
    listed: list[Any] = [(param, param.grad, *moments) for param, moments in pairs]
    flat = [[tensor.view(-1).detach() for tensor in tensors] for tensors in listed]
    flat.sort(key=lambda tensors: -len(tensors[0]))  # the first length that it meets decides whether it uses threads
    steps = itertools.count(1)

    def step() -> None:
        count = next(steps)
        numbers: Any = (_rate(count), count)
        if name == _COMPILED:
            numbers = [torch.tensor(float(number)) for number in numbers]
        for weight, grad, m, v in flat:
            function(weight, grad, m, v, *numbers)

    return step


def _beside_compiled(result: Result, effort: Effort) -> None:
    def compiled(workload: Workload) -> Step:
        step = _by_torch(_COMPILED, workload)
        result.notes.append(
            f"{_COMPILED} took {timing.Clock('cpu')(step):.0f} s for its first step, with an empty cache"
        )
        return step

    contestants = _scheduled(OURS, _written()), Contestant(_COMPILED, compiled, 28, optional=True)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        race(Case(result.case, result.title, shrunk(_BLOCKS, effort.shrink), contestants, rounds=effort.rounds), result)


def _first_steps(result: Result, effort: Effort) -> None:
    """Each round makes new optimizers. The first round is also the process's first recording."""
    params, clock = Workload(shrunk(_BLOCKS, effort.shrink)).params(FLOAT32), timing.Clock("cpu")
    builds: dict[str, Build] = {OURS: _written(), _BUILT_IN: functools.partial(AdamW, **_HYPER)}
    builds[_BUILT_IN](params).step()

    def first_step(build: Build) -> float:
        optimizer = build(params)
        seconds = clock(optimizer.step)
        optimizer.state.clear()
        return seconds

    timers = {name: functools.partial(first_step, build) for name, build in builds.items()}
    times = timing.interleave(timers, dict.fromkeys(timers, effort.rounds or _FIRST_STEP_ROUNDS))
    result.timings = timings(times, {})
    extra = 1e3 * (times[OURS][0] - times[_BUILT_IN][0])
    result.notes.append(f"in the first round, the written rule took {extra:+.0f} ms beside the built-in one")
    result.verdicts.append(Verdict(f"under {_MOST_EXTRA_MS} ms more", f"{extra:+.0f} ms", extra < _MOST_EXTRA_MS))


def _built_in(traffic: int = 28, **options: Any) -> Contestant:
    return _scheduled(_BUILT_IN, functools.partial(AdamW, **_HYPER, **options), traffic)


def _timms(ours: type[Optimizer], ratio: float, traffic: int, **keywords: Any) -> Case:
    def theirs(params: list[Tensor]) -> Any:
        return getattr(importlib.import_module("timm.optim"), ours.__name__)(params, **keywords)

    build: Build = functools.partial(ours, **keywords)
    contestants = _scheduled(OURS, build, traffic), _built_in(), _scheduled(_TIMM, theirs, traffic)
    title = ", ".join(["Four GPT-2 blocks", ours.__name__, *(f"{key}={value}" for key, value in keywords.items())])
    return Case(f"rule-{ours.__name__.lower()}", title, _BLOCKS, contestants, [Bar(ratio, (_BUILT_IN,))], footprint=50)


_TITLE = "Four GPT-2 blocks, AdamW written in Python"

CASES = [
    Case(
        "written",
        _TITLE,
        _BLOCKS,
        (_scheduled(OURS, _written()), _built_in(), Contestant(_EAGER, functools.partial(_by_torch, _EAGER), 28)),
        [Bar(0.7, (_BUILT_IN,))],
        footprint=40,
    ),
    Case(
        "written-int8",
        f"{_TITLE}, 8-bit moments",
        _BLOCKS,
        (_scheduled(OURS, _written(state_dtype=torch.int8), 16), _built_in(16, state_dtype=torch.int8)),
        [Bar(0.55, (_BUILT_IN,))],
    ),
    Case(
        "written-small",
        "300 tensors of 1,024, AdamW written in Python",
        ((1024,),) * 300,
        (
            _scheduled(OURS, _written()),
            _built_in(),
            _scheduled(FUSED, functools.partial(torch.optim.AdamW, **_HYPER, fused=True)),
        ),
        [Bar(1, (FUSED,))],
    ),
    Case("written-first", f"{_TITLE}, the first step", _BLOCKS, measure=_first_steps, own_process=True, seconds=10),
    Case(
        "written-compiled", f"{_TITLE}, and compiled", _BLOCKS, measure=_beside_compiled, own_process=True, seconds=40
    ),
    _timms(Lamb, 0.4, 48),
    _timms(Lars, 0.7, 28, momentum=0.9, weight_decay=1e-4),
    _timms(RMSpropTF, 0.7, 28, momentum=0.9),
]
