"""The configurations and error cases that torch tests its own optimizers with."""

import copy
import warnings

import pytest
import torch

import goptim
from support import (
    ELEMENTWISE,
    PACKAGES,
    assert_follows,
    clones,
    native,
    random_params,
    reference,
    require_module,
    through_disk,
    train,
)


@pytest.fixture(params=[rule for rule in ELEMENTWISE if rule not in PACKAGES])
def entry(request):
    require_module("expecttest")
    # Importing torch's test helpers forbids setting torch.backends flags, for good.
    with torch.backends.__allow_nonbracketed_mutation():
        database = require_module("torch.testing._internal.common_optimizers").optim_db
    return next(entry for entry in database if entry.optim_cls.__name__ == request.param)


def configurations(entry, device, dtype):
    for case in entry.optim_inputs_func(device=device.type, dtype=dtype):
        for flag in (None, *entry.supported_impls):
            options = case.kwargs | ({flag: True} if flag in ("foreach", "fused") else {})
            has_tensor = any(map(torch.is_tensor, (options.get("lr"), *options.get("betas", ()))))
            if flag != "differentiable" and not options.get("capturable") and not (has_tensor and flag == "foreach"):
                yield options


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_configurations_with_checkpoints_swapped_both_ways(entry, dtype, device):
    rule, cases = entry.optim_cls.__name__, list(configurations(entry, device, dtype))
    assert len(cases) >= 10
    for options in cases:
        params = random_params(dtype, device)
        ours = getattr(goptim, rule)(clones(params), **copy.deepcopy(options))
        theirs = reference(rule, params, **{key: value for key, value in options.items() if key != "fused"})
        for first in (0, 3):
            with native(rows=3 * len(params)):
                train(ours, 3, first)
            train(theirs, 3, first)
            assert_follows(ours, theirs)
            from_ours, from_theirs = through_disk(ours.state_dict()), through_disk(theirs.state_dict())
            assert from_ours["param_groups"][0].keys() == from_theirs["param_groups"][0].keys()
            ours.load_state_dict(from_theirs)
            theirs.load_state_dict(from_ours)
            theirs.param_groups[0].update({flag: False for flag in ("foreach", "fused") if flag in theirs.defaults})


def test_error_cases(entry):
    cases = entry.optim_error_inputs_func(device="cpu", dtype=torch.float32)
    assert len(cases) >= 5
    for case in cases:
        given = case.optimizer_error_input
        params = random_params() if given.params is None else given.params
        with warnings.catch_warnings(), pytest.raises(case.error_type, match=case.error_regex):
            warnings.simplefilter("error")
            getattr(goptim, entry.optim_cls.__name__)(params, **given.kwargs)
