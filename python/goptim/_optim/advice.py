"""Choices that work, but that the manual advises against."""

from collections.abc import Iterator

from torch import Tensor

from .._runtime.tensors import NARROW_DTYPES
from .._state import formats
from .._state.settings import Settings
from .._step.route import Route


def notes(param: Tensor, settings: Settings, route: Route) -> Iterator[str]:
    """What a user should know about one parameter's settings."""
    weight, rounding = param.dtype.to_real(), settings.options.rounding
    wanted = [formats.wanted(slot, param, settings) for slot in settings.rule.slots]
    moments = min(wanted, key=lambda one: one.dtype.itemsize, default=None)
    has_16_bits = weight in NARROW_DTYPES or (moments is not None and moments.dtype in NARROW_DTYPES)
    if has_16_bits and rounding == "auto" and route.exact:
        yield f'rounding="auto" means nearest here, since the step must be torch\'s exactly: {route.exact}.'
    if weight in NARROW_DTYPES and rounding == "nearest":
        yield (
            f"{str(weight).removeprefix('torch.')} weights rounded to nearest lose every update under half their "
            'spacing. Leave out rounding="nearest".'
        )
    if rounding not in ("auto", "nearest") and not has_16_bits:
        yield f'rounding="{rounding}" does nothing, since neither the weight nor its moments are 16-bit.'
    if moments is not None:
        yield from moments.advice(param, settings)
