"""What a checkpoint remembers of its run beyond torch's keys.

The note is in attributes of the dictionary, as a module's state dict keeps its versions. A key would not do: a
distributed load requires every key of the optimizer's to be in the checkpoint.
"""

import ast
import contextlib
import operator
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from . import bitsandbytes, compensation, int8
from .options import DEFAULTS, NAMES, Options, checked

Checkpoint = dict[str, Any]

_OPTIONS, _COUNT = "goptim_options", "goptim_count"


class Note(NamedTuple):
    options: Mapping[str, Any]  # any other was at its default
    iterations: int | None = None  # their count, if that keyed the rounding noise


def with_note(checkpoint: Checkpoint, options: Options, evident: Collection[str], iterations: int | None) -> Checkpoint:
    """Every run gets one, so that a run with default options can be told from one whose note was lost.

    An option at its default is named only if it is `evident`: the state still shows the value that it had before.
    """
    named = [name for name in Options._fields if name in evident or getattr(options, name) != getattr(DEFAULTS, name)]
    noted = OrderedDict(checkpoint)
    setattr(noted, _OPTIONS, {name: described(getattr(options, name)) for name in named})
    if iterations is not None:
        setattr(noted, _COUNT, iterations)
    return noted


def note_of(checkpoint: Checkpoint) -> Note | None:
    """None if the note was lost, or the checkpoint is another library's. Its options are not checked."""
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
