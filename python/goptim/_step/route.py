"""Decides where a parameter steps, and reduces its tensors to what the native library reads."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime import library, metal
from .._runtime.library import Operand, Row
from .._runtime.rules import COMPENSATION
from .._runtime.tensors import FLOAT_DTYPES, NARROW_DTYPES, PLAIN_TYPES, as_real, is_dtensor, local, materialised
from .._runtime.torch_private import has_storage, is_locked_by_inference_mode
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
    fresh: bool = False  # whether the state was made for this step
    alike: bool = False  # on torch's path: whether its tensors are dense and in one order, so that it can be batched
    first: int = 0  # offloaded: the index that keys the noise of its first element
    kind: int = 0  # on torch's path: what `library.kinds` says of it, if that was asked

    def written(self) -> dict[str, Tensor]:
        """The weight and the state that has an element for each of its own, by the name that errors use."""
        keys = self.settings.rule.slot_names + (COMPENSATION,) * is_compensated(self.param, self.settings)
        held = {key: self.state.get(key) for key in keys}
        state = {key: value for key, value in held.items() if isinstance(value, Tensor) and not value.is_sparse}
        return {"the weight": self.param} | state


class Way(enum.Enum):
    KERNEL = enum.auto()
    OFFLOAD = enum.auto()
    TORCH = enum.auto()
    REFUSED = enum.auto()


class Route(NamedTuple):
    way: Way
    reason: str = ""  # why not a kernel


def route(work: Work) -> Route:
    """Where the parameter's next step runs. It changes nothing, and the state need not be made or converted yet."""
    param, settings = work.param, work.settings
    refusal = sparse.refusal(param, work.grad, settings) or settings.family._refusal(param)
    if refusal is not None:
        return Route(Way.REFUSED, refusal)
    if is_locked_by_inference_mode(local(param)):
        return Route(Way.REFUSED, "the weight is an inference tensor, which only inference mode may update: clone it")
    if settings.offloads(param):
        reason = _obstacle_to_offload(work)
        return Route(Way.REFUSED, f"offload=True cannot work here: {reason}") if reason else Route(Way.OFFLOAD)
    reason = torch_reason(work)
    if reason is None:
        return Route(Way.KERNEL)
    option = _option_that_needs_kernels(param, settings)
    if option:
        return Route(Way.REFUSED, f"{option} needs goptim's kernels, but it takes torch's path: {reason}")
    return Route(Way.TORCH, reason)


def torch_reason(work: Work) -> str | None:
    """Why no kernel takes the parameter, or None if one does."""
    param, settings = work.param, work.settings
    written = work.written()
    tensors = written | {"the gradient": sparse.parts(work.grad)[1]}
    sharded_alike = written if shards.will_be_placed(param, work.grad) else tensors
    reason = settings.needs_torch() or shards.mismatch(param, sharded_alike.values())
    if work.grad.is_sparse:
        reason = reason or sparse.torch_reason(param, work.grad, settings)
    if reason:
        return reason
    for name, tensor in tensors.items():
        shard = local(tensor)
        reason = unreadable(shard)
        if reason:
            return f"{name} {reason}"
        if name in written and (shard.is_neg() or shard.is_conj()):
            return f"{name} is a lazily negated or conjugated view"
    if param.dtype.to_real() not in FLOAT_DTYPES:
        return f"the weight is {param.dtype}"
    if param.is_complex() and not settings.family._complex_as_reals:
        return "the weight is complex, and this rule does not step its two parts separately"
    if not settings.rule.element_wise and (param.is_mps or is_dtensor(param)):
        return "this rule is not element-wise, so its kernels need the whole weight on the CPU"
    if param.is_mps:
        weight, *others = (_plain(materialised(local(tensor))) for tensor in tensors.values())
        wanted = [formats.wanted(slot, param, settings).dtype for slot in settings.rule.slots]
        return metal.refusal(weight, others, wanted)
    return None


def _obstacle_to_offload(work: Work) -> str | None:
    param, written = work.param, work.written()
    sharded_alike = [*written.values(), *[work.grad] * (not shards.will_be_placed(param, work.grad))]
    reason = work.settings.needs_torch() or shards.mismatch(param, sharded_alike)
    if reason:
        return reason
    weight, grad = local(param), local(work.grad)
    for name, tensor in {"the weight": weight, "the gradient": grad}.items():
        if not ring.shared.link.reaches(tensor):
            return f"{name} is a {type(tensor).__name__} on {tensor.device}, not a plain tensor on the accelerator"
    if grad.device != weight.device:
        return f"the gradient is on {grad.device}, but the weight is on {weight.device}"
    for name, tensor in written.items():
        if local(tensor).is_neg() or local(tensor).is_conj():
            return f"{name} is a lazily negated or conjugated view"
    return None if param.dtype.to_real() in FLOAT_DTYPES else f"the weight is {param.dtype}"


def unreadable(tensor: Tensor) -> str | None:
    """Why the library cannot read a tensor that is not a DTensor, as a predicate."""
    if type(tensor) not in PLAIN_TYPES:
        return f"is a {type(tensor).__name__}, a subclass that goptim does not know"
    if not (tensor.is_cpu or tensor.is_mps):
        return f"is on {tensor.device.type}"
    if tensor.layout != torch.strided or tensor.is_nested or not has_storage(tensor):
        return "is not a strided view of a storage"
    return None


def _option_that_needs_kernels(param: Tensor, settings: Settings) -> str | None:
    """An option of ours that matters for this parameter, and that torch's path cannot honour."""
    wanted = [formats.wanted(slot, param, settings) for slot in settings.rule.slots]
    if any(slot_format.needs_kernel for slot_format in wanted):
        return f"state_dtype={settings.state_dtype}"
    dtypes = [param.dtype.to_real(), *(slot_format.dtype for slot_format in wanted)]
    if settings.rounding != "nearest" and any(dtype in NARROW_DTYPES for dtype in dtypes):
        return f"rounding={settings.rounding!r}"
    return None


def _plain(tensor: Tensor) -> Tensor:
    return as_residuals(as_real(tensor))


def operand(tensor: Tensor) -> Operand:
    real = _plain(local(tensor))
    return metal.describe(real) if real.is_mps else library.cpu_operand(real)


def row(work: Work) -> Row:
    """The row of a parameter that takes a kernel, once its state is conformed."""
    rule = work.settings.rule
    held = shards.with_flat_scales(work.state, rule) if is_dtensor(work.param) else work.state
    state = {key: operand(held[key]) for key, _ in rule.fields if key in held}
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
