"""Carries a checkpoint's state whole through torch's loader, and keeps torch's own optimizers from misreading it."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._runtime.rules import COMPENSATION, COUNTER
from . import bitsandbytes, foreign, int8, slots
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


def held_by(optimizer: Optimizer) -> Checkpoint:
    """Its own state and groups, in the form of a checkpoint whose keys are the parameters."""
    return {"state": optimizer.state, "param_groups": optimizer.param_groups}


def unfuse_8_bit_groups(checkpoint: Checkpoint) -> None:
    for group in checkpoint["param_groups"]:
        if group.get("fused") and any(map(int8.is_held, _states(checkpoint, group))):
            group["fused"] = _FUSED_IN_GOPTIM_ONLY


def unfuse_groups_of_wrapper(wrapper: Optimizer, settings_of: Callable[[Group], Settings]) -> None:
    """For one that saves groups of its own with every rank's state. This rank may hold none that is 8-bit."""
    for group in wrapper.param_groups:
        if group.get("fused") and settings_of(group).options.state_dtype == torch.int8:
            group["fused"] = _FUSED_IN_GOPTIM_ONLY


def fits(checkpoint: Checkpoint, groups: list[Group]) -> bool:
    return [len(group["params"]) for group in checkpoint["param_groups"]] == [len(group["params"]) for group in groups]


def merged_groups(checkpoint: Checkpoint, optimizer: Optimizer, own_keys: Collection[str]) -> list[Group]:
    """The groups as the load will leave them, with the optimizer's own parameters.

    A key of another rule's is refused, unless it is among the program's `own_keys`.
    """
    merged = []
    for saved, own in zip(checkpoint["param_groups"], optimizer.param_groups, strict=True):
        foreign.refuse_other_rules(saved, {*optimizer.defaults, *own_keys}, type(optimizer).__name__)
        # What a checkpoint from another optimizer does not mention stays as it is, but a count goes with its state.
        group = {key: value for key, value in own.items() if key != COUNTER} | saved | {"params": own["params"]}
        if type(saved.get("fused")) is int and any(map(int8.is_held, _states(checkpoint, saved))):
            group["fused"] = True
        if any(map(bitsandbytes.is_theirs, _states(checkpoint, saved))):
            group = bitsandbytes.followed(group)
        merged.append(group)
    return merged


def sealed(
    checkpoint: Checkpoint, merged: list[Group], settings_of: Callable[[Group], Settings], defaults: Group
) -> Checkpoint:
    """The checkpoint with those groups, and each parameter's state converted and hidden from torch's loader."""
    states, groups = dict(checkpoint["state"]), []
    for saved, group in zip(checkpoint["param_groups"], merged, strict=True):
        settings = settings_of(group)
        groups.append(group | {"params": saved["params"]})
        for key, param in zip(saved["params"], group["params"], strict=True):
            if state := checkpoint["state"].get(key):
                states[key] = _Sealed(_loaded(key, state, param, settings, defaults))
    return checkpoint | {"state": states, "param_groups": groups}


def translate_in_place(optimizer: Optimizer, merged: list[Group], settings_of: Callable[[Group], Settings]) -> None:
    """Ends a load that filled in the state directly. Any state but bitsandbytes' is for the step to check."""
    members = [(param, group) for group in merged for param in group["params"]]
    states = {
        param: _loaded(position, optimizer.state[param], param, settings_of(group), optimizer.defaults)
        for position, (param, group) in enumerate(members)
        if bitsandbytes.is_theirs(optimizer.state.get(param) or {})
    }
    optimizer.state.update(states)
    for own, group in zip(optimizer.param_groups, merged, strict=True):
        own.update(group)


def unseal(states: dict[Any, Any]) -> None:
    for param, value in states.items():
        if isinstance(value, _Sealed):
            states[param] = value.state


def _loaded(name: int | str, saved: State, param: Tensor, settings: Settings, defaults: Group) -> State:
    """A checkpoint's state for one parameter, on its device, and sharing no memory with the checkpoint."""
    settings = settings.family.for_param(settings, param)
    try:
        state = bitsandbytes.translated(saved, param, settings, defaults) if bitsandbytes.is_theirs(saved) else saved
        state = slots.conformed(state, param, settings, loading=True)
    except StateError as error:
        raise RuntimeError(f"parameter {name}: {error}") from None
    placed = {COUNTER, int8.VERSION_KEY, *(scalar.name for scalar in settings.rule.scalars)}
    for key, value in state.items():
        if isinstance(value, Tensor):
            device = value.device if key in placed or settings.offloads(param) else param.device
            viewed = key == COMPENSATION and getattr(saved.get(key), "dtype", None) == torch.uint8
            state[key] = value.detach().to(device, copy=viewed or value is saved.get(key))
        else:
            state[key] = _copied(value, param.device)
    return state


def _copied(value: Any, device: torch.device) -> Any:
    """A subclass may keep containers in the state, which torch's loader rebuilds on the parameter's device."""
    if type(value) is dict:
        return {key: _copied(member, device) for key, member in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_copied(member, device) for member in value)
    return value.detach().to(device, copy=True) if isinstance(value, Tensor) else value
