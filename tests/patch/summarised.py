"""Optimizers for the summary to count, and the rows of its table."""

import itertools

import torch

import goptim
from support import parameter

COLUMNS = ("calls", "time", "share", "state")


def rows(name):
    header, *lines = goptim.summary().splitlines()
    edges = [len(f"goptim: {name}"), *(header.index(column) + len(column) for column in COLUMNS), None]
    cells = [
        [line[a:b].strip() for a, b in itertools.pairwise(edges)]
        for line in lines
        if line.startswith(f"goptim: {name}  ")
    ]
    return [dict(zip((*COLUMNS, "where"), row, strict=True)) for row in cells]


def row(name):
    (only,) = rows(name)
    return only


def fit(optimizer, steps=4):
    for _ in range(steps):
        optimizer.step()
    return optimizer


def weights(size=1000, dtype=torch.float32):
    return [parameter(torch.ones(size, dtype=dtype), 1)]


def foreign(name="Plain", module="other", clock=None, lr=1e-4, **defaults):
    """An optimizer class of another package, whose step takes a second."""

    def __init__(self, params):
        torch.optim.Optimizer.__init__(self, params, dict(lr=lr, **defaults))

    def step(self, closure=None):
        loss = closure() if closure else None
        for param in self.param_groups[0]["params"]:
            self.state[param]["history"] = [torch.zeros_like(param), {"more": torch.zeros_like(param)}]
            param.data.sub_(param.grad, alpha=lr)
        if clock:
            clock.seconds += 1
        return loss

    return type(name, (torch.optim.Optimizer,), {"__init__": __init__, "step": step, "__module__": module})


def half_stuck():
    """A step of 0.001 is lost on the first 7,500, and moves the next 2,500. The rest have no gradient."""
    values = torch.cat([torch.ones(7500), torch.zeros(2500), torch.ones(10_000)]).bfloat16()
    return [parameter(values, (torch.arange(20_000) < 10_000).bfloat16())]
