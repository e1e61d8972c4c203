"""What one extreme gradient does to the other weights of its int8 block."""

import math

import pytest
import torch

import goptim
from support import assert_same, native, parameter, through_disk

GRAD, SPOILT = 1e-4, 200
OTHERS = torch.arange(4096) != SPOILT
MODES = [(torch.float32, "nearest"), (torch.bfloat16, "stochastic"), (torch.bfloat16, "compensated")]


def after_outlier(outlier, rule="AdamW", dtype=torch.float32, state_dtype=torch.int8, **options):
    """An optimizer that has taken 20 steps on equal gradients, of which one was the outlier in the third."""
    weight = parameter(torch.ones(4096, dtype=dtype), GRAD)
    optimizer = getattr(goptim, rule)([weight], lr=1e-2, state_dtype=state_dtype, **options)
    with native(rows=20):
        for step in range(20):
            weight.grad[SPOILT] = outlier if step == 2 else GRAD
            optimizer.step()
    return optimizer, weight


@pytest.mark.filterwarnings("ignore:.*amsgrad")
@pytest.mark.parametrize("outlier", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize(("dtype", "rounding"), MODES, ids=str)
@pytest.mark.parametrize(
    ("rule", "options"), [("AdamW", {}), ("AdamW", {"amsgrad": True}), ("Adam", {"weight_decay": 1e-4}), ("Adamax", {})]
)
def test_a_non_finite_gradient_spoils_only_its_own_weight(rule, options, dtype, rounding, outlier):
    _, got = after_outlier(outlier, rule, dtype, rounding=rounding, **options)
    _, want = after_outlier(GRAD, rule, dtype, rounding=rounding, **options)
    assert got[SPOILT].isnan()
    assert_same(got[OTHERS], want[OTHERS])
    assert got[OTHERS].float().mean() < 0.85


def test_a_nan_in_a_converted_checkpoint_does_not_stop_its_block():
    wide, weight = after_outlier(math.nan, state_dtype=None)
    narrow = goptim.AdamW([weight], state_dtype=torch.int8)
    narrow.load_state_dict(through_disk(wide.state_dict()))
    before = weight.detach().clone()
    with native(rows=1):
        narrow.step()
    assert (before - weight)[OTHERS].min() > 0.008
