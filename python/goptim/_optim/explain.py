"""Which kernel each parameter takes."""

from typing import NamedTuple

import torch

from .._runtime import library as _library
from .._runtime.tensors import is_dtensor
from .._step import route as _route
from .._step import torch_path as _fallback
from .base import NativeOptimizer


class Route(NamedTuple):
    name: str
    backend: str  # an instruction set, "metal", "torch", or "refused" if a step would raise
    reason: str  # why not the usual kernel; otherwise empty


class Routes(list[Route]):
    """A list that prints as a table."""

    def __repr__(self) -> str:
        rows = [Route(*Route._fields), *self]
        name_width, backend_width = (max(len(row[column]) for row in rows) for column in (0, 1))
        return "\n".join(f"{r.name:{name_width}}  {r.backend:{backend_width}}  {r.reason}".rstrip() for r in rows)


def unwrapped(optimizer: object) -> NativeOptimizer:
    """The goptim optimizer inside the wrappers of Accelerate, Lightning, DeepSpeed or ZeroRedundancyOptimizer."""
    inner = optimizer
    while (wrapped := _wrapped(inner)) is not None and wrapped is not inner:
        inner = wrapped
    if not isinstance(inner, NativeOptimizer):
        raise TypeError(f"expected a goptim optimizer, but got {type(inner).__module__}.{type(inner).__qualname__}")
    return inner


def _wrapped(optimizer: object) -> object:
    return getattr(optimizer, "optimizer", None) or getattr(optimizer, "optim", None)


def explain(opt: torch.optim.Optimizer) -> Routes:
    """One record per parameter: its name, the back end of its next step, and the reason if that is not a kernel.

    A parameter is named by its position unless the optimizer was given `model.named_parameters()`.
    """
    optimizer, routes = unwrapped(opt), Routes()
    for position, name, param, settings in optimizer._named(optimizer._everything()):
        # A gradient that is only sharded differently is redistributed before it is read.
        grad = param if param.grad is None or (is_dtensor(param) and is_dtensor(param.grad)) else param.grad
        work = _route.Work(position, name, param, grad, optimizer.state.get(param, {}), settings)
        with torch.no_grad():
            routes.append(Route(name, *_backend(work)))
    return routes


def _backend(work: _route.Work) -> tuple[str, str]:
    param, settings = work.param, work.settings
    if work.grad.layout != torch.strided:
        return "refused", settings.rule.sparse_error
    option = _fallback.unsupported_option(param, settings)
    if settings.state_dtype == torch.int8 and (is_dtensor(param) or (param.is_mps and option)):
        return "refused", "state_dtype=torch.int8 needs whole tensors on the CPU"
    if reason := _route.torch_reason(work):
        return ("refused", f"{reason}, and torch's path lacks {option}") if option else ("torch", reason)
    if param.is_mps:
        return "metal", ""
    stored = work.written().values() if settings.state_dtype is None else [param]
    if torch.float64 in (settings.state_dtype, *(tensor.dtype.to_real() for tensor in (work.grad, *stored))):
        return "portable", "float64 arithmetic has one kernel for every CPU"
    return _library.isa(), ""
