"""Rules that are two kernels with torch's operators between them.

The rule's own kernel advances the state and writes a matrix. The family turns that into a direction, and a second
kernel moves the weight along it, with the usual rounding.
"""

import dataclasses

import torch

from .._runtime import library
from .._runtime.library import Refusal, Row
from .._runtime.rules import COMPENSATION, COUNTER, RULES
from . import route
from .route import Work
from .stepper import Call, Stepper


class Staged(Stepper):
    def check(self, call: Call) -> Refusal | None:
        return library.check([work.settings.section([route.row(work)]) for work in self._works], call.grad_scale)

    def write(self, call: Call) -> None:
        """One parameter at a time, which bounds the temporaries."""
        for work in self._works:
            _step(work, call)


def _step(work: Work, call: Call) -> None:
    settings, row = work.settings, route.row(work)
    state = row.state or {}
    dtype = torch.promote_types(work.param.dtype, torch.float32)
    matrix = torch.empty(work.param.shape, dtype=dtype, device="cpu")
    slots = {key: value for key, value in state.items() if key != COMPENSATION}
    first = row._replace(weight=library.cpu_operand(matrix), state=slots, flags=row.flags | library.HOLD)
    library.step_or_raise([settings.section([first])], call.grad_scale, call.seed)

    with torch.no_grad():
        direction, step_size = settings.family.direction(settings.group, matrix)

    kept = {key: state[key] for key in (COUNTER, COMPENSATION) if key in state}
    descent = dataclasses.replace(settings, rule=RULES["descent"], group={**settings.group, "step_size": step_size})
    last = Row(work.position, row.weight, library.cpu_operand(direction), kept)
    library.step_or_raise([descent.section([last])], 1.0, call.seed)
