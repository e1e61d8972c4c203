"""The hint that goptim's classes give about `patch`."""

import warnings

import pytest
import torch

import goptim
from goptim._optim import slow_passes
from goptim._runtime import torch_isa
from support import NARROW, parameter

MOST = 10_000_000


@pytest.fixture(autouse=True)
def new_process_without_an_accelerator(monkeypatch):
    monkeypatch.setattr(slow_passes, "_was_given", False)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)


def holding(weights=MOST + 1, dtype=torch.bfloat16):
    return goptim.SGD([parameter(torch.ones(1, dtype=dtype), 1), parameter(torch.empty(weights - 1, dtype=dtype))])


def hints(*optimizers):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for optimizer in optimizers * 2:
            optimizer.step()
    return sum("goptim.patch()" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("dtype", NARROW)
def test_it_comes_once_in_a_process(dtype, kernel):
    assert hints(holding(dtype=dtype), holding(dtype=dtype)) == 1


def test_it_comes_from_stepping_in_backward_too():
    optimizer = holding()
    goptim.step_in_backward(optimizer)
    with pytest.warns(UserWarning, match="goptim.patch()"):
        optimizer.param_groups[0]["params"][0].sum().backward()


def test_a_small_model_or_a_float32_one_gets_none():
    assert hints(holding(MOST), holding(dtype=torch.float32)) == 0


def test_a_patch_silences_it_even_if_the_optimizer_came_first():
    optimizer = holding()
    with goptim.patch():
        assert hints(optimizer) == 0
    assert hints(holding()) == 1


def test_an_accelerator_silences_it(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    assert hints(holding()) == 0


def test_it_is_only_for_a_dtype_that_the_cpu_lacks(monkeypatch):
    monkeypatch.setattr(torch_isa, "has_instructions", lambda dtype: dtype == torch.bfloat16)
    assert [hints(holding()), hints(holding(dtype=torch.float16))] == [0, 1]
