"""Rules that are two kernels with torch's operators between them.

The rule's own kernel advances the state and writes a matrix. The class turns that into a direction, and a second
kernel moves the weight along it, with the usual rounding.
"""

from collections.abc import Sequence

import torch

from .._runtime import library
from .._runtime.library import Row
from .._runtime.rules import COMPENSATION, COUNTER, RULES
from . import route
from .route import Work


def check(works: Sequence[Work], grad_scale: float) -> None:
    library.check([work.settings.section([route.row(work)]) for work in works], grad_scale)


def step(works: Sequence[Work], grad_scale: float, seed: int) -> None:
    """One parameter at a time, which bounds the temporaries."""
    for work in works:
        settings, row = work.settings, route.row(work)
        state = row.state or {}
        dtype = torch.promote_types(work.param.dtype, torch.float32)
        matrix = torch.empty(work.param.shape, dtype=dtype, device="cpu")
        slots = {key: value for key, value in state.items() if key != COMPENSATION}
        first = row._replace(weight=library.cpu_operand(matrix), state=slots, flags=row.flags | library.HOLD)
        library.step([settings.section([first])], grad_scale, seed)

        with torch.no_grad():
            direction, step_size = settings.family._direction(settings.group, matrix)

        kept = {key: state[key] for key in (COUNTER, COMPENSATION) if key in state}
        descent = settings._replace(rule=RULES["descent"], group={**settings.group, "step_size": step_size})
        last = Row(work.position, row.weight, library.cpu_operand(direction), kept)
        library.step([descent.section([last])], 1.0, seed)
