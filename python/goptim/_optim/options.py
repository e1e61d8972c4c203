"""goptim's options as keywords and attributes of an optimizer. `_state/options.py` declares them."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any, ClassVar, get_type_hints

import torch

from .._state.options import DEFAULTS, NAMES, Options, checked, overridden
from .._state.settings import Family
from .._step.groups import Groups


class _NotGiven:
    """An option that was given, to the constructor or later, is an attribute of the instance, and hides this."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, optimizer: "WithOptions | None", _: type) -> Any:
        default = getattr(DEFAULTS, self._name)
        return default if optimizer is None else optimizer._restored.get(self._name, default)


class WithOptions(torch.optim.Optimizer):
    """They are not among the defaults: a key in the groups would break loading torch's distributed checkpoints."""

    _family: ClassVar[Family]
    _moments_like_weight = False

    _restored: Mapping[str, Any] = {}
    """The options that a checkpoint brought. One that was given wins."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if is_ours(cls) and "__init__" in vars(cls) and hasattr(cls, "_family"):
            _spell_out_options(cls.__init__, cls._family)

    def _construct(self, base: type[torch.optim.Optimizer], arguments: Mapping[str, Any], **changed: Any) -> None:
        """Takes a constructor's `locals()`, which are goptim's `options` and the arguments of torch's class."""
        self._set_options(arguments["options"])
        torchs = {name: value for name, value in arguments.items() if name not in ("self", "options")}
        base.__init__(self, **torchs | changed)

    def _set_options(self, options: Mapping[str, Any]) -> None:
        for name, value in options.items():
            if name not in NAMES or name in self._family.lacks:
                raise TypeError(f"{type(self).__name__}.__init__() got an unexpected keyword argument {name!r}")
            setattr(self, name, checked(name, value))

    def _options(self) -> Options:
        restored = overridden(DEFAULTS, self._restored) if self._restored else DEFAULTS
        return overridden(restored, self.__dict__)

    def _changed_options(self) -> dict[str, Any]:
        """Those that are not at their defaults."""
        return {name: value for name, value in self._options()._asdict().items() if value != getattr(DEFAULTS, name)}

    @functools.cached_property
    def _clock(self) -> dict[str, Any]:
        """`count` is of the iterations so far, and keys the rounding noise of a rule that counts no steps.

        With `step_in_backward` an iteration is many steps. After its first, `before` has the keys of each group that it
        moved on, by the group's identity. It is a dict so that the native step can commit it.
        """
        return {"count": 0, "before": None}

    def _groups(self, iteration: int = 1) -> Groups:
        return Groups(self, self._family, self._options(), iteration, self._moments_like_weight)

    def __repr__(self) -> str:
        name, _, groups = super().__repr__().partition("\n")
        lines = [f"goptim's {option}: {value}" for option, value in self._changed_options().items()]
        return "\n".join(["goptim." * is_ours(type(self)) + name, *lines, groups])


for _name in NAMES:
    setattr(WithOptions, _name, _NotGiven(_name))


def is_ours(cls: type) -> bool:
    return cls.__module__.startswith(f"{__package__}.")


def _spell_out_options(constructor: Any, family: Family) -> None:
    """Shows `**options` to `inspect.signature` and `help` as the keywords that this class takes."""
    signature, types = inspect.signature(constructor), get_type_hints(Options)
    named = [one for one in signature.parameters.values() if one.kind is not one.VAR_KEYWORD]
    offered = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=types[name])
        for name, default in DEFAULTS._asdict().items()
        if name not in family.lacks and name not in signature.parameters
    ]
    if "options" in signature.parameters:
        constructor.__signature__ = signature.replace(parameters=named + offered)
