"""What the tests of sparse gradients share."""

import inspect

import torch

from goptim._cli.optimizers import OPTIMIZERS
from support import parameter

LAZY = [name for name, rule in OPTIMIZERS.items() if "lazy" in inspect.signature(rule).parameters]
LAZY_EXAMPLES = [(name, example) for name in LAZY for example in OPTIMIZERS[name]._family.examples]


def sparse(rows, values, shape):
    """An uncoalesced gradient whose indices nothing has checked."""
    indices = torch.as_tensor(rows, dtype=torch.int64)
    return torch.sparse_coo_tensor(torch.atleast_2d(indices), values, shape, check_invariants=False)


def lookups(shape, seed, count=24, dtype=torch.float32):
    """A gradient that repeats rows and never names the last. Its sums are exact in every dtype."""
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randint(shape[0] - 1, (count,), generator=generator)
    values = torch.randint(-8, 9, (count, *shape[1:]), generator=generator) / 8
    return sparse(rows, values.to(dtype), shape)


def table(shape=(40, 5), dtype=torch.float32):
    return parameter(torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype))


def train(optimizer, steps, first=0):
    for seed in range(first, first + steps):
        for group in optimizer.param_groups:
            for param in group["params"]:
                param.grad = lookups(param.shape, seed, dtype=param.dtype)
        optimizer.step()
    return optimizer


def as_tensors(state):
    """State that tolerances can compare: SparseAdam counts in an int, and SGD's momentum may be sparse."""
    return {key: torch.as_tensor(value).to_dense() for key, value in state.items()}
