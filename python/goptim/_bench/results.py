"""What a case measured. The JSON output has these fields."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Timing:
    contestant: str
    rounds: int
    ms: float
    gb_per_s: float
    ratio: float  # its time over goptim's, as a paired median
    spread: tuple[float, float]  # the quartiles of that ratio over the rounds


@dataclass(frozen=True)
class Verdict:
    """A figure against the project's own target for it. The tables leave it out."""

    bar: str
    measured: str
    met: bool | None  # None if there was nothing to compare with


@dataclass
class Result:
    case: str
    title: str
    elements: int
    threads: int
    isa: str
    timings: list[Timing] = field(default_factory=list)
    megabytes: dict[str, float] = field(default_factory=dict)
    verdicts: list[Verdict] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    skipped: str | None = None
