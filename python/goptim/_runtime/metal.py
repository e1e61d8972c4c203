"""Hands torch's mps tensors to the library, once a self-check has shown that the GPU agrees with the CPU."""

import functools
import itertools
import math
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from . import library
from .library import Operand
from .rules import COMPENSATION, COUNTER, RULES, Rule
from .tensors import NARROW_DTYPES

_DEVICE = "mps"
_DTYPES = (torch.float32, *NARROW_DTYPES, torch.int16)
# For the self-check: the dtypes of the weights and of the state, and the rounding.
_NARROW_MIXES = (
    (torch.float16, torch.bfloat16, "nearest"),
    (torch.bfloat16, torch.float16, "stochastic"),
    (torch.float16, torch.bfloat16, "stochastic"),
    (torch.bfloat16, torch.float32, "compensated"),
    (torch.float16, torch.float32, "compensated"),
)


def describe(tensor: Tensor) -> tuple[int, int, int, tuple[int, ...], tuple[int, ...], int, int]:
    """What the library takes in place of an mps tensor."""
    # The storage's address is the id<MTLBuffer>. The tensor's own data_ptr() adds the offset to that, and is nothing.
    return library.describe(tensor, library.METAL)


def synchronize() -> None:
    """Waits for torch's queued work. The library has a queue of its own, and returns when that is done."""
    torch.mps.synchronize()


def available() -> bool:
    """Whether torch has an mps device, and it passes the self-check."""
    return torch.backends.mps.is_available() and _distrust() is None


def refusal(weight: Tensor, others: Iterable[Tensor], state_dtypes: Iterable[torch.dtype] = ()) -> str | None:
    """Why Metal cannot take these real-valued mps tensors, or None if it can."""
    tensors = (weight, *others)
    for dtype in (*(tensor.dtype for tensor in tensors), *state_dtypes):
        if dtype not in _DTYPES:
            return f"Metal does not take {dtype}"
    for tensor in tensors:
        if not tensor.is_contiguous() and (_overlaps_itself(tensor) or any(_interleaved(tensor, t) for t in tensors)):
            return "its elements may share memory, which Metal cannot write in order"
    return _distrust()


def _overlaps_itself(tensor: Tensor) -> bool:
    """Whether the strides fail to nest. Expansion does not count: a gradient may be expanded, and nothing else."""
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and 0 < stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def _interleaved(a: Tensor, b: Tensor) -> bool:
    """Whether two different views reach into the same bytes of a storage."""
    if a.untyped_storage() is not b.untyped_storage() or describe(a) == describe(b):
        return False
    return _byte_range(a).start < _byte_range(b).stop and _byte_range(b).start < _byte_range(a).stop


def _byte_range(tensor: Tensor) -> range:
    first = int(tensor.storage_offset())
    last = first + sum(stride * (size - 1) for stride, size in zip(tensor.stride(), tensor.shape, strict=True))
    return range(first * tensor.element_size(), (last + 1) * tensor.element_size())


_check_lock = threading.Lock()


def _distrust() -> str | None:
    with _check_lock:
        return _verdict()


@functools.cache
def _verdict() -> str | None:
    try:
        _self_check()
    except Exception as error:
        warnings.warn(f"goptim will not use Metal, which failed its self-check: {error}", RuntimeWarning, stacklevel=2)
        return "Metal failed its self-check: " + str(error).partition("\n")[0]
    return None


def _self_check() -> None:
    """Runs each shader, and each type and rounding, and raises if the CPU gives something else."""
    rules = [rule for rule in RULES.values() if not rule.private]
    mixes = [(rule, torch.float32, torch.float32, "nearest") for rule in rules]
    mixes += [(rule, *mix) for rule, mix in zip(itertools.cycle(rules[:3]), _NARROW_MIXES)]
    for rule, weights, moments, rounding in mixes:
        dtypes = [weights] * 2 + [moments] * len(rule.slots) + [torch.int16] * (rounding == "compensated")
        _compare(f"a {rounding} step of {rule.name}", functools.partial(_step, rule, rounding), dtypes)
    _compare("the norm", library.sum_squares, [torch.float32, *NARROW_DTYPES])
    for distribution in range(4):
        _compare("a sampler", functools.partial(_fill, distribution), [torch.float32])


def _step(rule: Rule, rounding: str, operands: Sequence[Operand]) -> None:
    weight, grad, *stored = operands
    state = dict(zip((*rule.slot_names, COMPENSATION), stored, strict=False))
    for key in (COUNTER, *(scalar.name for scalar in rule.scalars)):
        state[key] = library.cpu_operand(torch.ones((), dtype=torch.float32, device="cpu"))
    values = [0.1 if value.name == "lr" else value.default for value in rule.values]
    rows = [library.Row(0, weight, grad, state)]
    section = library.Section(rule.code, library.ROUNDINGS.index(rounding), values, rule.fields, rows)
    library.step_or_raise([section], 0.5, 1)


def _fill(distribution: int, operands: Sequence[Operand]) -> None:
    library.fill(operands[0], distribution, seed=1, loc=0.0, scale=1.0, rate=1.0, alpha=1.5, beta=0.5)


def _compare(name: str, call: Callable[[Sequence[Operand]], float | None], dtypes: Sequence[torch.dtype]) -> None:
    """Makes the call on both devices, on strided views at an odd offset, and compares the whole storages."""
    generator = torch.Generator().manual_seed(0)
    on_cpu = [torch.rand(19, 23, generator=generator, dtype=torch.float32, device="cpu").to(dtype) for dtype in dtypes]
    on_gpu = [tensor.to(_DEVICE, copy=True) for tensor in on_cpu]
    synchronize()
    got = call([describe(tensor[1:, 2:].t()) for tensor in on_gpu])
    want = call([library.cpu_operand(tensor[1:, 2:].t()) for tensor in on_cpu])
    if not math.isclose(got or 0, want or 0, rel_tol=1e-5):
        raise RuntimeError(f"{name} is {got} on the GPU and {want} on the CPU")
    for result, expected in zip(on_gpu, on_cpu, strict=True):
        if not _agree(result.cpu(), expected):
            raise RuntimeError(f"{name} leaves other {expected.dtype} values on the GPU than on the CPU")


def _agree(got: Tensor, want: Tensor) -> bool:
    """Allows for the last bits of float32, in which Metal lets a GPU differ."""
    if want.dtype == torch.int16:  # a residual wraps around when its weight rounds the other way
        return bool((got - want).int().abs().max() <= 256)
    if want.dtype in NARROW_DTYPES and (got != want).sum() > 0.02 * want.numel():
        return False
    return torch.allclose(got, want, rtol=max(torch.finfo(want.dtype).eps, 1e-4), atol=1e-5, equal_nan=True)
