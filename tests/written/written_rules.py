"""Rules for the tests of `goptim.Optimizer`, and an oracle that calls one on real tensors."""

import torch

import goptim
from goptim import Slot
from support import assert_close, params_of


class MyAdamW(goptim.Optimizer):
    slots = {"exp_avg": Slot(), "exp_avg_sq": Slot(squared=True)}  # noqa: RUF012

    def __init__(self, params, lr=1e-2, weight_decay=0.1, **options):
        super().__init__(params, dict(lr=lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=weight_decay), **options)

    @staticmethod
    def update(weight, grad, state, group, step):
        beta1, beta2 = group["betas"]
        state["exp_avg"] = beta1 * state["exp_avg"] + (1 - beta1) * grad
        state["exp_avg_sq"] = beta2 * state["exp_avg_sq"] + (1 - beta2) * grad * grad
        root = (state["exp_avg_sq"] / (1 - beta2**step)).sqrt() + group["eps"]
        return (
            weight * (1 - group["lr"] * group["weight_decay"])
            - group["lr"] * state["exp_avg"] / (1 - beta1**step) / root
        )


class Standardised(MyAdamW):
    """It has every kind of sum, and some that depend on others."""

    @staticmethod
    def update(weight, grad, state, group, step):
        centred = grad - grad.mean()
        spread = centred.norm() / grad.numel() ** 0.5 + (grad.max() - grad.min()) + weight.abs().sum() / 1000
        state["exp_avg"].lerp_(centred / (spread + 1), 0.5)
        state["exp_avg_sq"].add_(grad.square())
        return weight - group["lr"] * state["exp_avg"] / (state["exp_avg"].abs().max() + 1)


def written(update, slots=(), counter="state"):
    """A class for a function."""
    members = dict(update=staticmethod(update), slots=slots if callable(slots) else dict(slots), counter=counter)
    return type("Rule", (goptim.Optimizer,), members)


def assert_step_follows_eager(optimizer):
    """Steps, and compares with `update` on float64 copies. The slots start at 0, and the state counts."""
    wanted = []
    for group in optimizer.param_groups:
        for param in group["params"]:
            stored = optimizer.state.get(param, {})
            weight, grad = (tensor.detach().to(torch.float64, copy=True) for tensor in (param, param.grad))
            state = {key: stored.get(key, torch.zeros_like(weight)).double().clone() for key in optimizer.slots}
            wanted.append((optimizer.update(weight, grad, state, group, int(stored.get("step", 0)) + 1), state))
    optimizer.step()
    for param, (weight, state) in zip(params_of(optimizer), wanted, strict=True):
        assert_close(param, weight)
        for key, value in state.items():
            assert_close(optimizer.state[param][key], value)
