"""A sparse gradient cannot be offloaded, unless its table is on the CPU already."""

import pytest
import torch
from devices import queue_grads, weights_on
from torch._subclasses.fake_tensor import FakeTensorMode

import goptim
from support import native, parameter


def first_row_of(weight):
    indices, values = torch.zeros(1, 1, dtype=torch.int64), torch.ones(1, weight.shape[1])
    return torch.sparse_coo_tensor(indices, values, weight.shape, check_invariants=True)


def test_a_sparse_gradient_is_refused():
    """The meta device is never offloaded, and the simulated one has no sparse tensors, so a fake GPU stands in."""
    with FakeTensorMode():
        weight = torch.ones(4, 3, device="cuda")
        indices = torch.zeros(1, 1, dtype=torch.int64, device="cuda")
        values = torch.ones(1, 3, device="cuda")
        weight.grad = torch.sparse_coo_tensor(indices, values, weight.shape, check_invariants=False)
    optimizer = goptim.AdamW([weight], lazy=True, offload=True)
    with pytest.raises(RuntimeError, match="parameter 0: offload=True cannot work here: the gradient is sparse"):
        optimizer.step()
    assert not optimizer.state


def test_a_table_on_the_cpu_steps_beside_offloaded_weights(gpu):
    (dense,), table = weights_on(gpu.device, shapes=[(4, 3)]), parameter(torch.ones(4, 3))
    before = dense.detach().cpu()
    optimizer = goptim.SGD([dense, table], lr=0.5, offload=True)
    queue_grads(gpu, [dense], 0)
    table.grad = first_row_of(table)
    with native(rows=2):
        optimizer.step()
    assert table[:, 0].tolist() == [0.5, 1, 1, 1]
    torch.testing.assert_close(dense.detach().cpu(), before - 0.5 * dense.grad.cpu())
