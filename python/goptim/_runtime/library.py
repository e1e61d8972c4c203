"""The calls of the native library."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .errors import TensorError as TensorError
from .loader import Runtime, loaded, runtime
from .torch_private import increment_versions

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
ROUNDINGS = ("nearest", "stochastic", "compensated")  # in the order of goptim_rounding
CPU, METAL = 0, 1  # goptim_device
FRESH, HOLD = 1, 2  # the flags of goptim_update

Operand = Tensor | tuple[Any, ...]
"""A plain CPU tensor, or what `describe` makes of a tensor."""


class Row(NamedTuple):
    """One parameter, or one piece of it. Any tuple that starts with the first four fields will do."""

    position: int
    weight: Any
    grad: Any
    state: dict[str, Any] | None
    first: int = 0  # the row-major index, in the whole tensor, of the first element here
    flags: int = 0
    indices: Any = None  # of a sparse gradient, whose values `grad` then holds


class Section(NamedTuple):
    """Rows that share their settings."""

    code: int  # goptim_rule
    rounding: int
    values: Sequence[Any]  # the hyperparameters, in the rule's order
    fields: tuple[tuple[str, int], ...]  # the rule's
    rows: list[Row]


class Expected(NamedTuple):
    """What a row's state must hold under a key, to be stepped as it stands."""

    key: str
    dtypes: int  # a bit for each dtype code that may be there; 0 if anything or nothing may
    small_dtypes: int = 0  # in place of `dtypes`, beside a weight with fewer than `small_below` elements
    small_below: int = 0
    value: int = 0  # unless 0, the one int64 that the tensor must hold


class Norm(NamedTuple):
    """Of the scaled gradients. If it is not finite, the step was skipped."""

    value: float
    wide: bool  # whether some gradient is float64


class _Address(int):
    """Keeps its storage alive, since the tensor that it came from may be a temporary."""

    storage: torch.UntypedStorage


def describe(tensor: Tensor, device: int) -> tuple[int, int, int, tuple[int, ...], tuple[int, ...], int, int]:
    """The fields of a goptim_tensor, for a tensor that the extension module cannot read by itself."""
    if tensor.dtype not in DTYPE_CODES:
        raise RuntimeError(f"a tensor is {tensor.dtype}, which the kernels do not take")
    storage = tensor.untyped_storage()
    address = _Address(storage.data_ptr())
    address.storage = storage
    offset, dtype = int(tensor.storage_offset()), DTYPE_CODES[tensor.dtype]
    return address, storage.nbytes(), offset, tuple(tensor.shape), tensor.stride(), dtype, device


def cpu_operand(tensor: Tensor) -> Operand:
    return tensor if loaded().reads_tensors else describe(tensor, CPU)


def dtype_bits(*dtypes: torch.dtype) -> int:
    return sum(1 << DTYPE_CODES[dtype] for dtype in set(dtypes))


def _threads(library: Runtime) -> tuple[int, int]:
    return library.parallel, torch.get_num_threads()


def collect(params: Sequence[Tensor], states: Mapping[Tensor, Any], first: int) -> list[Row]:
    """A row for each parameter that has a gradient, with positions that count from `first`."""
    if type(params) is list and isinstance(states, dict):
        collected: list[Row] = loaded().native.collect(params, states, first)  # a cast would build its type each time
        return collected
    state_of = states.get
    rows = [(position, param, param.grad, state_of(param)) for position, param in enumerate(params, first)]
    return cast(list[Row], [row for row in rows if row[2] is not None])


def unready(rows: list[Row], expected: tuple[Expected, ...]) -> list[int]:
    """The indexes of the rows that are not plain strided CPU tensors with the expected state."""
    indexes: list[int] = loaded().native.unready(rows, expected)
    return indexes


def kinds(rows: list[Row], slots: tuple[str, ...], scalars: tuple[str, ...], *, beside_weight: bool) -> list[int]:
    """For rows on any device, a number that stands for that device and the row's dtypes.

    It is 0 unless the weight, the gradient and the slots are plain dense floats with one layout, and the state has
    these keys alone. The scalars must be on the CPU, or else `beside_weight`.
    """
    return cast(list[int], loaded().native.kinds(rows, slots, scalars, beside_weight))


def step(
    sections: list[Section],
    grad_scale: float = 1.0,
    seed: int = 0,
    *,
    max_norm: float = 0.0,
    other_squares: float = 0.0,
    commits: Sequence[tuple[dict[str, Any], dict[str, Any]]] = (),
    written: Sequence[Tensor] = (),
) -> Norm | None:
    """Steps every row, or none. With a `max_norm` it first clips, by a norm that also counts `other_squares`.

    The same call then puts each commit's second dict into its first, and increments the versions of the weights and
    of `written`. No Python runs in between, and so no signal handler does.
    """
    library = runtime()
    call = (grad_scale, seed, max_norm, other_squares, False)
    norm = library.native.apply(sections, call, _threads(library), commits, written, increment_versions)
    return None if norm is None else Norm(*norm)


def check(sections: list[Section], grad_scale: float = 1.0) -> None:
    """Raises what `step` would, and writes nothing."""
    library = runtime()
    library.native.apply(sections, (grad_scale, 0, 0.0, 0.0, True), _threads(library), (), (), increment_versions)


def sum_squares(tensors: Sequence[Operand]) -> float:
    library = runtime()
    return cast(float, library.native.sum_squares(tuple(tensors), _threads(library)))


def fill(
    out: Operand, distribution: int, seed: int, loc: float, scale: float, rate: float, alpha: float, beta: float
) -> None:
    library = runtime()
    library.native.fill(out, distribution, seed, loc, scale, rate, alpha, beta, _threads(library))


def isa() -> str:
    return cast(str, runtime().native.isa())


def isas() -> list[str]:
    """The instruction sets of this CPU, fastest first."""
    return cast(str, runtime().native.isas()).split(",")
