"""New state is cleared in one call for each slot, which shares it among the threads as a step does."""

from unittest import mock

import pytest
import torch

import goptim
from goptim._runtime import library
from support import assert_same, clones, random_params, snapshot, train

SHAPES = [(70, 1000), (0,), (), (5000,), (9, 4, 3, 3)]


@pytest.fixture
def spoiling():
    """Makes `torch.empty` give NaN, or an integer's largest value."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("dtype", "state_dtype"), [(torch.float32, None), (torch.complex64, None), (torch.bfloat16, torch.int8)], ids=str
)
def test_new_state_is_cleared_slot_by_slot_before_it_is_read(dtype, state_dtype, spoiling, kernel):
    params = random_params(dtype, shapes=SHAPES)
    ours, cleared_by_torch = (goptim.AdamW(p, state_dtype=state_dtype) for p in (params, clones(params)))
    with mock.patch.object(library, "zero", wraps=library.zero) as zero:
        train(ours, 2)
    with mock.patch.object(library, "zero", lambda tensors: [tensor.zero_() for tensor in tensors]):
        train(cleared_by_torch, 2)
    assert_same(snapshot(ours), snapshot(cleared_by_torch))
    assert all(param.isfinite().all() for param in params)
    cleared = [[tensor.data_ptr() for tensor in call.args[0]] for call in zero.call_args_list]
    assert cleared == [[ours.state[param][key].data_ptr() for param in params] for key in ("exp_avg", "exp_avg_sq")]
