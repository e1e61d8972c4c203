"""Work that torch does on one thread, and the patch on several, does not make a fork hang."""

import pytest
import torch

import goptim
from support import native, parameter
from workers import TWO_THREADS, Workers, in_children

worker = Workers(env=TWO_THREADS)


def step():
    with native():
        torch.optim.SGD([parameter(torch.ones(16_000), 1) for _ in range(40)]).step()


def parallel_in_torch():
    assert torch.ones(1 << 20).sum() == 1 << 20


WORK = {
    "step": step,
    "dropout": lambda: torch.nn.functional.dropout(torch.ones(64, 128)),
    "product": lambda: torch.ones(128, 128).half() @ torch.ones(128, 128).half(),
}


@pytest.mark.parametrize("name", WORK)
@worker
def test_in_the_child_and_then_in_the_parent(name):
    with goptim.patch():
        parallel_in_torch()
        in_children(WORK[name])
        WORK[name]()
        in_children(parallel_in_torch, lambda: (parallel_in_torch(), in_children(parallel_in_torch)))
        parallel_in_torch()
    assert torch.get_num_threads() == 2
