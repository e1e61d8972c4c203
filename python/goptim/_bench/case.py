"""What a case is: some work, who does it, and the bars that goptim must clear."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from . import memory
from .contestants import DEEPSPEED, FUSED, Contestant
from .results import Result
from .shapes import Shapes
from .workload import Layout, Workload


class Bar(NamedTuple):
    ratio: float
    rivals: tuple[str, ...] = (FUSED, DEEPSPEED)  # the fastest counts
    per_byte: bool = False  # compares the rates at which they move their bytes, and not their times


class Effort(NamedTuple):
    """What the command line asks of every case."""

    rounds: int | None = None
    shrink: int = 1


@dataclasses.dataclass(frozen=True)
class Case:
    """A race between `contestants`, or else one of the two kinds of measurement."""

    name: str
    title: str
    shapes: Shapes
    contestants: Sequence[Contestant] = ()  # goptim first
    bars: Sequence[Bar] = ()
    measure_memory: Callable[[Shapes], memory.Measurement] | None = None
    measure: Callable[[Result, Effort], None] | None = None  # fills in the result as it sees fit
    layout: Layout = Layout.CONTIGUOUS
    workload: type[Workload] = Workload
    device: str = "cpu"
    isa: str | None = None
    threads: int | None = None
    requires: tuple[str, ...] = ()  # packages without which it is skipped
    own_process: bool = False  # it would leave this process changed
    rounds: int | None = None  # by default, more for quicker cases
    footprint: int = 30  # bytes of memory per element, temporaries included
    seconds: float | None = None  # about how long it takes, where its size does not tell
