"""Torch's own configurations and error cases, for the two rules that are not element-wise."""

import copy
import warnings

import pytest
import torch

import goptim
from support import assert_close, clones, native, params_of, random_params, require_module, train

MATRICES = ((24, 40), (33, 17))


@pytest.fixture(params=["Adafactor", "Muon"])
def entry(request):
    require_module("expecttest")
    # Importing torch's test helpers forbids setting torch.backends flags, for good.
    with torch.backends.__allow_nonbracketed_mutation():
        database = require_module("torch.testing._internal.common_optimizers").optim_db
    return next(entry for entry in database if entry.optim_cls.__name__ == request.param)


def test_configurations(entry):
    rule, cases = entry.optim_cls.__name__, entry.optim_inputs_func(device="cpu", dtype=torch.float32)
    assert len(cases) >= 5
    for case in cases:
        start = random_params(shapes=MATRICES)
        ours = getattr(goptim, rule)(clones(start), **copy.deepcopy(case.kwargs))
        theirs = entry.optim_cls(clones(start), **case.kwargs)
        with native():
            train(ours, 3)
        train(theirs, 3)
        for got, want, first in zip(params_of(ours), params_of(theirs), start, strict=True):
            assert ours.state[got].keys() == theirs.state[want].keys()
            for key, value in ours.state[got].items():
                assert_close(value, theirs.state[want][key])
            if rule == "Muon":  # torch's products have 8 bits
                assert (got - want).norm() <= 0.05 * (want - first).norm()
            else:
                assert_close(got, want)


def test_error_cases(entry):
    cases = entry.optim_error_inputs_func(device="cpu", dtype=torch.float32)
    assert len(cases) >= 5
    for case in cases:
        given = case.optimizer_error_input
        params = random_params(shapes=MATRICES) if given.params is None else given.params
        with warnings.catch_warnings(), pytest.raises(case.error_type, match=case.error_regex):
            warnings.simplefilter("error")
            getattr(goptim, entry.optim_cls.__name__)(params, **given.kwargs).step()
