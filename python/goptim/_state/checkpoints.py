"""Loads a checkpoint whole, through torch's loader."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .._runtime.rules import COMPENSATION, COUNTER
from . import int8, slots
from .floats import State
from .settings import Group, Settings


@dataclass
class _Sealed:
    """Carries a parameter's state through torch's loader, which would cast its tensors to the weight's dtype."""

    state: State


def sealed(checkpoint: dict[str, Any], groups: list[Group], settings_of: Callable[[Group], Settings]) -> dict[str, Any]:
    """The checkpoint with each parameter's state converted, and hidden from torch's loader."""
    saved_groups, states = checkpoint["param_groups"], dict(checkpoint["state"])
    if [len(group["params"]) for group in saved_groups] != [len(group["params"]) for group in groups]:
        return checkpoint  # for torch to refuse
    # What a checkpoint from another optimizer does not mention stays as it is.
    saved_groups = [group | saved for saved, group in zip(saved_groups, groups, strict=True)]
    for saved, group in zip(saved_groups, groups, strict=True):
        settings = settings_of(saved)
        for key, param in zip(saved["params"], group["params"], strict=True):
            state = checkpoint["state"].get(key)
            if not state:
                continue
            try:
                states[key] = _Sealed(_loaded(state, param, settings))
            except RuntimeError as error:
                raise blamed(error, f"parameter {key}") from None
    return checkpoint | {"state": states, "param_groups": saved_groups}


def unseal(states: dict[Any, Any]) -> None:
    for param, value in states.items():
        if isinstance(value, _Sealed):
            states[param] = value.state


def blamed(error: RuntimeError, name: str) -> RuntimeError:
    """Puts a parameter's name in front of an error that is about it. Torch's own kinds of error stay as they are."""
    return RuntimeError(f"{name}: {error}") if type(error) is RuntimeError else error


def _loaded(saved: State, param: Tensor, settings: Settings) -> State:
    """A checkpoint's state for one parameter, on its device, and sharing no memory with the checkpoint."""
    state = slots.conformed(saved, param, settings, loading=True)
    placed = {COUNTER, int8.VERSION_KEY, *(scalar.name for scalar in settings.rule.scalars)}
    for key, value in state.items():
        if isinstance(value, Tensor):
            device = value.device if key in placed or settings.offloads(param) else param.device
            state[key] = value.detach().to(device, copy=value is saved.get(key) or key == COMPENSATION)
    return state
