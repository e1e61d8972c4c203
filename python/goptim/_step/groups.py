"""Reads an optimizer's parameter groups for a step, whether its class is ours or not."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._runtime import library
from .._runtime.library import Commit, Refusal, Row
from .._state.options import Options
from .._state.settings import Family, Group, Run, Settings, group_options
from .stepper import Call

Selection = Sequence[tuple[Group, int, Sequence[Tensor]]]
"""Runs of parameters, each with its group and the position of its first parameter in the optimizer."""


@dataclass(slots=True)
class Groups:
    """It is made for one use, since an optimizer may swap its groups, its state or its options at any time."""

    optimizer: torch.optim.Optimizer
    family: Family
    options: Options
    iteration: int = 1
    moments_like_weight: bool = False
    hosts_keys: set[str] | None = None  # if the class is not ours: the keys of a group that its own step reads

    def settings(self, group: Group) -> Settings:
        guest = self.hosts_keys is not None
        if self.hosts_keys is not None and not self.hosts_keys.issuperset(group):
            group = as_read(group, self.hosts_keys)
        family = self.family.of_group(group)
        group = family.hyperparameters(self.optimizer, group)
        if family.progress_keys:
            group = dict(group)  # the step moves the group on before its last write
        rule = family.rule(group)
        options = self.options if guest else group_options(family, rule, self.options, group)
        return Settings(family, rule, group, options, self.iteration, self.moments_like_weight, guest)

    def call(self, grad_scale: float = 1.0) -> Call:
        optimizer, family = self.optimizer, self.family
        options = family.options(optimizer, self.options)
        return Call(grad_scale, options.seed, options.max_grad_norm, family.clips_to_the_limit, optimizer.state)

    def everything(self) -> Selection:
        selection, position = [], 0
        for group in self.optimizer.param_groups:
            selection.append((group, position, group["params"]))
            position += len(group["params"])
        return selection

    def runs(self, selection: Selection) -> list[Run]:
        """Of the parameters that have a gradient."""
        runs = []
        for group, first, params in selection:
            settings = self.settings(group)
            runs += settings.family.split(settings, library.collect(params, self.optimizer.state, first))
        return runs

    def expected_runs(self) -> list[Run]:
        """Of every parameter. A weight stands in for a gradient that is yet to come."""
        runs, states = [], self.optimizer.state
        for group, first, params in self.everything():
            weights = list(map(_foreseen, params))
            grads = (weight if weight.grad is None else weight.grad for weight in weights)
            pairs = enumerate(zip(weights, grads, strict=True), first)
            rows = [Row(position, param, grad, states.get(param)) for position, (param, grad) in pairs]
            settings = self.settings(group)
            runs += settings.family.split(settings, rows)
        return runs

    def each(self) -> Iterator[tuple[Tensor, Settings]]:
        for group in self.optimizer.param_groups:
            settings = self.settings(group)
            for param in group["params"]:
                yield param, settings.family.for_param(settings, param)

    def progress(self) -> list[Commit] | Refusal:
        """How an iteration moves each group on."""
        commits = []
        for group in self.optimizer.param_groups if self.family.progress_keys else ():
            if refusal := self.settings(group).bad_number():
                return refusal
            commits.append(Commit(group, self.family.progress(group)))
        return commits

    def name_of(self, position: int) -> str:
        return f"parameter {names(self.optimizer)[position]}"


def as_read(group: Group, hosts_keys: set[str]) -> Group:
    """Without the keys that another class's step ignores, to which our rule might give a meaning."""
    return {key: value for key, value in group.items() if key in hosts_keys}


def _foreseen(param: Tensor) -> Tensor:
    """An empty weight stands in for that of a lazy module, which has no shape until its first forward pass."""
    if isinstance(param, torch.nn.UninitializedParameter):
        return torch.empty(0, dtype=param.dtype, device=param.device, requires_grad=param.requires_grad)
    return param


def names(optimizer: torch.optim.Optimizer) -> list[str]:
    """Each parameter's name, or its position if it has none."""
    found: list[str] = []
    for group in optimizer.param_groups:
        given = group.get("param_names", ())[: len(group["params"])]
        found += [*given, *map(str, range(len(found) + len(given), len(found) + len(group["params"])))]
    return found
