"""Loads a checkpoint whole, through torch's loader, and remembers the options that it was saved with."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._runtime.rules import COMPENSATION, COUNTER
from . import int8, slots
from .floats import State, StateError
from .settings import Group, Settings

_OPTIONS_ATTRIBUTE = "goptim_options"


@dataclass
class _Sealed:
    """Carries a parameter's state through torch's loader, which would cast its tensors to the weight's dtype."""

    state: State


def with_options(checkpoint: dict[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Records the options in an attribute, as a module's state dict records its versions.

    A key would not do: a distributed load requires every key of the optimizer's to be in the checkpoint.
    """
    if not options:
        return checkpoint
    marked = OrderedDict(checkpoint)
    setattr(marked, _OPTIONS_ATTRIBUTE, {name: _described(value) for name, value in options.items()})
    return marked


def _described(value: Any) -> str:
    """As text, since `torch.load` takes few other types."""
    return repr(value) if isinstance(value, str) else str(value)


def warn_of_dropped_options(checkpoint: dict[str, Any], groups: list[Group], unset: list[str]) -> None:
    """Names those of the `unset` options that the saved run had set. One that is written in every group is set."""
    saved = _evident_options(checkpoint) | getattr(checkpoint, _OPTIONS_ATTRIBUTE, {})
    merged = [group | other for group, other in zip(groups, checkpoint.get("param_groups", ()), strict=False)]
    dropped = [name for name in sorted(unset) if name in saved and any(name not in group for group in merged)]
    if dropped:
        options = " and ".join(f"{name}={saved[name]}" for name in dropped)
        warnings.warn(
            f"the checkpoint's run had {options}, but this optimizer was made without, and will go on without. "
            "Loading does not restore goptim's options: pass them to the constructor",
            stacklevel=3,
        )


def _evident_options(checkpoint: dict[str, Any]) -> dict[str, str]:
    """Those that show in the state, for a checkpoint that is older than the record or has lost it."""
    options = {}
    for group in checkpoint.get("param_groups", ()):
        states = [checkpoint.get("state", {}).get(key) or {} for key in group["params"]]
        if "rounding" not in group and any(COMPENSATION in state for state in states):
            options["rounding"] = _described("compensated")
        if "state_dtype" not in group and any(int8.VERSION_KEY in state for state in states):
            options["state_dtype"] = _described(torch.int8)
    return options


def sealed(checkpoint: dict[str, Any], groups: list[Group], settings_of: Callable[[Group], Settings]) -> dict[str, Any]:
    """The checkpoint with each parameter's state converted, and hidden from torch's loader."""
    saved_groups, states = checkpoint["param_groups"], dict(checkpoint["state"])
    if [len(group["params"]) for group in saved_groups] != [len(group["params"]) for group in groups]:
        return checkpoint  # for torch to refuse
    # What a checkpoint from another optimizer does not mention stays as it is, but a count goes with its state.
    kept = [{key: value for key, value in group.items() if key != COUNTER} for group in groups]
    saved_groups = [group | saved for saved, group in zip(saved_groups, kept, strict=True)]
    for saved, group in zip(saved_groups, groups, strict=True):
        settings = settings_of(saved)
        for key, param in zip(saved["params"], group["params"], strict=True):
            state = checkpoint["state"].get(key)
            if not state:
                continue
            try:
                states[key] = _Sealed(_loaded(state, param, settings.family.for_param(settings, param)))
            except StateError as error:
                raise RuntimeError(f"parameter {key}: {error}") from None
    return checkpoint | {"state": states, "param_groups": saved_groups}


def unseal(states: dict[Any, Any]) -> None:
    for param, value in states.items():
        if isinstance(value, _Sealed):
            states[param] = value.state


def _loaded(saved: State, param: Tensor, settings: Settings) -> State:
    """A checkpoint's state for one parameter, on its device, and sharing no memory with the checkpoint."""
    state = slots.conformed(saved, param, settings, loading=True)
    placed = {COUNTER, int8.VERSION_KEY, *(scalar.name for scalar in settings.rule.scalars)}
    for key, value in state.items():
        if isinstance(value, Tensor):
            device = value.device if key in placed or settings.offloads(param) else param.device
            state[key] = value.detach().to(device, copy=value is saved.get(key) or key == COMPENSATION)
    return state
