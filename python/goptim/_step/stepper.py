"""What every way of stepping offers: it is given rows, and then checks them, sums their squares, and writes."""

import abc
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from .._runtime.library import Commit, Refusal, Row
from .._state.floats import State
from .._state.settings import Settings
from . import clip
from .route import Work
from .scaler import Scaler
from .sort import Lot


@dataclass(slots=True)
class Call:
    """What holds for all the rows of a step, and what it needs from an optimizer or from `functional`."""

    grad_scale: float = 1.0
    seed: int = 0
    max_norm: float | None = None
    clips_to_the_limit: bool = False  # as `Family` says. The library clips only as torch does
    states: MutableMapping[Tensor, State] | None = None  # where new state goes, if the rows' state can be replaced
    commits: Sequence[Commit] = ()  # what else changes if the step is taken
    scaler: Scaler | None = None  # only if every row takes torch's fused kernel
    name_of: Callable[[int], str] = "parameter {}".format  # by position, for messages
    on_torch_path: Callable[[int, str], None] | None = None  # told before any write: the first such parameter, and why
    on_conform: Callable[[Tensor, Settings], None] | None = None  # told before a state may be made or converted


class Stepper(abc.ABC):
    def __init__(self) -> None:
        self._given: list[Sequence[Row | Work]] = []
        self._works: list[Work] = []

    def add_ready(self, lot: Lot, plain: list[Row]) -> None:
        self._given.append(lot.rows)
        self._take_ready(lot, plain)

    def add(self, work: Work) -> None:
        """Takes a row that was odd, once its state is conformed."""
        self._given.append([work])
        self._take(work)

    def _take_ready(self, lot: Lot, plain: list[Row]) -> None:
        settings, exact, kind = lot.settings, bool(lot.route.exact), lot.kind
        self._works += [
            Work(row.position, row.weight, row.grad, row.state or {}, settings, exact, kind, row.first, alike=True)
            for row in plain
        ]

    def _take(self, work: Work) -> None:
        self._works.append(work)

    @abc.abstractmethod
    def check(self, call: Call) -> Refusal | None:
        """Finds all that would stop `write` halfway."""

    def sum_squares(self, squares: clip.Squares) -> None:
        squares.add([row.grad for rows in self._given for row in rows])

    def attempt(self, call: Call) -> None:  # noqa: B027
        """Before any other write, steps the rows whose failure `check` cannot foresee, or leaves them as they were."""

    @abc.abstractmethod
    def write(self, call: Call) -> None:
        """Steps the rows that `check` has passed."""
