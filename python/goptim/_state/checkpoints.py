"""Carries a checkpoint's state whole through torch's loader, and keeps torch's own optimizers from misreading it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._runtime.rules import COMPENSATION, COUNTER
from . import bitsandbytes, int8, slots
from .floats import State, StateError
from .note import Checkpoint
from .settings import Group, Settings

# Torch's fused kernels check no shapes, and would take 8-bit codes for moments. Its other steps refuse them. So a fused
# group with such state is saved with this in place of True: torch finds it false, and we know it by its type.
_FUSED_IN_GOPTIM_ONLY = 0


@dataclass
class _Sealed:
    """Carries a parameter's state through torch's loader, which would cast its tensors to the weight's dtype."""

    state: State


def _states(checkpoint: Checkpoint, group: Group) -> Iterator[State]:
    return (checkpoint["state"].get(key) or {} for key in group["params"])


def unfuse_8_bit_groups(checkpoint: Checkpoint) -> None:
    for group in checkpoint["param_groups"]:
        if group.get("fused") and any(map(int8.is_held, _states(checkpoint, group))):
            group["fused"] = _FUSED_IN_GOPTIM_ONLY


def fits(checkpoint: Checkpoint, groups: list[Group]) -> bool:
    return [len(group["params"]) for group in checkpoint["param_groups"]] == [len(group["params"]) for group in groups]


def merged_groups(checkpoint: Checkpoint, groups: list[Group]) -> list[Group]:
    """The groups as the load will leave them, with the optimizer's own parameters."""
    merged = []
    for saved, own in zip(checkpoint["param_groups"], groups, strict=True):
        # What a checkpoint from another optimizer does not mention stays as it is, but a count goes with its state.
        group = {key: value for key, value in own.items() if key != COUNTER} | saved | {"params": own["params"]}
        if type(saved.get("fused")) is int and any(map(int8.is_held, _states(checkpoint, saved))):
            group["fused"] = True
        if any(map(bitsandbytes.is_theirs, _states(checkpoint, saved))):
            group = bitsandbytes.followed(group)
        merged.append(group)
    return merged


def sealed(checkpoint: Checkpoint, merged: list[Group], settings_of: Callable[[Group], Settings]) -> Checkpoint:
    """The checkpoint with those groups, and each parameter's state converted and hidden from torch's loader."""
    states, groups = dict(checkpoint["state"]), []
    for saved, group in zip(checkpoint["param_groups"], merged, strict=True):
        settings = settings_of(group)
        groups.append(group | {"params": saved["params"]})
        for key, param in zip(saved["params"], group["params"], strict=True):
            state = checkpoint["state"].get(key)
            if not state:
                continue
            try:
                states[key] = _Sealed(_loaded(state, param, settings.family.for_param(settings, param)))
            except StateError as error:
                raise RuntimeError(f"parameter {key}: {error}") from None
    return checkpoint | {"state": states, "param_groups": groups}


def unseal(states: dict[Any, Any]) -> None:
    for param, value in states.items():
        if isinstance(value, _Sealed):
            states[param] = value.state


def _loaded(saved: State, param: Tensor, settings: Settings) -> State:
    """A checkpoint's state for one parameter, on its device, and sharing no memory with the checkpoint."""
    state = bitsandbytes.translated(saved, param, settings) if bitsandbytes.is_theirs(saved) else saved
    state = slots.conformed(state, param, settings, loading=True)
    placed = {COUNTER, int8.VERSION_KEY, *(scalar.name for scalar in settings.rule.scalars)}
    for key, value in state.items():
        if isinstance(value, Tensor):
            device = value.device if key in placed or settings.offloads(param) else param.device
            viewed = key == COMPENSATION and getattr(saved.get(key), "dtype", None) == torch.uint8
            state[key] = value.detach().to(device, copy=viewed or value is saved.get(key))
    return state
