"""The usual way: one native call, on the CPU and on Metal."""

from collections.abc import Sequence

from torch import Tensor

from .._runtime import library, metal
from .._runtime.library import HERE, Commit, Norm, Refusal, Row
from .._state.settings import Settings
from . import route
from .route import Work
from .sort import Lot
from .stepper import Call, Stepper


class Kernels(Stepper):
    def __init__(self) -> None:
        super().__init__()
        self._sections: list[library.Section] = []
        self._last_settings: Settings | None = None
        self._on_metal = False

    def _take_ready(self, lot: Lot, plain: list[Row]) -> None:
        self._append(lot.settings, plain, on_metal=not lot.kind & HERE)

    def _take(self, work: Work) -> None:
        self._append(work.settings, [route.row(work)], on_metal=work.param.is_mps)

    def _append(self, settings: Settings, rows: list[Row], *, on_metal: bool) -> None:
        self._on_metal |= on_metal
        if settings is self._last_settings:
            self._sections[-1].rows.extend(rows)
        else:
            self._last_settings = settings
            self._sections.append(settings.section(rows.copy()))

    def check(self, call: Call) -> Refusal | None:
        return library.check(self._sections, call.grad_scale)

    def write(self, call: Call) -> None:
        if self._on_metal:
            metal.synchronize()
        library.step_or_raise(self._sections, call.grad_scale, call.seed)

    def whole_step(self, call: Call, commits: Sequence[Commit], written: Sequence[Tensor]) -> Norm | Refusal | None:
        """Checks, sums squares and writes in one call, for a step that takes no other way."""
        if self._on_metal:
            metal.synchronize()
        return library.step(self._sections, call.grad_scale, call.seed, call.max_norm, commits, written)
