"""AdamW that averages its iterates in place of a learning-rate schedule."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._runtime import library, signals
from .._runtime.rules import COMPENSATION, RULES, Rule
from .._runtime.tensors import as_real
from .._runtime.torch_private import foreach, outside_graph
from .._state.settings import Family, Group, Settings, TorchBatch
from .._step import step
from .._step.scaler import Scaler
from .base import NativeOptimizer, Selection


class _Progress(NamedTuple):
    """The keys of a group that each iteration moves on."""

    k: int
    weight_sum: float
    lr_max: float
    scheduled_lr: float


def _next_iteration(group: Mapping[str, Any]) -> tuple[_Progress, float]:
    """Where the group stands after its next iteration, and the share of that iteration's z in the average."""
    count, lr = group["k"] + 1, float(group["lr"])
    if group["k"] < group["warmup_steps"]:
        lr *= count / group["warmup_steps"]
    lr_max = max(lr, float(group["lr_max"]))
    weight = count ** group["r"] * abs(lr_max) ** group["weight_lr_power"]
    weight_sum = float(group["weight_sum"]) + weight
    return _Progress(count, weight_sum, lr_max, lr), weight / weight_sum if weight_sum else 0.0


class AdamWScheduleFree(NativeOptimizer):
    """Schedule-free AdamW (Defazio et al., 2024), as the `schedulefree` package has it.

    Call `train()` before training, and `eval()` before evaluating or saving. In training a weight holds y, where
    gradients are taken, and in evaluation the average x. With gradient g at iteration t::

        rate = lr * min(1, t / warmup_steps)
        v = beta2 * v + (1 - beta2) * g * g
        z = z - rate * (g / (sqrt(v / (1 - beta2**t)) + eps) + weight_decay * y)
        x = the mean of every z so far, each weighted by t**r * (the highest rate until then)**weight_lr_power
        y = beta1 * x + (1 - beta1) * z

    It takes the further options of `AdamW` except `bias_correction` and `lazy`. z is never narrower than float32,
    whatever `state_dtype` says.

    Example:
        >>> import goptim, torch
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = goptim.AdamWScheduleFree([weight], lr=0.1)
        >>> optimizer.train()
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> optimizer.step()
        >>> optimizer.eval()
        >>> weight.detach()  # the mean of 0.9 and 0.8
        tensor([0.8500, 0.8500])
    """

    _sparse_error = "AdamWScheduleFree does not support sparse gradients"
    _examples = ({}, {"weight_decay": 0.125, "warmup_steps": 3, "r": 0.5, "weight_lr_power": 1.5})

    _iteration: dict[int, _Progress] | None = None
    """Once an iteration has stepped something: where each group stood before it, by the group's identity."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = True,
        *,
        state_dtype: torch.dtype | None = None,
        max_grad_norm: float | None = None,
        rounding: str = "nearest",
        seed: int = 0,
        offload: bool = False,
    ) -> None:
        self._set_options(state_dtype, max_grad_norm, rounding, seed, offload=offload)
        if not lr >= 0:
            raise ValueError(f"Invalid learning rate: {lr}")
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "warmup_steps": warmup_steps,
            "r": r,
            "weight_lr_power": weight_lr_power,
            "foreach": foreach,
            "train_mode": False,
            **_Progress(k=0, weight_sum=0.0, lr_max=-1.0, scheduled_lr=0.0)._asdict(),
        }
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._settings(self.defaults | param_group).check_numbers()
            if self.param_groups:  # or the next eval() would pass the group over
                param_group.setdefault("train_mode", self.param_groups[0]["train_mode"])
        super().add_param_group(param_group)

    def train(self) -> None:
        """Puts the weights in their form for training."""
        self._switch(train=True)

    def eval(self) -> None:
        """Sets the weights to their average, which is what to evaluate and to save."""
        self._switch(train=False)

    @outside_graph
    def _switch(self, train: bool) -> None:
        changing = [run for run in self._everything() if run[0]["train_mode"] != train]
        for group, _, params in changing:
            self._bring_back(params, self._settings(group))
        # A parameter has no z before its first step, and until then its two forms are one.
        runs = [
            _Switch.run(position, param, self.state[param], group["betas"][0], train)
            for group, first, params in changing
            for position, param in enumerate(params, first)
            if "z" in self.state.get(param, ())
        ]
        caller = step.Caller(None, self._name_of, self._on_torch_path)
        with signals.held():
            step.advance(runs, caller, grad_scale=1.0, seed=0, max_norm=None)
            for group, _, _ in changing:
                group["train_mode"] = train

    def _bring_back(self, params: Sequence[Tensor], settings: Settings) -> None:
        """A framework may have moved offloaded state. The switch must write the state itself, and not a copy of it."""
        for param in filter(settings.offloads, params):
            state = self.state.get(param, {})
            for key in state.keys() & {"z", COMPENSATION}:
                state[key] = state[key].cpu().contiguous()

    def _start_backward_pass(self) -> None:
        self._iteration = None

    def _advance(
        self, selection: Selection, grad_scale: float, max_norm: float | None = None, scaler: Scaler | None = None
    ) -> library.Norm | None:
        if not self.param_groups[0]["train_mode"]:
            raise RuntimeError(
                "Optimizer was not in train mode when step is called: call its train() before training, "
                "and its eval() before evaluating or saving"
            )
        if self._in_backward and self._iteration is not None:
            return super()._advance(self._rewound(selection, self._iteration), grad_scale, max_norm, scaler)
        for group in self.param_groups:
            self._settings(group).check_numbers()
        afterwards = [_next_iteration(group)[0] for group in self.param_groups]
        with signals.held():
            norm = super()._advance(selection, grad_scale, max_norm, scaler)
            if norm is None or math.isfinite(norm.value):
                self._iteration = {}
                for group, progress in zip(self.param_groups, afterwards, strict=True):
                    self._iteration[id(group)] = _Progress._make(map(group.get, _Progress._fields))
                    group.update(progress._asdict())
        return norm

    @staticmethod
    def _rewound(selection: Selection, iteration: dict[int, _Progress]) -> Selection:
        """The selection with copies of its groups as they stood when the iteration began."""
        return [
            (group | iteration[id(group)]._asdict() if id(group) in iteration else group, first, params)
            for group, first, params in selection
        ]

    @outside_graph
    def _step_eagerly(self, grad_scale: float) -> None:
        try:
            super()._step_eagerly(grad_scale)
        finally:
            self._iteration = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._iteration = None

    @staticmethod
    def _rule(group: Mapping[str, Any]) -> Rule:
        return RULES["adamw_schedule_free"]

    @staticmethod
    def _torch_step(batch: TorchBatch) -> None:
        group = batch.group
        beta1, beta2 = map(float, group["betas"])
        progress, share = _next_iteration(group)
        rate = progress.scheduled_lr
        columns = batch.params, batch.grads, batch.state["z"], batch.state["exp_avg_sq"]
        weights, grads, zs, mean_squares = (list(map(as_real, column)) for column in columns)
        foreach.mul_(mean_squares, beta2)
        foreach.addcmul_(mean_squares, grads, grads, value=1 - beta2)
        directions = foreach.div(mean_squares, 1 - beta2**progress.k)
        foreach.sqrt_(directions)
        foreach.add_(directions, group["eps"])
        directions = foreach.div(grads, directions)
        if group["weight_decay"]:
            foreach.add_(directions, weights, alpha=group["weight_decay"])
        foreach.lerp_(weights, zs, share)
        foreach.sub_(weights, directions, alpha=rate * (1 - beta1 * (1 - share)))
        foreach.sub_(zs, directions, alpha=rate)


class _Switch(Family):
    """The step that `train()` and `eval()` take, in which the weight stands in for the gradient that it ignores."""

    @classmethod
    def run(cls, position: int, param: Tensor, state: dict[str, Any], beta1: float, train: bool) -> step.Run:
        if beta1 == 0:
            raise ValueError("with betas[0] = 0 a weight holds z alone, so there is no average to evaluate")
        group = {"toward_z": 1 - float(beta1) if train else 1 - 1 / float(beta1)}
        rounding = "compensated" if COMPENSATION in state else "nearest"
        settings = Settings(cls, RULES["schedule_free_switch"], group, rounding=rounding, offload=state["z"].is_cpu)
        moved = {key: state[key] for key in ("z", COMPENSATION) if key in state}
        if not settings.offloads(param):
            moved["z"] = moved["z"].to(param.device)  # the model may have moved since its last step
        return step.Run(settings, [library.Row(position, param, param.detach(), moved)])

    @staticmethod
    def _torch_step(batch: TorchBatch) -> None:
        for weight, z in zip(batch.params, batch.state["z"], strict=True):
            as_real(weight).lerp_(as_real(z), batch.group["toward_z"])
