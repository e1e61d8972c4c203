"""Finds the goptim optimizer inside another object."""

from collections.abc import Iterator

from torch.optim import Optimizer

from .._patch import guests
from .base import NativeOptimizer


def inside_framework(wrapper: object) -> NativeOptimizer:
    """Looks through the wrappers of Accelerate, Lightning, DeepSpeed and ZeroRedundancyOptimizer, and no others.

    One such as Opacus's or Lookahead has work of its own to do in each step, which must not be bypassed.
    """
    inner = _innermost(wrapper)
    if not isinstance(inner, NativeOptimizer):
        raise TypeError(f"expected a goptim optimizer, but got {type(inner).__module__}.{type(inner).__qualname__}")
    return inner


def inside_anything(wrapper: object) -> list[Optimizer]:
    """The goptim or patched optimizers that an object holds, directly or through other optimizers."""
    return list(dict.fromkeys(_held(wrapper, set()))) or [inside_framework(wrapper)]


def _innermost(wrapper: object) -> object:
    inner = getattr(wrapper, "optimizer", None) or getattr(wrapper, "optim", None)
    return wrapper if inner is None or inner is wrapper else _innermost(inner)


def _held(wrapper: object, seen: set[int]) -> Iterator[Optimizer]:
    if id(wrapper) in seen:
        return
    seen.add(id(wrapper))
    inner = _innermost(wrapper)
    if isinstance(inner, NativeOptimizer) or (isinstance(inner, Optimizer) and guests.patched_class(inner)):
        yield inner
        return
    for attribute in getattr(inner, "__dict__", {}).values():
        members = list(attribute.values()) if isinstance(attribute, dict) else attribute
        for member in members if isinstance(members, list | tuple) else [members]:
            if callable(getattr(member, "step", None)):
                yield from _held(member, seen)
