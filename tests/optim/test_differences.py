"""Torch's side of docs/differences.md, where the tests of goptim's side do not show it."""

import math

import pytest
import torch

import goptim
from support import assert_close, pair, parameter, params_of, random_params, reference, train


def test_float16_weights_and_moments():
    weights = [parameter(torch.ones(1, dtype=torch.float16), 1e-4)]
    theirs = reference("Adam", weights)
    theirs.step()
    assert not weights[0].isfinite()
    assert theirs.state[weights[0]]["exp_avg_sq"] == 0


def test_an_integer_beta():
    with pytest.raises(ValueError, match="betas"):
        reference("AdamW", random_params(), betas=(0, 0.999))
    assert goptim.AdamW(random_params(), betas=(0, 0.999)).defaults["betas"] == (0, 0.999)


def test_a_gradient_of_another_dtype(kernel):
    ours, theirs = pair("Adam", [parameter(torch.ones(2), torch.ones(2, dtype=torch.bfloat16))], lr=0.1)
    with pytest.raises(RuntimeError, match="dtype"):
        theirs.step()
    ours.step()
    assert_close(params_of(ours)[0], torch.full((2,), 0.9))


def test_torchs_step_checks_no_hyperparameter():
    theirs = reference("Adam", [parameter(torch.ones(1), 1)])
    theirs.param_groups[0]["eps"] = math.nan
    theirs.step()
    assert params_of(theirs)[0].isnan()


def test_torch_shares_a_checkpoints_tensors():
    params = random_params()
    saved, loaded = reference("Adam", params), reference("Adam", params)
    train(saved, 1)
    loaded.load_state_dict(saved.state_dict())
    assert loaded.state[params[1]]["exp_avg"].data_ptr() == saved.state[params[1]]["exp_avg"].data_ptr()


def test_a_key_that_the_checkpoint_lacks():
    ours, theirs = pair("Adam", random_params(), maximize=True)
    checkpoint = theirs.state_dict()
    del checkpoint["param_groups"][0]["maximize"]
    for optimizer, want in ((ours, True), (theirs, False)):
        optimizer.load_state_dict(checkpoint)
        assert optimizer.param_groups[0]["maximize"] is want


def test_torchs_step_fails_partway():
    saved = reference("Adam", random_params(shapes=[(3,), (4, 6)]))
    train(saved, 1)
    params = [parameter(torch.ones(shape), 1) for shape in [(3,), (40, 60)]]
    theirs = reference("Adam", params)
    theirs.load_state_dict(saved.state_dict())
    with pytest.raises(RuntimeError, match="size"):
        theirs.step()
    assert (params[0] != 1).all()


@pytest.mark.parametrize("grad", [math.inf, 60000])
def test_clip_grad_norm_overflows_and_writes_the_gradients(grad):
    weight = parameter(torch.ones(4, dtype=torch.float16), grad)
    assert torch.nn.utils.clip_grad_norm_([weight], 1).isinf()
    assert not (weight.grad > 0).any()
