"""AdamW that averages its iterates in place of a learning-rate schedule."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._rules import schedule_free
from .._runtime import library
from .._runtime.rules import COMPENSATION
from .._runtime.torch_private import outside_graph
from .._state.settings import Group, Settings
from .._step.groups import Selection
from .._step.scaler import Scaler
from .._step.step import advance
from .._step.stepper import Call
from . import restoring
from .base import NativeOptimizer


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

    _family = schedule_free.AdamWScheduleFree()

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
        **options: Any,
    ) -> None:
        self._set_options(options)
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
            **schedule_free.Progress(k=0, weight_sum=0.0, lr_max=-1.0, scheduled_lr=0.0)._asdict(),
        }
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            if refusal := self._groups().settings(self.defaults | param_group).bad_number():
                raise refusal.raised()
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
        self._leave_out_unusable(restoring.expected)
        groups, switch = self._groups(), schedule_free.Switch()
        changing = [run for run in groups.everything() if run[0]["train_mode"] != train]
        for group, _, params in changing:
            self._bring_back(params, groups.settings(group))
        # A parameter has no z before its first step, and until then its two forms are one.
        runs = [
            switch.run(position, param, self.state[param], group["betas"][0], train)
            for group, first, params in changing
            for position, param in enumerate(params, first)
            if "z" in self.state.get(param, ())
        ]
        commits = [library.Commit(group, {"train_mode": train}) for group, _, _ in changing]
        advance(runs, Call(commits=commits, name_of=groups.name_of, on_torch_path=self._on_torch_path))

    def _bring_back(self, params: Sequence[Tensor], settings: Settings) -> None:
        """A framework may have moved offloaded state. The switch must write the state itself, and not a copy of it."""
        for param in filter(settings.offloads, params):
            state = self.state.get(param, {})
            for key in state.keys() & {"z", COMPENSATION}:
                state[key] = state[key].cpu().contiguous()

    def _advance(
        self, selection: Selection | None, grad_scale: float = 1.0, scaler: Scaler | None = None
    ) -> library.Norm | None:
        if not self.param_groups[0]["train_mode"]:
            raise RuntimeError(
                "Optimizer was not in train mode when step is called: call its train() before training, "
                "and its eval() before evaluating or saving"
            )
        return super()._advance(selection, grad_scale, scaler)
