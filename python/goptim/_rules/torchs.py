"""Torch's element-wise optimizers, which torch's own functions step where no kernel can."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim.adadelta import adadelta
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam
from torch.optim.adamax import adamax
from torch.optim.asgd import asgd
from torch.optim.nadam import nadam
from torch.optim.radam import radam
from torch.optim.rmsprop import rmsprop
from torch.optim.rprop import rprop
from torch.optim.sgd import sgd

from .._runtime.rules import RULES, Rule
from .._runtime.tensors import NARROW_DTYPES
from .._state.options import Options
from .._state.settings import Family, Group, Sparse, TorchBatch

_FLAGS = ("capturable", "differentiable")


def _call(function: Callable[..., None], batch: TorchBatch, columns: str, *keywords: str, **more: Any) -> None:
    """Gives torch's function these columns of the state, and these keys of the group."""
    state = (batch.state.get(key, []) for key in columns.split())
    function(batch.params, batch.grads, *state, has_complex=batch.has_complex(), **batch.keywords(*keywords) | more)


def _betas(batch: TorchBatch) -> dict[str, Any]:
    return dict(zip(("beta1", "beta2"), batch.group["betas"], strict=True))


class Adam(Family):
    name = "Adam"
    lacks = ()
    sparse_error = "Adam does not support sparse gradients, please consider SparseAdam instead"
    examples = ({}, {"amsgrad": True, "maximize": True})

    def rule(self, group: Mapping[str, Any]) -> Rule:
        return RULES["amsgrad" if group.get("amsgrad") else "adam"]

    def torch_step(self, batch: TorchBatch) -> None:
        keywords = ("lr", "eps", "weight_decay", "amsgrad", "decoupled_weight_decay", *_FLAGS)
        _call(adam, batch, "exp_avg exp_avg_sq max_exp_avg_sq step", *keywords, fused=batch.fused, **_betas(batch))


class AdamW(Adam):
    name = "AdamW"


class Adamax(Family):
    name = "Adamax"
    lacks: tuple[str, ...] = ()

    def values(self, group: Mapping[str, Any]) -> dict[str, Any]:
        # Only the C ABI decouples its decay. A group may have the key from another optimizer's checkpoint.
        return super().values(group) | {"decoupled_weight_decay": False}

    def torch_step(self, batch: TorchBatch) -> None:
        # As in the kernels, a zero gradient with eps=0 leaves the weight alone.
        eps = batch.group["eps"] or torch.finfo(torch.float32).tiny
        _call(adamax, batch, "exp_avg exp_inf step", "lr", "weight_decay", *_FLAGS, eps=eps, **_betas(batch))


class NAdam(Family):
    name = "NAdam"
    examples = (
        {},
        {"weight_decay": 0.125, "momentum_decay": 0.5, "maximize": True},
        {"weight_decay": 0.125, "decoupled_weight_decay": True},
    )

    def torch_step(self, batch: TorchBatch) -> None:
        keywords = ("lr", "eps", "weight_decay", "momentum_decay", "decoupled_weight_decay", *_FLAGS)
        _call(nadam, batch, "exp_avg exp_avg_sq mu_product step", *keywords, **_betas(batch))


class RAdam(Family):
    name = "RAdam"
    examples = ({}, {"weight_decay": 0.125, "maximize": True}, {"weight_decay": 0.125, "decoupled_weight_decay": True})

    def torch_step(self, batch: TorchBatch) -> None:
        keywords = ("lr", "eps", "weight_decay", "decoupled_weight_decay", *_FLAGS)
        _call(radam, batch, "exp_avg exp_avg_sq step", *keywords, **_betas(batch))


class Adadelta(Family):
    name = "Adadelta"
    lacks = ("bias_correction", "lazy")
    examples = ({}, {"rho": 0.5, "weight_decay": 0.125, "maximize": True})

    def torch_step(self, batch: TorchBatch) -> None:
        _call(adadelta, batch, "square_avg acc_delta step", "lr", "rho", "eps", "weight_decay", *_FLAGS)


class Adagrad(Family):
    name = "Adagrad"
    sparse_error = "weight_decay option is not compatible with sparse gradients"
    examples = ({}, {"lr_decay": 0.25, "initial_accumulator_value": 0.5, "weight_decay": 0.125, "maximize": True})

    def hyperparameters(self, optimizer: torch.optim.Optimizer, group: Group) -> Group:
        # Torch starts every sum from the constructor's value, whatever its group says.
        return group | {"initial_accumulator_value": optimizer.defaults["initial_accumulator_value"]}

    def sparse(self, group: Mapping[str, Any]) -> Sparse:
        return Sparse.REFUSED if group["weight_decay"] != 0 else Sparse.ROWS

    def torch_step(self, batch: TorchBatch) -> None:
        _call(adagrad, batch, "sum step", "lr", "lr_decay", "weight_decay", "eps", "differentiable", fused=batch.fused)


class ASGD(Family):
    name = "ASGD"
    lacks = ("bias_correction", "lazy")
    examples = ({}, {"t0": 1, "lambd": 0.25, "weight_decay": 0.125, "maximize": True})

    def torch_step(self, batch: TorchBatch) -> None:
        # The batched form wants eta and mu beside the weight, where they are only if it is capturable.
        batched = batch.foreach if batch.group.get("capturable") else False
        _call(asgd, batch, "ax mu eta step", "lr", "lambd", "alpha", "t0", "weight_decay", *_FLAGS, foreach=batched)


class RMSprop(Family):
    name = "RMSprop"
    examples = (
        {},
        {"momentum": 0.75, "weight_decay": 0.125},
        {"centered": True, "maximize": True},
        {"centered": True, "momentum": 0.75},
    )

    def rule(self, group: Mapping[str, Any]) -> Rule:
        name = "rmsprop_centered" if group.get("centered") else "rmsprop"
        return RULES[f"{name}_momentum" if group.get("momentum") else name]

    def unusable(self, rule: Rule, options: Options) -> str | None:
        if options.state_dtype in NARROW_DTYPES and all(slot.wide for slot in rule.slots):
            return (
                f"centered RMSprop with no momentum has no state that can take state_dtype={options.state_dtype}: "
                "its variance needs both means in float32"
            )
        return super().unusable(rule, options)

    def torch_step(self, batch: TorchBatch) -> None:
        keywords = ("lr", "alpha", "eps", "weight_decay", "momentum", "centered", *_FLAGS)
        _call(rmsprop, batch, "square_avg grad_avg momentum_buffer step", *keywords)


class Rprop(Family):
    name = "Rprop"
    lacks = ("bias_correction", "lazy")
    pairs = (("etas", "eta_minus", "eta_plus"), ("step_sizes", "step_size_min", "step_size_max"))
    examples = ({}, {"etas": (0.25, 1.5), "step_sizes": (0.002, 0.02), "maximize": True})

    def torch_step(self, batch: TorchBatch) -> None:
        names = ("etaminus", "etaplus", "step_size_min", "step_size_max")
        numbers = dict(zip(names, (*batch.group["etas"], *batch.group["step_sizes"]), strict=True))
        _call(rprop, batch, "prev step_size step", *_FLAGS, **numbers)


class SGD(Family):
    name = "SGD"
    sparse_error = "add(sparse, dense) is not supported. Use add(dense, sparse) instead."  # from its weight decay
    examples = ({}, {"momentum": 0.9, "dampening": 0.2}, {"momentum": 0.8, "nesterov": True, "maximize": True})

    def rule(self, group: Mapping[str, Any]) -> Rule:
        return RULES["sgd_momentum" if group["momentum"] != 0 else "sgd"]

    def sparse(self, group: Mapping[str, Any]) -> Sparse:
        if group["weight_decay"] != 0:
            return Sparse.REFUSED
        return Sparse.EVERY_ROW if group["momentum"] != 0 else Sparse.ROWS

    def torch_step(self, batch: TorchBatch) -> None:
        buffers: list[Any] = batch.state.get("momentum_buffer") or [None] * len(batch.params)
        # A new buffer holds zeros, so with no dampening it becomes the first gradient.
        dampening = 0 if batch.fresh else batch.group["dampening"]
        keywords = batch.keywords("lr", "momentum", "weight_decay", "nesterov")
        sgd(batch.params, batch.grads, buffers, dampening=dampening, fused=batch.fused, **keywords)
