"""Finds the optimizer inside another object."""

from collections.abc import Iterator

from torch.optim import LBFGS, Optimizer

from .._patch import guests
from .base import NativeOptimizer


def inside_framework(wrapper: object) -> NativeOptimizer:
    """Looks through the wrappers of Accelerate, Lightning, DeepSpeed and ZeroRedundancyOptimizer, and no others.

    One such as Opacus's or Lookahead has work of its own to do in each step, which must not be bypassed.
    """
    inner = _innermost(wrapper)
    if isinstance(inner, LBFGS):
        raise TypeError("LBFGS needs all of the gradients at once, so it cannot step in the backward pass")
    if not isinstance(inner, NativeOptimizer):
        raise TypeError(f"expected a goptim optimizer, but got {type(inner).__module__}.{type(inner).__qualname__}")
    return inner


def inside_anything(wrapper: object) -> list[Optimizer]:
    """The innermost optimizers that an object holds, directly or through other optimizers."""
    held = list(_held(wrapper, set()))
    if not held:
        raise TypeError(f"expected an optimizer, but got {type(wrapper).__module__}.{type(wrapper).__qualname__}")
    return held


def _innermost(wrapper: object) -> object:
    inner = getattr(wrapper, "optimizer", None) or getattr(wrapper, "optim", None)
    return wrapper if inner is None or inner is wrapper else _innermost(inner)


def _held(wrapper: object, seen: set[int]) -> Iterator[Optimizer]:
    inner = _innermost(wrapper)
    if id(inner) in seen:
        return
    seen.add(id(inner))
    if isinstance(inner, NativeOptimizer) or (isinstance(inner, Optimizer) and guests.patched_class(inner)):
        yield inner
        return
    members = list(_stepping_members(inner))
    held = [optimizer for member in members for optimizer in _held(member, seen)]
    yield from held
    if isinstance(inner, Optimizer) and not any(isinstance(member, Optimizer) for member in (*held, *members)):
        yield inner


def _stepping_members(holder: object) -> Iterator[object]:
    for attribute in getattr(holder, "__dict__", {}).values():
        members = list(attribute.values()) if isinstance(attribute, dict) else attribute
        for member in members if isinstance(members, list | tuple) else [members]:
            if member is not holder and callable(getattr(member, "step", None)):
                yield member
