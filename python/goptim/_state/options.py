"""goptim's own options, each declared once, with its default and its check."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple, get_type_hints

import torch
from torch import Tensor

STATE_DTYPES = (None, torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int8)
ROUNDINGS = ("auto", "nearest", "stochastic", "compensated")


def _state_dtype(name: str, state_dtype: Any) -> Any:
    if isinstance(state_dtype, str):  # as a configuration file gives it
        named = getattr(torch, state_dtype.removeprefix("torch."), None)
        state_dtype = named if isinstance(named, torch.dtype) else state_dtype
    if state_dtype not in STATE_DTYPES:
        raise ValueError(f"Invalid {name}: {state_dtype!r}. Use one of {', '.join(map(str, STATE_DTYPES))}")
    return state_dtype


def _rounding(name: str, rounding: Any) -> str:
    if rounding not in ROUNDINGS:
        raise ValueError(f"Invalid {name}: {rounding!r}. Use one of {', '.join(map(repr, ROUNDINGS))}")
    return str(rounding)


def _flag(name: str, flag: Any) -> bool:
    if flag not in (True, False):
        raise ValueError(f"Invalid {name}: {flag!r}. Use True or False")
    return bool(flag)


def _seed(name: str, seed: Any) -> int:
    try:
        whole = int(seed) if isinstance(seed, float) and seed.is_integer() else operator.index(seed)
    except TypeError:
        raise ValueError(f"Invalid {name}: {seed!r}. It must be an integer") from None
    if not -(2**63) <= whole < 2**64:
        raise ValueError(f"Invalid {name}: {seed}. It must fit in 64 bits")
    return whole % 2**64


def _limit(name: str, limit: Any) -> float | None:
    number = 0.0 if limit is None else float(limit)
    if not number >= 0:
        raise ValueError(f"Invalid {name}: {limit}. It must be above 0, or 0 or None for no clipping")
    return number or None  # 0 means off in Hugging Face's Trainer


class Options(NamedTuple):
    """Constructors, attributes, group keys, pickles and the checkpoint's note all follow from these fields."""

    state_dtype: Annotated[torch.dtype | None, _state_dtype] = None
    bias_correction: Annotated[bool, _flag] = True
    max_grad_norm: Annotated[float | None, _limit] = None
    rounding: Annotated[str, _rounding] = "auto"
    seed: Annotated[int, _seed] = 0
    offload: Annotated[bool, _flag] = False
    lazy: Annotated[bool, _flag] = False


DEFAULTS = Options()
NAMES = frozenset(Options._fields)
OF_WHOLE_OPTIMIZER = ("max_grad_norm", "seed")
"""A group may override any other."""

_PLACES = {name: place for place, name in enumerate(Options._fields)}
_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    name: hint.__metadata__[0] for name, hint in get_type_hints(Options, include_extras=True).items()
}


def checked(name: str, value: Any) -> Any:
    """An option's value in its clean form, or a ValueError."""
    return _CHECKS[name](name, value)


def overridden(options: Options, values: Mapping[str, Any], names: frozenset[str] = NAMES) -> Options:
    """The options with those of the values that have one of these names."""
    if values.keys().isdisjoint(names):
        return options
    fields: list[Any] = list(options)
    for name in values.keys() & names:
        fields[_PLACES[name]] = _CHECKS[name](name, values[name])
    return Options(*fields)


def unscaling_factor(div_scale: float | Tensor | None) -> float:
    """What gradients are multiplied by."""
    if div_scale is None:
        return 1.0
    divisor = float(div_scale)
    if divisor == -1:
        return 1.0
    if not 0 < divisor < math.inf:
        raise ValueError(f"Invalid div_scale: {divisor}. It must be finite and above 0, or None or -1 for no scaling")
    return 1 / divisor
