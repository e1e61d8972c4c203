"""Compares another package's step with ours on small tensors, since its formula may change with any release."""

import copy
import math
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._runtime import signals
from .._runtime.rules import COUNTER
from .._runtime.torch_dispatch import WithoutRandomDraws
from .._state.settings import Group
from .._step.groups import as_read
from . import findings, guests
from .guests import Host

_SCHEDULED = frozenset(("lr", "momentum", "betas", "weight_decay"))
_CONTENTS = frozenset(("defaults", "state", "param_groups"))
_COUNTERS = (COUNTER, "k")
_MOST_ROUNDS = 16  # an option that changes with every step would cost a probe each

# Each tensor's shape and the sizes of its weights and its gradients. Small gradients show where eps goes, zero ones
# show the decay alone, and zero weights show a trust ratio's special case.
_TENSORS = (((5,), 1, 1), ((4, 3), 1, 1), ((2, 3, 2), 0.01, 1e-6), ((3,), 0, 0.1), ((3, 2), 1, 0))
# The count that each step starts from, unless it just goes on, and the size of its gradients against any clipping.
_STEPS = ((None, 10), (None, 0.01), (1000, 1), (100_000, 0.1))
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-3}  # in 16 bits the two round at different places


class _Verdicts(dict[Hashable, str | None]):
    rounds = 0  # the steps that have needed a probe


_verdicts: weakref.WeakKeyDictionary[findings.Subject, _Verdicts] = weakref.WeakKeyDictionary()


def doubt(optimizer: Optimizer, host: Host) -> str | None:
    """Why the optimizer's step is not known to be ours. It probes each group whose options are new."""
    if "random" in host.code.names:
        return "its step draws random numbers"
    verdicts = _verdicts.setdefault(findings.subject_of(optimizer), _Verdicts())
    attributes = {name: value for name, value in vars(optimizer).items() if name in host.code.names}
    shared = _outline(attributes, _CONTENTS), _outline(as_read(optimizer.defaults, host.code.strings), ())
    moving = {"params", *host.family.progress_keys, *host.stepping}
    rounds = verdicts.rounds + 1
    for group in optimizer.param_groups:
        dtypes = frozenset(param.dtype for param in group["params"] if guests.may_step(param))
        options = shared, dtypes, _outline(as_read(group, host.code.strings), moving)
        if options not in verdicts:
            if rounds > _MOST_ROUNDS:
                return "its options keep changing, and each change needs a probe"
            verdicts[options], verdicts.rounds = _verdict(optimizer, host, group, dtypes), rounds
        if verdicts[options]:
            return verdicts[options]
    return None


def _outline(options: Mapping[str, Any], ignored: Any) -> Hashable:
    return tuple((key, _plain(value, key in _SCHEDULED)) for key, value in options.items() if key not in ignored)


def _plain(value: Any, scheduled: bool) -> object:
    """Of a scheduled number, only what a formula may branch on or divide by."""
    if value is None or isinstance(value, str):
        return value
    if guests.is_number(value):
        number = float(value)
        return type(value), (number > 0, number == 0, number < 1, math.isfinite(number)) if scheduled else number.hex()
    return tuple(_plain(one, scheduled) for one in value) if isinstance(value, Sequence) else id(value)


def _verdict(optimizer: Optimizer, host: Host, group: Group, dtypes: frozenset[torch.dtype]) -> str | None:
    """Float64 shows any difference in the formula, and the run's dtypes show what their state is like."""
    with signals.held(), torch.no_grad():  # so an error here is no signal handler's
        try:
            for dtype in (torch.float64, *sorted(dtypes - {torch.float64}, key=str)):
                if difference := next(_differences(optimizer, host, group, dtype), None):
                    return f"on small tensors, its step and goptim's differ in {difference}"
        except Exception as error:
            return f"a trial on small tensors failed: {error}"
    return None


def _differences(optimizer: Optimizer, host: Host, group: Group, dtype: torch.dtype) -> Iterator[str]:
    generator = torch.Generator().manual_seed(0)

    def drawn(shape: tuple[int, ...], size: float) -> Tensor:
        wide = torch.promote_types(dtype, torch.float64)
        return (size * torch.randn(shape, generator=generator, dtype=wide, device="cpu")).to(dtype)

    weights = [drawn(shape, size) for shape, size, _ in _TENSORS]
    theirs, ours = (_twin(optimizer, host, group, weights) for _ in range(2))
    pairs = list(zip(findings.params_of(ours), findings.params_of(theirs), strict=True))
    for count, scale in _STEPS:
        for (our, their), (shape, _, size) in zip(pairs, _TENSORS, strict=True):
            our.grad = drawn(shape, scale * size)
            their.grad = our.grad.clone()
        if count:
            _skip_to(count, ours, theirs)
        with WithoutRandomDraws():  # type: ignore[no-untyped-call]
            host.code.functions[0](theirs)  # undecorated, so it fires no hook
        if reason := guests.step(ours, host, 1):
            raise RuntimeError(reason)
        for (our, their), first in zip(pairs, weights, strict=True):
            if not _is_close(our, their, first, dtype):
                yield "the weights"
            yield from _different_items("the state's", ours.state.get(our, {}), theirs.state.get(their, {}), dtype)
        groups = ({**twin.param_groups[0], "params": None} for twin in (ours, theirs))
        yield from _different_items("the group's", next(groups), next(groups), dtype)


def _twin(optimizer: Optimizer, host: Host, group: Group, weights: list[Tensor]) -> Optimizer:
    """An optimizer of the host's class that has one group with these options, and has taken no step."""
    assert host.code.cls is not None
    progress = host.family.progress_keys
    options = as_read(group, host.code.strings - {"params", *progress})
    options |= {key: optimizer.defaults[key] for key in progress if key in optimizer.defaults}
    params = [weight.clone().requires_grad_() for weight in weights]
    twin: Optimizer = object.__new__(host.code.cls)
    vars(twin).update(vars(optimizer), defaults=dict(optimizer.defaults), state=defaultdict(dict))
    twin.param_groups = [{**copy.deepcopy(options), **host.stepping, "params": params}]
    return twin


def _skip_to(count: int, *twins: Optimizer) -> None:
    for twin in twins:
        for holder in (*twin.param_groups, *twin.state.values()):
            for key in holder.keys() & _COUNTERS:
                holder[key] = holder[key] * 0 + count  # of the same type


def _different_items(whose: str, ours: dict[str, Any], theirs: dict[str, Any], dtype: torch.dtype) -> Iterator[str]:
    for key in sorted(ours.keys() | theirs.keys()):
        our: Any = ours.get(key)
        their: Any = theirs.get(key)
        if type(our) is not type(their):
            alike = False
        elif isinstance(our, Tensor):
            alike = _is_close(our, their, 0, dtype)
        else:
            alike = math.isclose(our, their, rel_tol=1e-6) if isinstance(our, float) else our == their
        if not alike:
            yield f"{whose} {key!r}"


def _is_close(our: Tensor, their: Any, first: Tensor | float, dtype: torch.dtype) -> bool:
    """Measured against the distance from the first value, which for a weight may be far less than its size."""
    if our.dtype != their.dtype or our.shape != their.shape:
        return False
    tolerance = _TOLERANCES.get(dtype.to_real())
    if tolerance is None:
        return True
    rounding = 4 * len(_STEPS) * torch.finfo(dtype).eps * their.abs().max()
    return bool((our - their).abs().max() <= tolerance * (their - first).abs().max() + rounding)
