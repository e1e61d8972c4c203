"""The options of a parameter group, as one step reads them."""

import enum
import math
import operator
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .._runtime import library
from .._runtime.library import ROUNDINGS
from .._runtime.rules import Rule

STATE_DTYPES = (None, torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int8)

Group = dict[str, Any]


class TorchBatch(NamedTuple):
    """Parameters of one group that torch's operators step together. Each has one dtype, in all of its tensors."""

    group: Mapping[str, Any]
    params: list[Tensor]
    grads: list[Tensor]
    state: dict[str, list[Tensor]]  # by key
    fresh: bool  # whether the state was just made
    foreach: bool | None
    fused: bool | None
    scaling: Mapping[str, Tensor | None]  # GradScaler's `grad_scale` and `found_inf`, if a fused kernel reads them

    def keywords(self, *names: str) -> dict[str, Any]:
        """What most of torch's functions take, and these further options of the group."""
        return {
            "foreach": self.foreach,
            "maximize": self.group.get("maximize", False),
            **{name: self.group.get(name, False) for name in names},
            **self.scaling,
        }

    def has_complex(self) -> bool:
        return any(param.is_complex() for param in self.params)


class Sparse(enum.Enum):
    """What a sparse gradient does."""

    REFUSED = enum.auto()
    ROWS = enum.auto()  # steps the rows that it names
    EVERY_ROW = enum.auto()  # joins a sparse momentum, which moves every row that it has ever held


class Family:
    """What an optimizer class says about itself. All the rest comes from its rule's declaration in Go."""

    _sparse_error: ClassVar[str] = ""
    _dense_error: ClassVar[str] = ""
    """Torch's words for a gradient that it refuses. Most classes refuse no dense one."""

    _counter_is_int: ClassVar[bool] = False
    """Whether the state's `step` is a Python int rather than a tensor."""

    _pairs: ClassVar[Mapping[str, tuple[str, str]]] = {"betas": ("beta1", "beta2")}
    """The options that hold two of the rule's hyperparameters."""

    _complex_as_reals: ClassVar[bool] = True
    """Whether a complex weight steps as two real ones. If not, it takes torch's path, as complex numbers."""

    _examples: ClassVar[tuple[dict[str, Any], ...]] = ({},)
    """Keywords that between them reach each of its rules and branches, for `check` and the tests."""

    @staticmethod
    def _rule(group: Mapping[str, Any]) -> Rule:
        raise NotImplementedError

    @staticmethod
    def _for_param(settings: "Settings", param: Tensor) -> "Settings":
        """For a class whose rule or hyperparameters depend on the weight."""
        return settings

    @staticmethod
    def _refusal(param: Tensor) -> str | None:
        """Why the class cannot step this weight at all."""
        return None

    @staticmethod
    def _direction(group: Mapping[str, Any], matrix: Tensor) -> tuple[Tensor, float]:
        """For a partial rule: the direction and the size of the step, from what its kernel wrote."""
        raise NotImplementedError

    @staticmethod
    def _sparse(group: Mapping[str, Any]) -> Sparse:
        """What torch's class does with a sparse gradient."""
        return Sparse.REFUSED

    @classmethod
    def _values(cls, group: Mapping[str, Any]) -> dict[str, Any]:
        """The hyperparameters, by the names that the rule gives them."""
        values = dict(group)
        for key, (first, second) in cls._pairs.items():
            if key in group:
                values[first], values[second] = group[key]
        return values

    @staticmethod
    def _torch_step(batch: TorchBatch) -> None:
        """The same step in torch's operators, for the tensors that no kernel takes. It must fire no hooks."""
        raise NotImplementedError


class Settings(NamedTuple):
    family: type[Family]
    rule: Rule
    group: Mapping[str, Any]  # torch's hyperparameters, any of which may be a tensor
    state_dtype: torch.dtype | None = None
    bias_correction: bool = True
    rounding: str = "nearest"
    moments_like_weight: bool = False  # what a state_dtype of None means
    offload: bool = False
    lazy: bool = False

    def values(self) -> dict[str, Any]:
        values = self.family._values(self.group)
        values["bias_correction"] = self.bias_correction
        return values

    def section(self, rows: list[library.Row]) -> library.Section:
        given, rule = self.values(), self.rule
        values = [bool(given.get(value.name)) if value.flag else given[value.name] for value in rule.values]
        return library.Section(rule.code, ROUNDINGS.index(self.rounding), values, rule.fields, rows)

    def check_numbers(self) -> None:
        """The library's check of the hyperparameters, for steps that it sees only in part."""
        given = self.values()
        for value in self.rule.values:
            if value.flag:
                continue
            number = given[value.name]
            if not hasattr(number, "__float__"):
                raise TypeError(f"{value.name} must be a number, not {number!r}")
            if isinstance(number, Tensor) and (number.requires_grad or not number.is_cpu):
                continue  # reading it would wait for the GPU, or break a captured graph
            if not value.allows(number):
                raise ValueError(f"{value.name} is {float(number)}, but must be {value.want}")

    def offloads(self, param: Tensor) -> bool:
        """Whether the parameter's state lives on the CPU, away from it. Apple's GPU shares the CPU's memory."""
        return self.offload and not (param.is_cpu or param.is_mps or param.is_meta)

    def sparse(self) -> Sparse:
        return Sparse.ROWS if self.lazy else self.family._sparse(self.group)

    def needs_torch(self) -> str | None:
        """The option, if any, that only torch's path offers."""
        if self.group.get("differentiable"):
            return "differentiable=True"
        return "capturable=True" if self.group.get("capturable") else None


def checked_state_dtype(state_dtype: Any) -> torch.dtype | None:
    if isinstance(state_dtype, str):  # as a configuration file gives it
        named = getattr(torch, state_dtype.removeprefix("torch."), None)
        state_dtype = named if isinstance(named, torch.dtype) else state_dtype
    if state_dtype not in STATE_DTYPES:
        raise ValueError(f"Invalid state_dtype: {state_dtype!r}. Use one of {', '.join(map(str, STATE_DTYPES))}")
    dtype: torch.dtype | None = state_dtype
    return dtype


def checked_rounding(rounding: Any) -> str:
    if rounding not in ROUNDINGS:
        raise ValueError(f"Invalid rounding: {rounding!r}. Use one of {', '.join(map(repr, ROUNDINGS))}")
    return str(rounding)


def checked_flag(name: str, flag: Any) -> bool:
    if flag not in (True, False):
        raise ValueError(f"Invalid {name}: {flag!r}. Use True or False")
    return bool(flag)


def checked_seed(seed: Any) -> int:
    if type(seed) is int and 0 <= seed < 2**64:
        return seed
    try:
        whole = int(seed) if isinstance(seed, float) and seed.is_integer() else operator.index(seed)
    except TypeError:
        raise ValueError(f"Invalid seed: {seed!r}. It must be an integer") from None
    if not -(2**63) <= whole < 2**64:
        raise ValueError(f"Invalid seed: {seed}. It must fit in 64 bits")
    return whole % 2**64


def checked_max_grad_norm(max_grad_norm: float | None) -> float | None:
    if max_grad_norm is None or float(max_grad_norm) == 0:  # 0 means off in Hugging Face's Trainer
        return None
    if not float(max_grad_norm) > 0:
        raise ValueError(f"Invalid max_grad_norm: {max_grad_norm}. It must be above 0, or 0 or None for no clipping")
    return float(max_grad_norm)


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
