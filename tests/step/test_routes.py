"""An odd parameter costs only itself, and clipping costs no native call of its own."""

from unittest import mock

import pytest
import torch

import goptim
from goptim._runtime import library
from goptim._step import sort
from support import Subclass, assert_close, native, parameter, random_params, train

pytestmark = pytest.mark.filterwarnings("ignore:goptim steps")


def spy(module, name):
    return mock.patch.object(module, name, wraps=getattr(module, name))


@pytest.mark.parametrize("odd", [torch.ones(3, dtype=torch.complex64), torch.ones(3).as_subclass(Subclass)])
@pytest.mark.parametrize("options", [{}, {"state_dtype": torch.int8, "rounding": "compensated", "max_grad_norm": 1}])
def test_only_the_odd_parameter_is_routed(options, odd):
    plain = random_params(torch.bfloat16, shapes=[(5,), (5000,)])
    optimizer = goptim.AdamW([plain[0], parameter(odd.clone()), plain[1]], **options)
    train(optimizer, 1)
    with spy(sort, "route") as routed:
        train(optimizer, 1)
    assert [call.args[0].position for call in routed.call_args_list] == [1]


@pytest.mark.parametrize("steps_before", [0, 1])
def test_clipping_and_the_step_are_one_native_call(steps_before):
    params = [*random_params(), *random_params(torch.complex64)]
    optimizer = goptim.AdamW([{"params": params[:3]}, {"params": params[3:]}], max_grad_norm=1)
    train(optimizer, steps_before)
    with native(), spy(library, "step") as steps, spy(library, "sum_squares") as sums:
        train(optimizer, 1)
    assert (steps.call_count, sums.call_count) == (1, 0)
    assert_close(optimizer.grad_norm, torch.nn.utils.get_total_norm([param.grad for param in params]))


def test_a_profiler_still_sees_the_step(kernel):
    optimizer = goptim.AdamW(random_params())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        train(optimizer, 1)
    assert "Optimizer.step#AdamW.step" in {event.name for event in profile.events()}
