"""Checks each optimizer's kernels, with the codecs and the norm, against its form in torch's operators in float64."""

import functools
import inspect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import Lamb, Lars, RMSpropTF, functional, random
from ..._optim.base import NativeOptimizer
from ..._optim.explain import explain
from ..._runtime.rules import Rule
from ..._runtime.tensors import NARROW_DTYPES
from ..._state import formats, int8
from ..._state.options import ROUNDINGS
from ..optimizers import OPTIMIZERS, ready, rule_of
from .compare import FLOATS, Check, MismatchError, require_rounding, widened

# Far from the defaults, so that within three steps every term counts. A slot may start as lr, so 16 bits hold it.
# The others are not round, or a sum of 16-bit values could cancel, and leave its sign to the rounding error.
_HYPER: dict[str, Any] = {"lr": 0.09375, "betas": (0.81237, 0.87193), "eps": 0.1, "weight_decay": 0.21317}
_LOSS_SCALE, _MAX_NORM = 3.0, 20.0
_ROUNDINGS = [rounding for rounding in ROUNDINGS if rounding != "auto"]  # which only chooses among these
_STEPS = 3
_LONG_RUN = 8  # steps, past where RAdam starts to use its second moment
_SHAPE = (67, 131)  # large enough for 8-bit state, and no multiple of any vector or block
_SHAPE_FOR_THREADS = (521, 1031)
_SLACK, _FLOAT64_SLACK, _PRODUCT_SLACK = 2e-6, 1e-14, 0.05

# Between them they run the primitives and the sums of rules that are written in Python.
_WRITTEN: dict[type[NativeOptimizer], dict[str, Any]] = {
    Lamb: {"max_grad_norm": None, "trust_clip": True},
    Lars: {"momentum": 0.81237, "trust_coeff": 0.5},
    RMSpropTF: {"momentum": 0.81237},
}


class Mix(NamedTuple):
    weight: torch.dtype
    grad: torch.dtype
    state: torch.dtype
    rounding: str = "nearest"
    awkward: bool = False  # strided, loss-scaled and clipped
    shape: tuple[int, int] = _SHAPE
    steps: int = _STEPS

    def __str__(self) -> str:
        text = f"{self.weight} weights, {self.grad} gradients, {self.state} state".replace("torch.", "")
        text += ", strided and clipped" * self.awkward + ", large" * (self.shape != _SHAPE)
        return f"{text}, {self.steps} steps, {self.rounding}"


class _Unreadable(Tensor):
    """No kernel takes a subclass that goptim does not know, so torch's operators step it."""


def checks(device: str, backend: str) -> Iterator[tuple[str, Check]]:
    covered: set[Rule] = set()
    for optimizer_class in OPTIMIZERS.values():
        if device != "cpu" and (optimizer_class._family.dense_error or not rule_of(optimizer_class, {}).element_wise):
            continue  # only the CPU's kernels take sparse gradients, or whole tensors
        for example in optimizer_class._family.examples:
            keywords = _hyperparameters(optimizer_class) | example
            rule = rule_of(optimizer_class, keywords)
            label = f"{optimizer_class.__name__}({', '.join(f'{key}={value}' for key, value in example.items())})"
            # Examples that share a rule differ only in its scalars.
            for mix in _plain_mixes(device) if rule in covered or rule.partial else _mixes(rule, device):
                yield f"{label}, {mix}", functools.partial(_steps, optimizer_class, keywords, mix, device, backend)
            covered.add(rule)
    for optimizer_class, example in _WRITTEN.items() if device == "cpu" else ():
        keywords = _hyperparameters(optimizer_class) | example
        for mix in (*_plain_mixes(device), Mix(torch.bfloat16, torch.float32, torch.int8, "stochastic", awkward=True)):
            check = functools.partial(_steps, optimizer_class, keywords, mix, device, backend)
            yield f"{optimizer_class.__name__}, {mix}", check
    yield "adamax_update", functools.partial(_adamax_update, device)


def _hyperparameters(optimizer_class: type[NativeOptimizer]) -> dict[str, Any]:
    """Those that the class takes, in the form that it takes them."""
    parameters = inspect.signature(optimizer_class).parameters
    return {
        name: value
        for name, value in _HYPER.items()
        if name in parameters and isinstance(parameters[name].default, tuple) == isinstance(value, tuple)
    }


def _plain_mixes(device: str) -> Iterator[Mix]:
    yield Mix(torch.float32, torch.float32, torch.float32, steps=_LONG_RUN)
    if device == "cpu":
        yield Mix(torch.float64, torch.float64, torch.float64, steps=_LONG_RUN)


def _mixes(rule: Rule, device: str) -> Iterator[Mix]:
    states = (*FLOATS, torch.int8) if rule.int8 and device == "cpu" else FLOATS
    for weight, state, rounding in itertools.product(
        FLOATS, states if any(not slot.wide for slot in rule.slots) else FLOATS[:1], _ROUNDINGS
    ):
        if rounding == "nearest" or weight in NARROW_DTYPES or state in NARROW_DTYPES:
            yield Mix(weight, weight, state, rounding)
    for weight, grad in itertools.product(FLOATS, FLOATS):
        yield Mix(weight, grad, torch.float32, awkward=True)
    yield Mix(torch.float32, torch.float32, torch.float32, shape=_SHAPE_FOR_THREADS, steps=2)
    yield from _plain_mixes(device)


class _Reference:
    """The same optimizer, on a float64 copy of the weight."""

    def __init__(self, optimizer_class: Any, keywords: dict[str, Any], param: Tensor, mix: Mix) -> None:
        self.mix = mix
        self.slack = _FLOAT64_SLACK if mix.weight == torch.float64 else _SLACK
        self.weight = widened(param).as_subclass(_Unreadable).detach()
        self.optimizer = ready(optimizer_class([self.weight], **keywords))

    def step(self, grad: Tensor, grad_norm: Tensor | None) -> None:
        grad = widened(grad).coalesce() if grad.is_sparse else widened(grad)
        if grad_norm is not None:
            norm = (grad / _LOSS_SCALE).square().sum().sqrt()
            require_rounding("grad_norm", widened(grad_norm), norm, torch.float32, slack=self.slack)
            grad = grad / _LOSS_SCALE * (_MAX_NORM / (norm + 1e-6)).clamp(max=1)
        self.weight.grad = grad
        self.before = self.weight.as_subclass(Tensor).clone()
        _require_backend(self.optimizer, "torch")
        self.optimizer.step()

    def compare(self, optimizer: NativeOptimizer, when: str) -> None:
        """Then takes over what was stored, so that each step is judged alone."""
        (group,) = optimizer.param_groups
        (param,) = group["params"]
        state, wanted = optimizer.state[param], self.optimizer.state[self.weight]
        rounding, narrow = self.mix.rounding, self.mix.weight in NARROW_DTYPES
        settings = optimizer._groups().settings(group)
        if settings.rule.partial:
            self._require_same_move(f"weight {when}", param)
        else:
            self._require(f"weight {when}", param, self.weight, param.dtype, narrow and rounding == "stochastic")
        # A compensated weight must instead track the unrounded one.
        if not (narrow and rounding == "compensated"):
            self.weight.copy_(widened(param))
        for slot in settings.rule.slots:
            slot_format = formats.wanted(slot, param, settings)
            got = widened(slot_format.decoded(state, slot).to(torch.float64))
            stochastic = slot_format.rounds_at_random(rounding)
            self._require(f"{slot.name} {when}", got, wanted[slot.name], slot_format.dtype, stochastic)
            wanted[slot.name].copy_(got)

    def _require_same_move(self, what: str, got: Tensor) -> None:
        """For a direction that torch finds by matrix products in bfloat16."""
        want = self.weight.as_subclass(Tensor)
        error = float((widened(got) - want).norm() / (want - self.before).norm())
        if not error < _PRODUCT_SLACK:
            raise MismatchError(f"{what} is off by {error:.1%} of its move")

    def _require(self, what: str, got: Tensor, want: Tensor, dtype: torch.dtype, stochastic: bool) -> None:
        want = want.as_subclass(Tensor)
        require_rounding(what, widened(got), want, dtype, slack=self.slack, stochastic=stochastic)


def _require_backend(optimizer: NativeOptimizer, backend: str) -> None:
    (route,) = explain(optimizer)
    if route.backend != backend:
        raise MismatchError(f"its back end is {route.backend}, and not {backend}: {route.reason}")


def _steps(
    optimizer_class: Any, keywords: dict[str, Any], mix: Mix, device: str, backend: str, compare: bool
) -> list[Tensor]:
    sparse = bool(optimizer_class._family.dense_error)

    def normal(seed: int, dtype: torch.dtype) -> Tensor:
        rows, columns = mix.shape
        if sparse and mix.state == torch.int8:
            columns -= columns % int8.BLOCK
        shape = (columns, 2 * rows) if mix.awkward else (rows, columns)
        values = random.normal(shape, seed=seed, dtype=torch.float32, device="cpu").to(device, dtype)
        return values[:, 1::2].t() if mix.awkward else values

    param = torch.nn.Parameter(normal(0, mix.weight))
    param.grad_dtype = mix.grad  # type: ignore[attr-defined,unused-ignore]
    options = {"state_dtype": mix.state, "rounding": mix.rounding, "max_grad_norm": _MAX_NORM if mix.awkward else None}
    optimizer = ready(optimizer_class([param], **keywords | options))
    reference = _Reference(optimizer_class, keywords, param, mix) if compare else None
    for step in range(1, mix.steps + 1):
        param.grad = _looked_up(normal(step, mix.grad), step) if sparse else normal(step, mix.grad)
        _require_backend(optimizer, backend)
        optimizer.step(div_scale=_LOSS_SCALE if mix.awkward else None)
        if reference:
            reference.step(param.grad, optimizer.grad_norm)
            reference.compare(optimizer, f"after step {step}")
    return [param, *(value for value in optimizer.state[param].values() if isinstance(value, Tensor))]


def _looked_up(values: Tensor, step: int) -> Tensor:
    """A sparse gradient. Squares modulo a prime name half of the rows twice, and the others not at all."""
    rows = (torch.arange(len(values)).square() + step) % len(values)
    return torch.sparse_coo_tensor(rows.unsqueeze(0), values, values.shape, check_invariants=True)


def _adamax_update(device: str, compare: bool) -> list[Tensor]:
    grad, first, second = random.uniform((3, *_SHAPE), seed=0, dtype=torch.float32, device="cpu").to(device)
    lr, (beta1, beta2), eps = _HYPER["lr"], _HYPER["betas"], _HYPER["eps"]
    want_first = beta1 * widened(first) + (1 - beta1) * widened(grad)
    want_second = torch.maximum(beta2 * widened(second), widened(grad).abs() + eps)
    want_update = lr * want_first / (1 - beta1**_STEPS) / want_second
    counter = torch.tensor(_STEPS - 1.0)
    update = functional.adamax_update(grad, first, second, counter, lr=lr, betas=(beta1, beta2), eps=eps)
    if compare:
        require_rounding("the update", widened(update), want_update, torch.float32, slack=_SLACK)
        require_rounding("exp_avg", widened(first), want_first, torch.float32, slack=_SLACK)
        require_rounding("exp_inf", widened(second), want_second, torch.float32, slack=_SLACK)
    return [update, first, second]
