"""A rule's description, and a parameter group as one step reads it."""

import dataclasses
import enum
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime import library
from .._runtime.library import Refusal, Row
from .._runtime.programs import Program
from .._runtime.rules import COMPENSATION, COUNTER, RULES, Rule
from .options import DEFAULTS, NAMES, OF_WHOLE_OPTIMIZER, Options, overridden

Group = dict[str, Any]

_CODES = {name: code for code, name in enumerate(library.ROUNDINGS)}
_ROUNDINGS = _CODES | {"auto": _CODES["stochastic"]}
# Another class's moments must underflow as they do in its own code, or its steps would change in size.
_GUEST_ROUNDINGS = {"nearest": _CODES["cast"], "stochastic": _CODES["unbiased"]}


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
    """Describes an optimizer apart from any class, so that `patch` and `functional` can step it too.

    All that it does not say comes from its rule's declaration in Go.
    """

    name = ""
    """That of the optimizer's class."""

    lacks: tuple[str, ...] = ("bias_correction",)
    """The options of goptim's that its class does not take."""

    option_keys = NAMES
    """The keys of a group that mean goptim's options. A rule may give one of those names a meaning of its own."""

    dense_error = ""
    """Torch's words for a dense gradient, if it refuses one."""

    counter_is_int = False
    """Whether the state's `step` is a Python int rather than a tensor."""

    pairs: tuple[tuple[str, str, str], ...] = (("betas", "beta1", "beta2"),)
    """The keys of a group that hold two of the rule's hyperparameters."""

    complex_as_reals = True
    """Whether a complex weight steps as two real ones. If not, it takes torch's path, as complex numbers."""

    examples: tuple[dict[str, Any], ...] = ({},)
    """Keywords that between them reach each of its rules and branches, for `check` and the tests."""

    progress_keys: tuple[str, ...] = ()
    """The keys of a group that each iteration moves on."""

    clips_to_the_limit = False
    """Whether clipping divides by the norm itself. Torch's adds a little to it first."""

    @functools.cached_property
    def sparse_error(self) -> str:
        """Torch's words for a sparse gradient that it refuses."""
        return f"{self.name} does not support sparse gradients"

    def options(self, optimizer: torch.optim.Optimizer, options: Options) -> Options:
        """For a class whose own arguments mean some of goptim's options."""
        return options

    def of_group(self, group: Mapping[str, Any]) -> "Family":
        """For an optimizer whose groups follow different families."""
        return self

    def rule(self, group: Mapping[str, Any]) -> Rule:
        return RULES[self.name.lower()]

    def hyperparameters(self, optimizer: torch.optim.Optimizer, group: Group) -> Group:
        """The group as a step reads it, for a class that keeps some of its numbers elsewhere."""
        return group

    def progress(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """What `progress_keys` hold after the group's next iteration, whose steps see them as they were before it."""
        return {}

    def values(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """The hyperparameters, by the names that the rule gives them."""
        values = dict(group)
        for key, first, second in self.pairs:
            if key in group:
                values[first], values[second] = group[key]
        return values

    def bad_value(self, group: Mapping[str, Any]) -> str | None:
        """What is wrong with a hyperparameter that the rule does not declare."""
        return None

    def unusable(self, rule: Rule, options: Options) -> str | None:
        """Why the rule cannot step with these options."""
        if options.state_dtype == torch.int8 and not (rule.int8 or not rule.slots):
            return f"{self.name} does not offer state_dtype=torch.int8: use bfloat16"
        if not options.bias_correction and "bias_correction" in self.lacks:
            return f"{self.name} has no bias correction to turn off"
        if options.lazy and not rule.lazy:
            return f"{self.name} cannot be lazy: its rule must step every row"
        if options.offload and not rule.element_wise:
            return f"{self.name} needs whole tensors, so it cannot work with offload=True"
        return None

    def for_param(self, settings: "Settings", param: Tensor) -> "Settings":
        """For a rule or hyperparameters that depend on the weight. `split` must then tell such weights apart."""
        return settings

    def split(self, settings: "Settings", rows: list[Row]) -> list["Run"]:
        """A group's rows, in order, in runs that share their settings."""
        return [(settings, rows)]

    def refusal(self, param: Tensor) -> str | None:
        """Why it cannot step this weight at all."""
        return None

    def sparse(self, group: Mapping[str, Any]) -> Sparse:
        """What torch's class does with a sparse gradient."""
        return Sparse.REFUSED

    def direction(self, group: Mapping[str, Any], matrix: Tensor) -> tuple[Tensor, float]:
        """For a partial rule: the direction and the size of the step, from what its kernel wrote."""
        raise NotImplementedError

    def torch_step(self, batch: TorchBatch) -> None:
        """The same step in torch's operators, for the tensors that no kernel takes. It must fire no hooks."""
        raise NotImplementedError


@dataclasses.dataclass(slots=True)
class Settings:
    """Every step makes one for each group. A NamedTuple would be slower to make and to read."""

    family: Family
    rule: Rule
    group: Mapping[str, Any]  # torch's hyperparameters, any of which may be a tensor
    options: Options = DEFAULTS
    iteration: int = 1  # this step's number, which keys the rounding noise where the state has no counter
    moments_like_weight: bool = False  # what a state_dtype of None means
    guest: bool = False  # whether the state is another class's, so that only its rule's keys may be touched
    program: Program | None = None  # of a rule that is written in Python, once `Family.split` has recorded it

    def values(self) -> dict[str, Any]:
        values = self.family.values(self.group)
        if "bias_correction" in self.family.option_keys:
            values["bias_correction"] = self.options.bias_correction
        return values

    def section(self, rows: list[Row]) -> library.Section:
        rule = self.rule
        values = rule.listed(self.values()) if self.program is None else self.program.encoded(rule)
        code = (_GUEST_ROUNDINGS if self.guest else _ROUNDINGS)[self.options.rounding]
        return library.Section(rule.code, code, values, self.fields(), rows, self.iteration)

    def fields(self) -> tuple[tuple[str, int], ...]:
        """The keys of the state that the kernels read, each with its place."""
        return _fields(self.rule, self.options.state_dtype, self.options.rounding, self.guest)

    def bad_number(self) -> Refusal | None:
        """The library's check of the hyperparameters, for steps that it sees only in part."""
        given = self.values()
        for value in self.rule.values:
            if value.flag:
                continue
            number = given[value.name]
            if not hasattr(number, "__float__"):
                return Refusal(f"{value.name} must be a number, not {number!r}", error=TypeError)
            if isinstance(number, Tensor) and (number.requires_grad or not number.is_cpu):
                continue  # reading it would wait for the GPU, or break a captured graph
            if not value.allows(number):
                return Refusal(f"{value.name} is {float(number)}, but must be {value.want}", error=ValueError)
        reason = self.family.bad_value(self.group)
        return None if reason is None else Refusal(reason, error=ValueError)

    def offloads(self, param: Tensor) -> bool:
        """Whether the parameter's state lives on the CPU, away from it. Apple's GPU shares the CPU's memory."""
        return self.options.offload and not (param.is_cpu or param.is_mps or param.is_meta)

    def sparse(self) -> Sparse:
        return Sparse.ROWS if self.options.lazy else self.family.sparse(self.group)

    def unrecorded(self) -> str:
        """Why the rule must run on real tensors, if it must."""
        return "" if self.program is None else self.program.obstacle

    def needs_torch(self) -> str | None:
        """The option, if any, that only torch's path offers."""
        if self.group.get("differentiable"):
            return "differentiable=True"
        return "capturable=True" if self.group.get("capturable") else None


Run = tuple[Settings, list[Row]]
"""Parameters that share their settings, each with its gradient and its state as they stand."""


def group_options(family: Family, rule: Rule, options: Options, group: Group) -> Options:
    """An optimizer's options as one of its groups overrides them, or a ValueError."""
    own = options if NAMES.isdisjoint(group) else overridden(options, group, family.option_keys)
    # ZeroRedundancyOptimizer, SAM and skorch copy their keywords into the groups, so equal values are allowed.
    if own is not options and any(getattr(own, name) != getattr(options, name) for name in OF_WHOLE_OPTIMIZER):
        raise ValueError(
            f"{' and '.join(OF_WHOLE_OPTIMIZER)} apply to the whole optimizer, so a parameter group cannot set them "
            "to other values than the optimizer's"
        )
    if own is not DEFAULTS and (reason := family.unusable(rule, own)):
        raise ValueError(reason)
    return own


def may_add_counter(state_dtype: torch.dtype | None, rounding: str) -> bool:
    """Whether a rule that counts no steps may keep a counter for the noise. By default it never does."""
    return rounding in ("stochastic", "compensated") or state_dtype == torch.int8


@functools.cache
def _fields(rule: Rule, state_dtype: torch.dtype | None, rounding: str, guest: bool) -> tuple[tuple[str, int], ...]:
    keys = set(rule.keys)
    if not guest:
        keys.update(slot.scale_key for slot in rule.slots)
        keys.update([COUNTER] * may_add_counter(state_dtype, rounding), [COMPENSATION] * (rounding == "compensated"))
    return tuple(field for field in rule.fields if field[0] in keys)
