"""State changes its format a piece at a time."""

import itertools
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import goptim
from goptim._state import pieces
from support import assert_same, parameter, snapshot, train

FORMATS = [torch.float32, torch.bfloat16, torch.int8]
PIECE = 2048


class Allocations(TorchDispatchMode):
    """Keeps every storage that an operator returns, by its address."""

    def __init__(self):
        super().__init__()
        self.storages = {}

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        self.storages |= storages_in(result)
        return result


def storages_in(tree):
    storages = (leaf.untyped_storage() for leaf in tree_leaves(tree) if torch.is_tensor(leaf))
    return {storage.data_ptr(): storage for storage in storages}


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)], ids=["contiguous", "permuted"])
@pytest.mark.parametrize(("saved_as", "loaded_as"), list(itertools.permutations(FORMATS, 2)), ids=str)
def test_pieces_give_the_bits_of_the_whole_with_no_large_temporary(saved_as, loaded_as, order, kernel):
    weight = parameter(torch.randn(3, 101, 131, dtype=torch.bfloat16).permute(order))
    saved = goptim.AdamW([weight], state_dtype=saved_as, rounding="compensated")
    train(saved, 2)
    checkpoint = saved.state_dict()
    at_once, in_pieces = (goptim.AdamW([weight], state_dtype=loaded_as) for _ in range(2))
    at_once.load_state_dict(checkpoint)
    with mock.patch.object(pieces, "PIECE", PIECE), Allocations() as made:
        in_pieces.load_state_dict(checkpoint)
    assert_same(snapshot(in_pieces), snapshot(at_once))
    kept = storages_in([weight, checkpoint["state"], in_pieces.state[weight]])
    assert 0 < max(storage.nbytes() for at, storage in made.storages.items() if at not in kept) <= 8 * PIECE


@given(st.lists(st.integers(1, 6), max_size=4), st.integers(1, 40), st.data())
def test_any_layout_is_read_and_written_in_row_major_order(shape, piece, data):
    order = data.draw(st.permutations(range(len(shape))))
    tensor = torch.randn(shape).permute(order)
    with mock.patch.object(pieces, "PIECE", piece):
        values = pieces.Values.of(tensor)
        assert_same(torch.cat([part for _, part in values.pieces()]), tensor.reshape(-1))
        assert_same(values.to(torch.float64), tensor.double())
