"""Torch's own optimizers with and without `patch`, on the shapes and layouts that might make it the slower."""

import functools
import inspect
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import random
from ..._cli.optimizers import OPTIMIZERS, rule_of
from ..._patch import findings, guests, worthwhile
from ..._patch.handle import patch
from .. import timing
from ..case import Case, Effort
from ..contestants import OURS, require_kernel
from ..race import timings
from ..results import Result, Verdict
from ..shapes import Shape, shrunk

_BAR = 0.9
_ROUNDS = 5
_BURST_SECONDS, _LONGEST_BURST = 0.01, 25
_SQUARE, _FILTERS = (1024, 1024), (256, 256, 3, 3)


def _transposed(values: Tensor) -> Tensor:
    return values.mT.contiguous().mT


def _channels_last(values: Tensor) -> Tensor:
    return values.contiguous(memory_format=torch.channels_last)


class Trial(NamedTuple):
    """The weights of one optimizer."""

    label: str
    shape: Shape
    dtype: torch.dtype = torch.float32
    arrange: Callable[[Tensor], Tensor] = torch.clone
    copies: int = 1
    lookups: int = 0  # unless 0, the gradient is sparse
    fusable: bool = True  # torch's fused kernels misread other layouts

    def params(self, shrink: int) -> list[Tensor]:
        (shape,) = shrunk((self.shape,), shrink)
        params: list[Tensor] = []
        for seed in range(self.copies):
            weight = torch.nn.Parameter(self.arrange(self._normal(shape, 2 * seed)))
            weight.grad = self._grad(weight, 2 * seed + 1)
            params.append(weight)
        return params

    def _normal(self, shape: Sequence[int], seed: int) -> Tensor:
        return random.normal(shape, seed=seed, dtype=torch.float32, device="cpu").to(self.dtype)

    def _grad(self, weight: Tensor, seed: int) -> Tensor:
        if not self.lookups:  # laid out as autograd would
            return torch.empty_like(weight).copy_(self._normal(weight.shape, seed))
        rows = torch.randint(len(weight), (1, self.lookups), generator=torch.Generator().manual_seed(seed))
        values = self._normal((self.lookups, *weight.shape[1:]), seed)
        return torch.sparse_coo_tensor(rows, values, weight.shape, check_invariants=True)


def _of_shapes(*shapes: Shape) -> list[Trial]:
    return [Trial("x".join(map(str, shape)), shape) for shape in shapes]


_LAYOUTS = [
    Trial("transposed", _SQUARE, arrange=_transposed),
    Trial("channels_last", _FILTERS, arrange=_channels_last),
    Trial("every other column", _SQUARE, arrange=lambda values: values[:, ::2], fusable=False),
    Trial("3 of 8 columns", (1 << 17, 8), arrange=lambda values: values[:, :3], fusable=False),
    Trial("float64", _SQUARE, torch.float64),
    Trial("100 of 64x64", (64, 64), copies=100),
    *_of_shapes((8,), (30_000,), _SQUARE),
]
_DTYPES = [
    Trial("bfloat16", _SQUARE, torch.bfloat16),
    Trial("float16", _SQUARE, torch.float16),
    Trial("complex64", (512, 1024), torch.complex64, fusable=False),
]
_STACKS = _of_shapes(
    *((1024, 1024, 1), (1024, 1024, 1, 1), (1024, 1, 1024), (512, 512, 3, 3), (512, 512, 3), (512, 512, 1, 3)),
    *((64, 64, 16, 16), (1 << 20,), (1 << 20, 1), (1, 1 << 20), (1 << 19, 2), (2, 1 << 19), (1 << 17, 8)),
    *((1 << 16, 16), (1 << 15, 31), (1 << 14, 63)),
)
_MATRICES = [*_of_shapes((4, 4), (64, 64), (1, 4096), (4096, 3)), Trial("transposed", (64, 128), arrange=_transposed)]
_LOOKUPS = [
    Trial(f"{lookups} rows of {width}", (50_000, width), lookups=lookups)
    for width in (1, 16, 128)
    for lookups in (8, 300, 4096, 32_768)
]


class Entry(NamedTuple):
    rule: str
    keywords: Mapping[str, Any]
    trial: Trial

    def __str__(self) -> str:
        return f"{' '.join([self.rule, *self.keywords])}, {self.trial.label}"


def _element_wise() -> Iterator[Entry]:
    rules: list[tuple[str, dict[str, Any]]] = [
        (name, {})
        for name, ours in OPTIMIZERS.items()
        if hasattr(torch.optim, name) and not ours._family.dense_error and rule_of(ours, {}).element_wise
    ]
    for name, keywords in [*rules, ("SGD", {"momentum": 0.9})]:
        fuses = "fused" in inspect.signature(getattr(torch.optim, name)).parameters
        for trial in [*_LAYOUTS, *_DTYPES]:
            yield Entry(name, keywords, trial)
            if fuses and trial.fusable:
                yield Entry(name, keywords | {"fused": True}, trial)


def _burst(clock: timing.Clock, optimizer: torch.optim.Optimizer, length: int) -> float:
    for _ in range(length):  # patching empties Python's caches of methods, and the CPU's of the tensors
        clock(optimizer.step)
    return statistics.median(clock(optimizer.step) for _ in range(length))


def _race(entry: Entry, effort: Effort) -> dict[str, timing.Rounds]:
    """One optimizer takes both sides, so that they meet the same memory."""
    optimizer = getattr(torch.optim, entry.rule)(entry.trial.params(effort.shrink), lr=1e-4, **entry.keywords)
    clock = timing.Clock("cpu")
    with patch():
        findings.subject_of(optimizer).steps = worthwhile.STEPS_BEFORE_SETTLING  # as in a long run
        if not worthwhile.obstacle(optimizer, guests.PATCHED[type(optimizer)].family):
            require_kernel(optimizer)
        length = min(math.ceil(_BURST_SECONDS / clock.warm_up(optimizer.step)), _LONGEST_BURST)

    def patched() -> float:
        with patch():
            return _burst(clock, optimizer, length)

    timers: dict[str, Callable[[], float]] = {
        OURS: patched,
        str(entry): functools.partial(_burst, clock, optimizer, length),
    }
    return timing.interleave(timers, dict.fromkeys(timers, effort.rounds or _ROUNDS))


def _measure(entries: Sequence[Entry], result: Result, effort: Effort) -> None:
    with torch.sparse.check_sparse_tensor_invariants(False):  # the default, which torch warns of if implicit
        result.timings = [timings(_race(entry, effort), {})[1] for entry in entries]
    worst = min(result.timings, key=lambda row: row.ratio)
    measured = f"{worst.ratio:.2f}x on {worst.contestant}"
    result.verdicts.append(Verdict(f"{_BAR}x torch on every row", measured, worst.ratio >= _BAR))


def _case(name: str, what: str, entries: Sequence[Entry], seconds: float) -> Case:
    title = f"{what}: each row is torch's step, against the same under patch"
    return Case(name, title, (_SQUARE,), measure=functools.partial(_measure, entries), footprint=150, seconds=seconds)


_WHOLE = [*(Entry("Adafactor", {}, one) for one in _LAYOUTS + _STACKS), *(Entry("Muon", {}, one) for one in _MATRICES)]
_SPARSE = [Entry(rule, {}, trial) for rule in ("SGD", "Adagrad", "SparseAdam") for trial in _LOOKUPS]

CASES = [
    _case("sweep", "Element-wise rules on each layout and dtype", list(_element_wise()), 90),
    _case("sweep-matrices", "Adafactor and Muon on each shape", _WHOLE, 20),
    _case("sweep-sparse", "Sparse gradients of a few lookups", _SPARSE, 10),
]
