"""Steps an optimizer of another package's. Our step is a guest in it, takes only what is usual, and leaves no trace."""

import dataclasses
import functools
import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._rules import adafactor, muon, sparse_adam, torchs
from .._runtime import loader
from .._runtime.library import Refusal, Row
from .._runtime.rules import COUNTER, Rule
from .._runtime.tensors import NARROW_DTYPES, PLAIN_TYPES
from .._runtime.torch_private import mode_of_the_program
from .._state.options import Options
from .._state.settings import Family, Group, Settings
from .._step.groups import Groups
from .._step.route import Way
from .._step.scaler import unscale
from .._step.sort import Lot, sort
from .._step.step import step as step_lots
from . import findings, options, tally, worthwhile
from .originals import Code

FAMILIES = (
    *(torchs.Adam(), torchs.AdamW(), torchs.Adamax(), torchs.NAdam(), torchs.RAdam(), torchs.Adadelta()),
    *(torchs.Adagrad(), torchs.ASGD(), torchs.RMSprop(), torchs.Rprop(), torchs.SGD()),
    *(adafactor.Adafactor(), muon.Muon(), sparse_adam.SparseAdam()),
)
"""Each has the name of a class of torch.optim."""


@dataclasses.dataclass(frozen=True, slots=True)
class Host:
    """A class that is patched."""

    family: Family
    code: Code  # of its own step, which comes first among the functions
    # What its first group must hold, or its step raises at once.
    stepping: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    state_like_weight: bool = True  # whether a 16-bit weight has 16-bit state
    closure_has_grad: bool = True  # whether its step enables gradients for the closure
    doubt: Callable[[Optimizer, "Host"], str | None] | None = None  # why its formula may not be ours


PATCHED: dict[type[Optimizer], Host] = {}

_AS_HOST = {rounding: Options(rounding=rounding) for rounding in options.ROUNDINGS}
_SIMPLE = frozenset((float, int, bool, str, type(None)))


def is_goptims(cls: type) -> bool:
    """Asked without importing our classes, which a program under `run` must not see."""
    return isinstance(getattr(cls, "_family", None), Family)


def patched_class(optimizer: object) -> type[Optimizer] | None:
    """The nearest of the optimizer's classes that is patched."""
    own = type(optimizer)
    if own in PATCHED:
        return own
    if is_goptims(own):
        return None
    return next((cls for cls in own.__mro__ if cls in PATCHED), None)


def counts_itself(step: Callable[..., Any]) -> bool:
    """Whether it is the step of a patched class, under any decorators."""
    original = inspect.unwrap(step)
    return any(host.code.functions[0] is original for host in PATCHED.values())


def obstacle(optimizer: Optimizer, host: Host, subject: findings.Subject) -> str | None:
    """Why the optimizer's next step is its own, whatever its gradients and its state are."""
    return (
        _device(optimizer, subject)  # first, since a step on a GPU is often bound by Python, and must not start Go
        or worthwhile.obstacle(optimizer, host.family)
        or host.code.obstacle(optimizer)
        or mode_of_the_program()
        or _odd_optimizer(optimizer, host)
        or loader.obstacle()
        or _doubt(optimizer, host, subject)
    )


def _doubt(optimizer: Optimizer, host: Host, subject: findings.Subject) -> str | None:
    reason = host.doubt and host.doubt(optimizer, host)
    subject.has_our_formula = reason is None
    return reason


def _device(optimizer: Optimizer, subject: findings.Subject) -> str | None:
    """That includes mps, since Metal has not run on a Mac yet."""
    for group in optimizer.param_groups:
        if type(group["params"]) not in (list, tuple):
            return f"a group's params are a {type(group['params']).__name__}, not a list"
        for param in () if subject.kernels else group["params"]:  # if one has moved since, the sort finds it
            if not param.is_cpu and may_step(param):
                return f"the weight is on {param.device.type}"
    return None


def may_step(param: Tensor) -> bool:
    return param.requires_grad or param.grad is not None


def _odd_optimizer(optimizer: Optimizer, host: Host) -> str | None:
    if type(optimizer.state) is not defaultdict:
        return f"its state is a {type(optimizer.state).__name__}, not a defaultdict"
    if optimizer.defaults.get("differentiable"):
        return "differentiable=True"
    keys = host.code.strings
    needed = keys.intersection(optimizer.defaults)
    for group in optimizer.param_groups:
        if not needed <= group.keys():
            return f"a group has no {min(needed - group.keys())!r}"
        for key, value in group.items():
            if type(value) not in _SIMPLE and key != "params" and key in keys and not _is_plain(value):
                return f"its {key} is a {type(value).__name__} that the kernels cannot take for a number"
        params = group["params"]
        # Only torch's plain loop is known to step such a weight once after the other, as the kernels do.
        if (group.get("foreach") or host.doubt) and len(set(map(id, params))) < len(params):
            return "a weight is listed twice"
        if group.get("foreach") and isinstance(host.family, torchs.SGD) and _overwrites_gradients(group):
            return "with foreach=True, its Nesterov step adds the momentum to the gradients"
        needs_float32 = host.state_like_weight and _has_wide_slots(host.family.rule(group))
        if needs_float32 and any(param.dtype.to_real() in NARROW_DTYPES and may_step(param) for param in params):
            return "it keeps 16-bit state for 16-bit weights, where the kernel needs float32"
    return None


def _overwrites_gradients(group: Group) -> bool:
    """Torch's batched SGD works in the gradients themselves, unless decay or `maximize` has made it a copy."""
    return bool(group["nesterov"] and group["momentum"] and not (group["weight_decay"] or group["maximize"]))


def _is_plain(value: Any) -> bool:
    """Whether it is a real number in some ordinary form, or a sequence of them."""
    if type(value) is tuple or isinstance(value, Sequence):
        return _SIMPLE.issuperset(map(type, value)) or all(map(is_number, value))
    return is_number(value)


def is_number(value: Any) -> bool:
    if type(value) in PLAIN_TYPES:
        return bool(value.numel() == 1 and value.is_cpu and not (value.requires_grad or value.is_complex()))
    if type(value).__module__ == "numpy":
        return bool(value.ndim == 0 and value.dtype.kind in "biuf")
    return value is None or isinstance(value, int | float)


@functools.cache
def _has_wide_slots(rule: Rule) -> bool:
    return any(slot.wide for slot in rule.slots)


def groups(optimizer: Optimizer, host: Host, iteration: int = 1) -> Groups:
    """The tally's count of steps is the `iteration` that keys the noise, so that the state needs none."""
    chosen = _AS_HOST[options.rounding()]
    return Groups(optimizer, host.family, chosen, iteration, host.state_like_weight, host.code.strings)


def step(optimizer: Optimizer, host: Host, iteration: int) -> str | None:
    """For an optimizer with no `obstacle`. It returns a reason if it has changed nothing."""
    loss_scale = None
    if "found_inf" in host.code.strings:  # GradScaler sets these two around the step of a fused=True optimizer
        found_inf, loss_scale = getattr(optimizer, "found_inf", None), getattr(optimizer, "grad_scale", None)
        if (found_inf is not None or loss_scale is not None) and (reason := _scaling(optimizer, found_inf, loss_scale)):
            return reason
    read = groups(optimizer, host, iteration)
    lots = sort(read.runs(read.everything()))
    if left := left_to_torch(lots):
        return left[1]
    if isinstance(commits := read.progress(), Refusal):
        return commits.reason
    call = read.call(1.0 if loss_scale is None else 1 / float(loss_scale))
    call.commits = commits
    outcome = step_lots(lots, call)
    if isinstance(outcome, Refusal):
        return str(outcome.raised(call.name_of))
    if outcome is not None and not math.isfinite(outcome.value):
        return "the gradients' norm was not finite"
    if loss_scale is not None:
        unscale(findings.params_of(optimizer), loss_scale)
    return None


def _scaling(optimizer: Optimizer, found_inf: Any, loss_scale: Any) -> str | None:
    fused = all(group.get("fused") for group in optimizer.param_groups)
    if not (fused and isinstance(loss_scale, Tensor | None) and _is_plain((found_inf, loss_scale))):
        return "its grad_scale or found_inf is not GradScaler's"
    if found_inf is not None and float(found_inf):
        return tally.OVERFLOW
    return None if loss_scale is None or 0 < float(loss_scale) < math.inf else f"the loss scale is {float(loss_scale)}"


def left_to_torch(lots: Sequence[Lot]) -> tuple[int, str] | None:
    """The kernels take a whole step or none of it. This gives the first parameter that they leave, and why."""
    return next(_obstacles(lots), None)


def _obstacles(lots: Sequence[Lot]) -> Iterator[tuple[int, str]]:
    started = set()
    for lot in lots:
        row = lot.rows[0]
        if lot.route.way is Way.TORCH or lot.route.way is Way.REFUSED:
            yield row.position, lot.route.reason
        if row.weight.is_mps:
            yield row.position, "the weight is on mps"
        if lot.settings.group.get("fused") and row.grad.is_sparse:
            yield row.position, "fused=True takes no sparse gradient"
        if lot.plain is not None:
            continue
        if reason := _odd_state(row, lot.settings):
            yield row.position, reason
        if not row.state and lot.settings.rule.keys:
            if id(row.weight) in started:
                yield row.position, "a weight that has no state yet is listed twice"
            started.add(id(row.weight))


def _odd_state(row: Row, settings: Settings) -> str | None:
    """A guest makes a state from nothing, as its host would, but it mends none."""
    state, rule = row.state, settings.rule
    if state is not None and not isinstance(state, dict):
        return f"its state is a {type(state).__name__}, not a dict"
    if not state:
        alike = row.grad.dtype == row.weight.dtype or not rule.slots
        return None if alike else "its state is yet to be made, and the gradient has another dtype than the weight"
    for key in rule.keys:
        value = state.get(key)
        if key == COUNTER and settings.family.counter_is_int:
            usual = type(value) is int
        elif key in rule.slot_names:
            usual = isinstance(value, Tensor) and not value.is_sparse
        else:
            usual = isinstance(value, Tensor) and is_number(value) and value.dtype not in NARROW_DTYPES
        if not usual:
            return f"its state's {key!r} is missing or of an unusual kind"
    return None
