"""The calls of the native library, with its refusals as exceptions."""

from collections.abc import Sequence
from typing import Any, cast

import torch

from .loader import Runtime, runtime

DTYPE_CODES = {
    torch.float32: 0,
    torch.float16: 1,
    torch.bfloat16: 2,
    torch.float64: 3,
    torch.int8: 4,
    torch.int16: 5,
    torch.int32: 6,
    torch.int64: 7,
}

Operand = torch.Tensor | tuple[Any, ...]
"""A plain CPU tensor, or (storage, storage bytes, offset, shape, strides, dtype code, device code)."""

Row = tuple[Any, ...]
"""(position, weight, grad, step, first, second, max second, compensation, three scales), with None if absent."""

Group = tuple[tuple[Any, ...], list[Row]]
"""The fields of goptim_hyper, and the rows that share them."""

_BAD_TENSOR, _BAD_VALUE, _NEEDS_PYTHON = 1, 2, 4


class TensorError(RuntimeError):
    """The library would not take the tensors of one row, and wrote nothing."""

    def __init__(self, message: str, index: int = -1) -> None:
        super().__init__(message)
        self.index = index


def _checked(result: object) -> object:
    if not isinstance(result, tuple):
        return result
    status, index, message = result
    if status == _NEEDS_PYTHON:
        raise TensorError("a tensor is not a plain strided CPU tensor of a supported dtype", index)
    text = message.decode(errors="replace")
    if status == _BAD_TENSOR:
        raise TensorError(text, index)
    raise ValueError(text) if status == _BAD_VALUE else RuntimeError(text)


def _threads(library: Runtime) -> tuple[int, int]:
    return library.parallel, torch.get_num_threads()


def step(groups: list[Group], grad_scale: float = 1.0, seed: int = 0, *, touch: bool = False) -> None:
    """Steps every row, or none. With `touch`, only moves the bytes of a float32 Adam step, for the benchmark."""
    library = runtime()
    count = sum([len(rows) for _, rows in groups])
    _checked(
        library.native.step(groups, count, grad_scale, seed, _threads(library), torch._C._increment_version, touch)
    )


def sum_squares(tensors: Sequence[Operand]) -> float:
    library = runtime()
    return cast(float, _checked(library.native.sum_squares(tuple(tensors), _threads(library))))


def fill(
    out: Operand, distribution: int, seed: int, loc: float, scale: float, rate: float, alpha: float, beta: float
) -> None:
    library = runtime()
    _checked(library.native.fill(out, distribution, seed, loc, scale, rate, alpha, beta, _threads(library)))


def isa() -> str:
    return cast(str, _checked(runtime().native.isa()))
