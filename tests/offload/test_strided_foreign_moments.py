"""bitsandbytes' moments of a weight that was not contiguous, whose order depends on where it ran."""

import pytest
import torch

import goptim
from support import assert_same, parameter


def loaded_moment(saved):
    weight = parameter(torch.ones(saved.shape, device=saved.device))
    optimizer = goptim.Lion([weight])
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: {"step": 1, "state1": saved}}})
    return optimizer.state[weight]["exp_avg"]


def test_on_the_cpu_they_follow_their_strides_with_a_warning():
    saved = torch.arange(6.0).view(3, 2).t()
    with pytest.warns(UserWarning, match="If the run was on a GPU"):
        assert_same(loaded_moment(saved), saved)


def test_on_another_device_they_are_in_the_order_of_memory(simulation):
    memory = torch.arange(6.0).to(simulation.device)
    assert_same(loaded_moment(memory.view(3, 2).t()).cpu(), torch.arange(6.0).view(2, 3))
