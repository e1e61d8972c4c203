"""Objects with the functions of DeepSpeed's compiled CPU ops, on goptim's kernels."""

import ctypes
import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._runtime import loader
from .._runtime.library import Refusal, Row
from .._runtime.rules import COUNTER, RULES
from .._runtime.tensors import NARROW_DTYPES, PLAIN_TYPES
from .._state.options import Options
from .._state.settings import Family, Settings
from .._step.sort import sort
from .._step.step import step as step_lots
from .._step.stepper import Call
from . import guests, options, tally


class _DeepSpeeds(Family):
    name = "DeepSpeed's CPU op"


_FAMILY = _DeepSpeeds()


class Op:
    """What it lacks goes to the real op, which is built at the first such call."""

    name: ClassVar[str]  # as in create_adam

    def __init__(self, build: Callable[[], Any]) -> None:
        self._build = build
        self._real: Any = None
        self._created: dict[int, tuple[Any, ...]] = {}  # each optimizer's arguments, by its id
        self._lock = threading.RLock()  # a finaliser may destroy an optimizer at any moment

    def _create(self, optimizer_id: int, *arguments: Any) -> int:
        with self._lock:
            self._created[optimizer_id] = arguments
            if self._real is not None:
                getattr(self._real, f"create_{self.name}")(optimizer_id, *arguments)
        return 0

    def _destroy(self, optimizer_id: int) -> int:
        with self._lock:
            self._created.pop(optimizer_id, None)
            if self._real is not None:
                getattr(self._real, f"destroy_{self.name}")(optimizer_id)
        return 0

    def __getattr__(self, function: str) -> Callable[..., Any]:
        if function.startswith("_"):
            raise AttributeError(function)
        return functools.partial(self._forward, function, "goptim has no kernel for it")

    def _forward(self, function: str, reason: str, /, *arguments: Any, **keywords: Any) -> Any:
        with self._lock:
            if self._real is None:
                self._real = self._build()
                for optimizer_id, created_with in list(self._created.items()):
                    self._create(optimizer_id, *created_with)
        started = tally.clock()
        result = getattr(self._real, function)(*arguments, **keywords)
        tally.record_part(f"DeepSpeed's {function}", reason=reason, started=started)
        return result

    def _step(
        self,
        rule_name: str,
        step: int,
        values: Mapping[str, Any],
        tensors: tuple[Tensor, Tensor],
        state: Mapping[str, Tensor],
        grad_scale: float = 1.0,
    ) -> str | None:
        """Returns a reason if the real op must take the step."""
        rule, (weight, grad), started = RULES[rule_name], tensors, tally.clock()
        # The real ops take their numbers as float32, and ignore a negative decay.
        given = {**values, "weight_decay": max(values["weight_decay"], 0)}
        numbers = {one.name: ctypes.c_float(float(given.get(one.name, one.default))).value for one in rule.values}
        rounding = options.rounding() if weight.dtype in NARROW_DTYPES else "nearest"  # a master's copy must not jitter
        chosen = Options(bias_correction=bool(numbers.get("bias_correction")), rounding=rounding)
        operands = {key: _operand(key, tensor, weight) for key, tensor in state.items()}
        operands[COUNTER] = torch.tensor(int(step) - 1, dtype=torch.int64, device="cpu")
        row = Row(0, _operand("params", weight, weight), _operand("grads", grad, weight), operands)
        settings = Settings(_FAMILY, rule, numbers, chosen, int(step), guest=True)
        lots = sort([(settings, [row])])
        if left := guests.left_to_torch(lots):
            raise RuntimeError(f"DeepSpeed's CPU optimizers cannot step these tensors: {left[1]}")
        if isinstance(outcome := step_lots(lots, Call(float(grad_scale), name_of="tensor {}".format)), Refusal):
            if settings.bad_number():
                return outcome.reason  # the real ops take any number
            raise outcome.raised()
        tally.record_part(f"DeepSpeed's cpu_{self.name}", tally.kernel_for(weight), started=started)
        return None


def _if_kernels_can_run(function: Callable[..., str | None]) -> Callable[..., int]:
    @functools.wraps(function)
    def update(op: Op, *arguments: Any) -> int:
        reason = loader.obstacle() or function(op, *arguments)
        return int(op._forward(function.__name__, reason, *arguments)) if reason else 0

    return update


def _operand(name: str, tensor: Tensor, weight: Tensor) -> Tensor:
    if type(tensor) not in PLAIN_TYPES:
        tensor = tensor.as_subclass(Tensor)
    if not tensor.is_cpu:
        raise RuntimeError(f"{name} is on {tensor.device}, but DeepSpeed's CPU optimizers need it on the CPU")
    if tensor.shape != weight.shape and tensor.numel() == weight.numel():
        tensor = tensor.view(weight.shape)  # the real ops see only flat arrays
    return tensor


class CPUAdam(Op):
    name = "adam"
    create_adam = Op._create
    destroy_adam = Op._destroy

    @_if_kernels_can_run
    def adam_update(self, *arguments: Any) -> str | None:
        return self._update(*arguments)

    @_if_kernels_can_run
    def adam_update_scaled(self, *arguments: Any) -> str | None:
        return self._update(*arguments)

    @_if_kernels_can_run
    def adam_update_scaled_copy(self, *arguments: Any) -> str | None:
        return self._update(*arguments)

    def _update(
        self,
        optimizer_id: int,
        step: int,
        lr: float,
        beta1: float,
        beta2: float,
        eps: float,
        weight_decay: float,
        bias_correction: bool,
        params: Tensor,
        grads: Tensor,
        exp_avg: Tensor,
        exp_avg_sq: Tensor,
        grad_scale: float = 1.0,
        params_copy: Tensor | None = None,
    ) -> str | None:
        *_, adamw_mode, _should_log = self._created[optimizer_id]
        values = dict(lr=lr, beta1=beta1, beta2=beta2, eps=eps, weight_decay=weight_decay)
        values |= dict(decoupled_weight_decay=bool(adamw_mode), bias_correction=bool(bias_correction))
        state = {"exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
        if params_copy is None:
            return self._step("adam", step, values, (params, grads), state, grad_scale)
        state["params_copy"] = params_copy
        return self._step("adam_with_copy", step, values, (params, grads), state, grad_scale)

    def adam_block_numel(self) -> int:
        """Pieces that start anywhere give the bits of the whole."""
        return 1

    def adam_copy_supported(self) -> bool:
        return True

    def adam_grad_scale_supported(self) -> bool:
        return True


class CPUAdagrad(Op):
    name = "adagrad"
    create_adagrad = Op._create
    destroy_adagrad = Op._destroy

    @_if_kernels_can_run
    def adagrad_update(
        self,
        optimizer_id: int,
        step: int,
        lr: float,
        eps: float,
        weight_decay: float,
        params: Tensor,
        grads: Tensor,
        exp_avg_sq: Tensor,
    ) -> str | None:
        values = dict(lr=lr, eps=eps, weight_decay=weight_decay)
        return self._step("adagrad", step, values, (params, grads), {"sum": exp_avg_sq})


class CPULion(Op):
    name = "lion"
    create_lion = Op._create
    destroy_lion = Op._destroy

    @_if_kernels_can_run
    def lion_update(
        self,
        optimizer_id: int,
        step: int,
        lr: float,
        beta1: float,
        beta2: float,
        weight_decay: float,
        params: Tensor,
        grads: Tensor,
        exp_avg: Tensor,
    ) -> str | None:
        values = dict(lr=lr, beta1=beta1, beta2=beta2, weight_decay=weight_decay)
        return self._step("lion_by_sign_bit", step, values, (params, grads), {"exp_avg": exp_avg})
