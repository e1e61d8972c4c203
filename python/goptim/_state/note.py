"""What a checkpoint remembers of its run beyond torch's keys.

The note is in attributes of the dictionary, as a module's state dict keeps its versions. A key would not do: a
distributed load requires every key of the optimizer's to be in the checkpoint.
"""

import ast
import contextlib
import operator
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from . import bitsandbytes, compensation, int8
from .options import NAMES, checked

Checkpoint = dict[str, Any]

_OPTIONS, _COUNT = "goptim_options", "goptim_count"


class Note(NamedTuple):
    options: Mapping[str, Any]  # those that were not at their defaults
    iterations: int | None = None  # their count, if that keyed the rounding noise


def with_note(checkpoint: Checkpoint, note: Note) -> Checkpoint:
    if not note.options and note.iterations is None:
        return checkpoint
    noted = OrderedDict(checkpoint)
    setattr(noted, _OPTIONS, {name: described(value) for name, value in note.options.items()})
    if note.iterations is not None:
        setattr(noted, _COUNT, note.iterations)
    return noted


def note_of(checkpoint: Checkpoint) -> Note | None:
    """None if the note was lost, or the run had nothing to note. Its options are not checked."""
    if not hasattr(checkpoint, _OPTIONS):
        return None
    count = getattr(checkpoint, _COUNT, None)
    options = {name: _parsed(text) for name, text in getattr(checkpoint, _OPTIONS).items()}
    return Note(options, None if count is None else operator.index(count))


def described(value: Any) -> str:
    """As text, since `torch.load` takes few other types."""
    return repr(value) if isinstance(value, str) else str(value)


def _parsed(text: str) -> Any:
    """A dtype or an infinity stays text, which its option's check takes."""
    with contextlib.suppress(ValueError, SyntaxError):
        return ast.literal_eval(text)
    return text


def understood(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The noted options in their clean form, and why each of the others is not. A later release may have more."""
    clean, reasons = {}, {}
    for name, value in options.items():
        if name not in NAMES:
            reasons[name] = "this version of goptim has no such option"
            continue
        try:
            clean[name] = checked(name, value)
        except (TypeError, ValueError) as error:
            reasons[name] = str(error)
    return clean, reasons


def evident_options(checkpoint: Checkpoint) -> dict[str, Any]:
    """Those that show in the state, and that no group accounts for."""
    options: dict[str, Any] = {}
    for group in checkpoint["param_groups"]:
        states = [checkpoint["state"].get(key) or {} for key in group["params"]]
        if "rounding" not in group and any(map(compensation.is_held, states)):
            options["rounding"] = "compensated"
        if "state_dtype" not in group and any(int8.is_held(one) or bitsandbytes.is_8_bit(one) for one in states):
            options["state_dtype"] = torch.int8
    return options
