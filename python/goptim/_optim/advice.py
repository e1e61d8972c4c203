"""Choices that work, but that the manual advises against."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .._runtime.tensors import NARROW_DTYPES
from .._state import formats
from .._state.settings import Settings


def notes(param: Tensor, settings: Settings) -> Iterator[str]:
    """What a user should know about one parameter's settings."""
    weight = param.dtype.to_real()
    dtypes = [formats.wanted(slot, param, settings).dtype for slot in settings.rule.slots]
    moments = min(dtypes, key=lambda dtype: dtype.itemsize, default=None)
    if weight in NARROW_DTYPES and settings.rounding == "nearest":
        yield (
            f"{str(weight).removeprefix('torch.')} weights rounded to nearest lose every update under half their "
            'spacing. Pass rounding="stochastic" or "compensated".'
        )
    if moments == torch.bfloat16 and settings.rounding == "nearest":
        yield 'bfloat16 moments rounded to nearest cannot decay slowly. Pass rounding="stochastic".'
    if moments == torch.float16:
        yield "float16 moments underflow for small gradients and overflow for large ones. Prefer bfloat16 or int8."
    if settings.rounding != "nearest" and weight not in NARROW_DTYPES and moments not in NARROW_DTYPES:
        yield f'rounding="{settings.rounding}" does nothing, since neither the weight nor its moments are 16-bit.'
    if moments == torch.int8 and not param.is_contiguous():
        yield "int8 moments are in row-major order, so a weight in another layout is copied twice in each step."
    if moments == torch.int8 and settings.group.get("amsgrad"):
        yield "with amsgrad, the maximum of an int8 moment runs high, so late updates are about a tenth smaller."
