"""Decides where a parameter steps, and reduces its tensors to what the native library reads."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from .._runtime import metal as _metal
from .._runtime.library import Operand, Row
from .._runtime.tensors import as_real, is_dtensor, local, materialised
from .._runtime.torch_private import PLAIN_TYPES
from .._state import slots as _state
from .._state.settings import NARROW_DTYPES, Settings

_FLOAT_DTYPES = (torch.float32, torch.float64, *NARROW_DTYPES)


@dataclass
class Work:
    """One parameter's part in a step."""

    position: int
    name: str
    param: Tensor
    grad: Tensor
    state: _state.State
    settings: Settings

    def written(self) -> dict[str, Tensor]:
        """The weight and the state beside it, by the name that errors use."""
        keys = _state.row_keys(self.settings)[1:]
        return {"the weight": self.param} | {key: self.state[key] for key in keys if key in self.state}


def placed_like(param: Tensor, grad: Tensor) -> Tensor:
    """The gradient, sharded as its parameter is. This sums a Partial one across ranks."""
    if is_dtensor(param) and is_dtensor(grad) and grad.device_mesh == param.device_mesh:
        complete = not any(placement.is_partial() for placement in param.placements)
        if complete and grad.placements != param.placements:
            return grad.redistribute(placements=param.placements)
    return grad


def unreadable(tensor: Tensor) -> str | None:
    """Why the library cannot read a tensor that is not a DTensor, as a predicate."""
    if type(tensor) not in PLAIN_TYPES:
        return f"is a {type(tensor).__name__}, a subclass that goptim does not know"
    if not (tensor.is_cpu or tensor.is_mps):
        return f"is on {tensor.device.type}"
    if tensor.layout != torch.strided or tensor.is_nested or not torch._C._has_storage(tensor):
        return "is not a strided view of a storage"
    return None


def torch_reason(work: Work) -> str | None:
    """Why the parameter takes torch's path, or None if it takes a kernel."""
    if option := work.settings.needs_torch():
        return option
    written = work.written()
    tensors = written | {"the gradient": work.grad}
    if reason := _sharding_reason(work.param, tensors.values()):
        return reason
    for name, tensor in tensors.items():
        shard = local(tensor)
        if reason := unreadable(shard):
            return f"{name} {reason}"
        if name in written and (shard.is_neg() or shard.is_conj()):
            return f"{name} is a lazily negated or conjugated view"
    if work.param.dtype.to_real() not in _FLOAT_DTYPES:
        return f"the weight is {work.param.dtype}"
    if work.param.is_mps:
        weight, *others = (_plain(materialised(local(tensor))) for tensor in tensors.values())
        return _metal.refusal(weight, others)
    return None


def _sharding_reason(param: Tensor, tensors: Iterable[Tensor]) -> str | None:
    if not is_dtensor(param):
        return "a DTensor stands beside a plain weight" if any(map(is_dtensor, tensors)) else None
    if any(placement.is_partial() for placement in param.placements):
        return "the weight is a Partial DTensor"
    for tensor in tensors:
        if not is_dtensor(tensor) or (tensor.device_mesh, tensor.placements) != (param.device_mesh, param.placements):
            return "its tensors are not sharded alike"
    return None


def _plain(tensor: Tensor) -> Tensor:
    return _state.as_residuals(as_real(tensor))


def operand(tensor: Tensor) -> Operand:
    real = _plain(local(tensor))
    return _metal.describe(real) if real.is_mps else real


def row(work: Work) -> Row:
    state = map(work.state.get, _state.row_keys(work.settings))
    tensors = (work.param, materialised(local(work.grad)), *state)
    return (work.position, *(None if tensor is None else operand(tensor) for tensor in tensors))
