"""Decides where a parameter steps, and reduces its tensors to what the native library reads."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime import library, metal
from .._runtime.library import Operand, Row
from .._runtime.rules import COMPENSATION
from .._runtime.tensors import (
    FLOAT_DTYPES,
    NARROW_DTYPES,
    PLAIN_TYPES,
    as_real,
    is_dtensor,
    local,
    materialised,
    untraceable,
)
from .._runtime.torch_private import has_storage, is_locked_by_inference_mode, is_tracing
from .._state import formats
from .._state.compensation import as_residuals, is_compensated
from .._state.floats import State
from .._state.settings import Settings
from . import shards, sparse
from .offload import ring


@dataclass(slots=True)
class Work:
    """One parameter's part in a step."""

    position: int
    param: Tensor
    grad: Tensor
    state: State
    settings: Settings
    exact: bool = False  # on torch's path: whether the step must be torch's exactly
    kind: int = library.ODD  # as the sort found it
    first: int = 0  # of a shard: the index that keys the noise of its first element
    fresh: bool = False  # whether the state was made for this step
    alike: bool = False  # on torch's path: whether its tensors are dense and in one order, so that it can be batched

    @classmethod
    def of(cls, row: Row, settings: Settings, *, exact: bool = False) -> "Work":
        return cls(row.position, row.weight, row.grad, row.state or {}, settings, exact)

    def is_noisy(self) -> bool:
        """Whether torch's path rounds some of it stochastically."""
        return not self.exact and self.settings.options.rounding != "nearest" and self.has_16_bits()

    def has_16_bits(self) -> bool:
        """Whether the weight or some state has, once the state is conformed."""
        param, settings = self.param, self.settings
        if param.dtype.to_real() in NARROW_DTYPES:
            return True
        for slot in settings.rule.slots:
            stored, slot_format = self.state.get(slot.name), formats.wanted(slot, param, settings)
            if isinstance(stored, Tensor) and settings.options.state_dtype is None and not slot.wide:
                slot_format = formats.of(stored)
            if slot_format.dtype in NARROW_DTYPES:
                return True
        return False

    def written(self) -> dict[str, Tensor]:
        """The weight and the state that has an element for each of its own, by the name that errors use."""
        keys = self.settings.rule.slot_names + (COMPENSATION,) * is_compensated(self.param, self.settings)
        held = {key: self.state.get(key) for key in keys}
        state = {key: value for key, value in held.items() if isinstance(value, Tensor) and not value.is_sparse}
        return {"the weight": self.param} | state


class Way(enum.IntEnum):
    """In the order in which a step takes them."""

    KERNEL = enum.auto()
    OFFLOAD = enum.auto()
    STAGED = enum.auto()
    SHARDED_SUMS = enum.auto()
    TORCH = enum.auto()
    REFUSED = enum.auto()


class Route(NamedTuple):
    way: Way
    reason: str = ""  # why not a kernel
    exact: str = ""  # why the step must be torch's exactly, and so rounds to nearest


def route(work: Work) -> Route:
    """Where the parameter's next step runs. It changes nothing, and the state need not be made or converted yet."""
    param, settings = work.param, work.settings
    refusal = sparse.refusal(param, work.grad, settings) or settings.family.refusal(param)
    if refusal is not None:
        return Route(Way.REFUSED, refusal)
    if is_locked_by_inference_mode(local(param)):
        return Route(Way.REFUSED, "the weight is an inference tensor, which only inference mode may update: clone it")
    if settings.offloads(param):
        if reason := _obstacle_to_offload(work):
            return Route(Way.REFUSED, f"offload=True cannot work here: {reason}")
        way = Way.OFFLOAD
    elif reason := torch_reason(work):
        exact = _why_exact(work)
        if option := _option_that_needs_kernels(work, exact):
            return Route(Way.REFUSED, f"{option} needs goptim's kernels, but it takes torch's path: {reason}")
        if work.grad.is_sparse and settings.program and settings.program.knows_size:
            return Route(Way.REFUSED, f"its rule asks for the weight's size, but would see only some rows: {reason}")
        return Route(Way.TORCH, reason, exact)
    elif settings.rule.reduces and is_dtensor(param):
        way = Way.SHARDED_SUMS
    else:
        way = Way.STAGED if settings.rule.partial else Way.KERNEL
    return Route(Way.REFUSED, untraceable("goptim's step")) if is_tracing() else Route(way)


def torch_reason(work: Work) -> str | None:
    """Why no kernel takes the parameter, or None if one does."""
    param, settings = work.param, work.settings
    written = work.written()
    tensors = written | {"the gradient": sparse.parts(work.grad)[1]}
    reason = settings.needs_torch() or settings.unrecorded() or _mismatch(work, written)
    if work.grad.is_sparse:
        reason = reason or sparse.torch_reason(param, work.grad, settings)
    if reason:
        return reason
    for name, tensor in tensors.items():
        if reason := unreadable(local(tensor)):
            return f"{name} {reason}"
    if reason := _unwritable(work, written):
        return reason
    if param.is_complex() and not settings.family.complex_as_reals:
        return "the weight is complex, and this rule does not step its two parts separately"
    if settings.program:
        return "a rule that is written in Python has no Metal kernel" if param.is_mps else None
    if not settings.rule.element_wise and (param.is_mps or is_dtensor(param)):
        return "this rule is not element-wise, so its kernels need the whole weight on the CPU"
    if param.is_mps:
        weight, *others = (as_residuals(as_real(materialised(local(tensor)))) for tensor in tensors.values())
        wanted = [formats.wanted(slot, param, settings).dtype for slot in settings.rule.slots]
        return metal.refusal(weight, others, wanted)
    return None


def _obstacle_to_offload(work: Work) -> str | None:
    written = work.written()
    if reason := work.settings.needs_torch() or _mismatch(work, written):
        return reason
    weight, grad = local(work.param), local(work.grad)
    for name, tensor in {"the weight": weight, "the gradient": grad}.items():
        if not ring.shared.link.reaches(tensor):
            return f"{name} is a {type(tensor).__name__} on {tensor.device}, not a plain tensor on the accelerator"
    if grad.device != weight.device:
        return f"the gradient is on {grad.device}, but the weight is on {weight.device}"
    return _unwritable(work, written)


def _mismatch(work: Work, written: dict[str, Tensor]) -> str | None:
    grads = [] if shards.will_be_placed(work.param, work.grad) else [work.grad]
    return shards.mismatch(work.param, [*written.values(), *grads])


def _unwritable(work: Work, written: dict[str, Tensor]) -> str | None:
    for name, tensor in written.items():
        if local(tensor).is_neg() or local(tensor).is_conj():
            return f"{name} is a lazily negated or conjugated view"
    return None if work.param.dtype.to_real() in FLOAT_DTYPES else f"the weight is {work.param.dtype}"


def unreadable(tensor: Tensor) -> str | None:
    """Why the library cannot read a tensor that is not a DTensor, as a predicate."""
    if type(tensor) not in PLAIN_TYPES:
        return f"is a {type(tensor).__name__}, a subclass that goptim does not know"
    if not (tensor.is_cpu or tensor.is_mps):
        return f"is on {tensor.device.type}"
    if tensor.layout != torch.strided or tensor.is_nested or not has_storage(tensor):
        return "is not a strided view of a storage"
    return None


def _why_exact(work: Work) -> str:
    if option := work.settings.needs_torch():
        return option
    link = ring.shared.link
    for tensor in map(local, (work.grad, *work.written().values())):
        if type(tensor) not in PLAIN_TYPES and not link.reaches(tensor):
            return f"{type(tensor).__name__} is a subclass that goptim does not know"
    weight = local(work.param)
    if weight.layout != torch.strided:
        return f"the weight has layout {weight.layout}"
    captured = is_tracing() or (link.reaches(weight) and link.is_capturing(weight.device))
    return "a graph is being captured" if captured else ""


def _option_that_needs_kernels(work: Work, exact: str) -> str | None:
    """An option of ours that matters for this parameter, and that torch's path cannot honour."""
    param, settings, options = work.param, work.settings, work.settings.options
    if any(formats.wanted(slot, param, settings).needs_kernel for slot in settings.rule.slots):
        return f"state_dtype={options.state_dtype}"
    asks_for_noise = options.rounding not in ("auto", "nearest")
    if is_compensated(param, settings) or (exact and asks_for_noise and work.has_16_bits()):
        return f"rounding={options.rounding!r}"
    return None


def operand(tensor: Tensor) -> Operand:
    real = as_real(local(tensor))
    return metal.describe(real) if real.is_mps else library.cpu_operand(real)


def row(work: Work) -> Row:
    """The row of a parameter that takes a kernel, once its state is conformed."""
    held = formats.shards(work.state, work.settings)
    state = {key: operand(held[key]) for key, _ in work.settings.fields() if key in held}
    indices, values = sparse.parts(local(work.grad))
    return Row(
        work.position,
        operand(work.param),
        operand(materialised(values)),
        state,
        shards.first_index(work.param),
        library.FRESH * work.fresh,
        None if indices is None else operand(indices),
    )
