import pytest
import torch


@pytest.fixture(autouse=True)
def unchecked_sparse_tensors():
    """Torch's default, which its own optimizers warn of unless it is chosen."""
    with torch.sparse.check_sparse_tensor_invariants(False):
        yield
