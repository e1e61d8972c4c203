"""The calls of the native library."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from .errors import TensorError as TensorError
from .errors import refusal
from .loader import Runtime, loaded, module, runtime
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
ROUNDINGS = ("nearest", "stochastic", "compensated", "cast", "unbiased")  # in the order of goptim_rounding
CPU, METAL = 0, 1  # goptim_device
FRESH, HOLD = 1, 2  # the flags of goptim_update

Context = TypeVar("Context")
Operand = Tensor | tuple[Any, ...]
"""A plain CPU tensor, or what `describe` makes of a tensor."""


class Commit(NamedTuple):
    """A change to a dict, to be made if a step is taken."""

    target: dict[str, Any]
    items: dict[str, Any]
    replaces: bool = False  # whether its other keys go


class Row(NamedTuple):
    """One parameter, or one piece of it."""

    position: int
    weight: Any
    grad: Any
    state: dict[str, Any] | None
    first: int = 0  # the row-major index, in the whole tensor, of the first element here
    flags: int = 0
    indices: Any = None  # of a sparse gradient, whose values `grad` then holds
    whole_size: int | None = None  # of a shard: the number of elements by which its state's format is chosen


_BLANK_ROW = Row(0, None, None, None)


class Section(NamedTuple):
    """Rows that share their settings."""

    code: int  # goptim_rule
    rounding: int
    values: list[Any] | bytes  # the hyperparameters, in the rule's order, or an encoded program
    fields: tuple[tuple[str, int], ...]  # the keys of the state to read, each with its place
    rows: list[Row]
    iteration: int = 0  # this step's number, for rows that have no counter


class Entry(NamedTuple):
    """What a row's state must hold under a key, to be stepped as it stands."""

    key: str
    dtypes: int  # a bit for each dtype code that may be there
    flags: int = 0
    value: int = 0  # unless 0, the one int64 that the tensor must hold


OPTIONAL = 1  # the key may be absent
NUMBER = 2  # it has one element, and not one for each of the weight's
FLAT = 8  # it has one dimension
PYTHON_INT = 16  # it is no tensor
IF_NARROW, IF_WIDE, IF_SMALL, IF_LARGE = 32, 64, 128, 256  # the entry applies only beside such a weight


class Expected(NamedTuple):
    entries: tuple[Entry, ...]
    smallest: int  # a weight with fewer elements is small
    offload: bool  # whether the state of a weight on a GPU is on the CPU
    numbers_beside: bool  # whether the numbers of a weight on a GPU are beside it


# The kinds of row. Any other is ready on another device, and stands for that device and the row's dtypes.
ODD, HERE = 0, 2
DESCRIBED = 1  # added to the kind of a row that is ready once it is described


class Refusal(NamedTuple):
    """Why a step wrote nothing."""

    reason: str
    position: int | None = None  # of the parameter at fault, if one is
    error: type[Exception] = RuntimeError
    remedy: str = ""  # for a reason in torch's words, which must stay as they are

    def raised(self, name_of: Callable[[int], str] | None = None) -> Exception:
        name = "" if self.position is None or name_of is None else f"{name_of(self.position)}: "
        error = self.error(name + self.reason)
        error.__cause__ = RuntimeError(self.remedy) if self.remedy else None
        return error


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
        rows: list[Row] = module().collect(params, states, first, _BLANK_ROW)  # a cast would cost more
        return rows
    rows = [Row(position, param, param.grad, states.get(param)) for position, param in enumerate(params, first)]
    return [row for row in rows if row.grad is not None]


def sort(
    rows: list[Row], expected: Expected, describe: Callable[[Row, Context], Row | None], context: Context
) -> list[tuple[int, list[Row]]] | None:
    """The rows' plain forms in order, cut wherever their kind changes. None if all are ready here as they stand.

    `describe` is asked for the plain form of an odd row, such as the shards of its DTensors.
    """
    spans: list[tuple[int, list[Row]]] | None = module().sort(rows, expected, describe, context)
    return spans


def are_plain(tensors: list[Tensor]) -> bool:
    """Whether all are floats that the CPU's kernels can read as they stand."""
    return cast(bool, loaded().native.are_plain(tensors))


def step(
    sections: list[Section],
    grad_scale: float = 1.0,
    seed: int = 0,
    max_norm: float | None = None,
    commits: Sequence[Commit] = (),
    written: Sequence[Tensor] = (),
) -> Norm | Refusal | None:
    """Steps every row, or none. With a `max_norm` it first clips.

    The same call then makes the commits, and increments the versions of the weights and of `written`. No Python runs
    in between, and so no signal handler does.
    """
    library = runtime()
    call = (grad_scale, seed, max_norm or 0.0, False)
    answer = library.native.apply(sections, call, _threads(library), commits, written, increment_versions)
    if answer is None:
        return None
    return Norm(*answer) if type(answer[0]) is float else _refusal(sections, *answer)


def step_or_raise(sections: list[Section], grad_scale: float = 1.0, seed: int = 0) -> None:
    """For rows that were checked before, or whose caller has no other way to step them."""
    outcome = step(sections, grad_scale, seed)
    if isinstance(outcome, Refusal):
        raise outcome.raised()


def check(sections: list[Section], grad_scale: float = 1.0) -> Refusal | None:
    """What `step` would refuse. It writes nothing."""
    library = runtime()
    answer = library.native.apply(sections, (grad_scale, 0, 0.0, True), _threads(library), (), (), increment_versions)
    return None if answer is None else _refusal(sections, *answer)


def _refusal(sections: list[Section], status: int, index: int, message: bytes) -> Refusal:
    error = refusal(status, index, 0, message)
    if not isinstance(error, TensorError):
        return Refusal(str(error), error=type(error))
    return Refusal(str(error), [row.position for section in sections for row in section.rows][index])


def sum_squares(tensors: Sequence[Operand]) -> float:
    library = runtime()
    return cast(float, library.native.sum_squares(tuple(tensors), _threads(library)))


def zero(tensors: Sequence[Tensor]) -> None:
    """Clears dense CPU tensors, each part on the thread that would step it."""
    library = runtime()
    library.native.zero(tuple(map(cpu_operand, tensors)), _threads(library))


def clip_factor(norm: float, max_norm: float) -> float:
    return cast(float, loaded().native.clip_factor(norm, max_norm))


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
