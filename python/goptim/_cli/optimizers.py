"""What `check` and `bench` need in order to step any class in the table of optimizers."""

import inspect
from collections.abc import Mapping
from typing import Any, TypeVar

import torch

import goptim

from .._optim.base import NativeOptimizer
from .._optim.written import Optimizer
from .._runtime.rules import Rule

OPTIMIZERS: dict[str, type[NativeOptimizer]] = {
    name: member
    for name, member in inspect.getmembers(goptim, inspect.isclass)
    if issubclass(member, NativeOptimizer)
    and hasattr(member, "_family")
    and not issubclass(member, Optimizer)
    and member._family.name == name
}
"""The public classes by name, less those that only give a rule another constructor, and those written in Python."""

AnyOptimizer = TypeVar("AnyOptimizer", bound=torch.optim.Optimizer)


def rule_of(optimizer_class: type[NativeOptimizer], keywords: Mapping[str, Any]) -> Rule:
    defaults = {name: parameter.default for name, parameter in inspect.signature(optimizer_class).parameters.items()}
    return optimizer_class._family.rule(defaults | dict(keywords))


def ready(optimizer: AnyOptimizer) -> AnyOptimizer:
    """An optimizer that has a mode for evaluation steps only in the other."""
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer
