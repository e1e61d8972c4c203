"""Steps of embedding tables, on the uncoalesced sparse gradients that autograd makes."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import SGD, Adagrad, SparseAdam, random
from .. import contestants as who
from ..case import Bar, Case
from ..contestants import Contestant, Step
from ..shapes import Shapes
from ..workload import Workload

_LOOKUPS = 65_536
_BATCHES = 8  # together their rows outgrow any cache
_TABLE: Shapes = ((2_000_000, 64),)
_FEWER_ROWS = "goptim, a tenth of the rows"

Draw = Callable[[int, int, torch.Generator], Tensor]


def _uniform(rows: int, count: int, generator: torch.Generator) -> Tensor:
    return torch.randint(rows, (count,), generator=generator)


def _skewed(rows: int, count: int, generator: torch.Generator) -> Tensor:
    """Zipf's law, as for words in order of frequency: row r is drawn in proportion to 1 / (r + 1)."""
    return (rows ** torch.rand(count, dtype=torch.float64, generator=generator)).long() - 1


def _gradients(table: Tensor, draw: Draw) -> list[Tensor]:
    generator, (rows, width) = torch.Generator().manual_seed(0), table.shape
    count = min(_LOOKUPS, rows)
    values = random.normal((count, width), std=1e-3, seed=0, device="cpu")
    indices = [draw(rows, count, generator).unsqueeze(0) for _ in range(_BATCHES)]
    return [torch.sparse_coo_tensor(batch, values, table.shape, check_invariants=True) for batch in indices]


def _contestant(name: str, optimizer_class: Any, draw: Draw, divisor: int = 1) -> Contestant:
    def prepare(workload: Workload) -> Step:
        ((rows, width),) = workload.shapes
        table = torch.nn.Parameter(random.normal((max(rows // divisor, 1), width), std=0.02, seed=1, device="cpu"))
        gradients = itertools.cycle(_gradients(table, draw))
        optimizer = optimizer_class([table], lr=1e-3)
        table.grad = next(gradients)
        if name != who.DEFAULT:
            who.require_kernel(optimizer)

        def step() -> None:
            table.grad = next(gradients)
            with torch.sparse.check_sparse_tensor_invariants(False):  # the default, which torch warns of if implicit
                optimizer.step()

        return step

    return Contestant(name, prepare, 0)


def _against_torch(name: str, optimizer_class: type[torch.optim.Optimizer], draw: Draw, ratio: float) -> Case:
    rule, indices = optimizer_class.__name__, "skewed" if draw is _skewed else "uniform"
    return Case(
        name,
        f"{rule}, {_LOOKUPS:,} {indices} lookups in a 2M x 64 table",
        _TABLE,
        (_contestant(who.OURS, optimizer_class, draw), _contestant(who.DEFAULT, getattr(torch.optim, rule), draw)),
        [Bar(ratio, (who.DEFAULT,))],
        footprint=26,
        seconds=6,
    )


CASES = [
    _against_torch("sparse-adam", SparseAdam, _uniform, 7),
    _against_torch("sparse-adam-skewed", SparseAdam, _skewed, 3.5),
    _against_torch("sparse-adagrad", Adagrad, _uniform, 3),
    _against_torch("sparse-sgd", SGD, _uniform, 1),
    Case(
        "sparse-rows",
        f"SparseAdam, {_LOOKUPS:,} uniform lookups in a 20M x 16 table",
        ((20_000_000, 16),),
        (_contestant(who.OURS, SparseAdam, _uniform), _contestant(_FEWER_ROWS, SparseAdam, _uniform, divisor=10)),
        [Bar(1 / 2.5, (_FEWER_ROWS,))],  # work that followed the table would give 0.1
        footprint=14,
        seconds=8,
    ),
]
