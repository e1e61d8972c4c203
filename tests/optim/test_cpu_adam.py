"""`goptim.CPUAdam`: DeepSpeed's constructor and checkpoints, without DeepSpeed."""

import copy
import inspect

import pytest
import torch

import goptim
from support import (
    FLOATS,
    assert_close,
    assert_follows,
    clones,
    parameter,
    random_params,
    reference,
    through_disk,
    train,
)


def test_the_constructor_is_deepspeeds():
    first, *rest = inspect.signature(goptim.CPUAdam).parameters.values()
    assert first.name == "model_params"
    assert [(p.name, p.default) for p in rest if p.kind == p.POSITIONAL_OR_KEYWORD] == [
        ("lr", 1e-3),
        ("bias_correction", True),
        ("betas", (0.9, 0.999)),
        ("eps", 1e-8),
        ("weight_decay", 0),
        ("amsgrad", False),
        ("adamw_mode", True),
        ("fp32_optimizer_states", True),
    ]


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize(("adamw_mode", "rule"), [(True, "AdamW"), (False, "Adam")])
def test_adamw_mode_picks_the_decay(adamw_mode, rule, amsgrad, kernel):
    params = random_params()
    theirs = reference(rule, clones(params), lr=0.1, betas=(0.8, 0.7), eps=0.01, weight_decay=0.2, amsgrad=amsgrad)
    ours = goptim.CPUAdam(params, 0.1, True, [0.8, 0.7], 0.01, 0.2, amsgrad, adamw_mode)
    for optimizer in (ours, theirs):
        train(optimizer, 3)
    assert_follows(ours, theirs)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("fp32_states", [True, False])
def test_moments_may_take_the_weights_dtype(fp32_states, dtype, kernel):
    optimizer = copy.deepcopy(goptim.CPUAdam(random_params(dtype), fp32_optimizer_states=fp32_states))
    train(optimizer, 2)
    for _ in range(2):
        dtypes = {state[key].dtype for state in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")}
        assert dtypes == {torch.float32 if fp32_states else dtype}
        optimizer.load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize("adamw_mode", [True, False])
@pytest.mark.parametrize("bias_correction", [True, False])
def test_a_checkpoint_with_an_integer_step_and_deepspeeds_group(bias_correction, adamw_mode, kernel):
    group = {"lr": 0.1, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.5, "amsgrad": False}
    state = {"step": 1, "exp_avg": torch.full((3,), 0.1), "exp_avg_sq": torch.full((3,), 0.001)}
    checkpoint = {"state": {0: state}, "param_groups": [group | {"params": [0], "bias_correction": bias_correction}]}
    weight = parameter(torch.ones(3), 1 if adamw_mode else 0.5)
    optimizer = goptim.CPUAdam([weight], bias_correction=not bias_correction, adamw_mode=adamw_mode)
    optimizer.load_state_dict(through_disk(checkpoint))
    optimizer.step()
    update = 0.1 if bias_correction else 0.1 * 0.19 / 0.001999**0.5
    assert_close(weight, torch.full((3,), (0.95 if adamw_mode else 1) - update))
    assert optimizer.state[weight]["step"] == 2


def test_bias_correction_is_a_key_of_every_group():
    optimizer = goptim.CPUAdam(random_params(), bias_correction=False)
    optimizer.add_param_group({"params": random_params()})
    optimizer.add_param_group({"params": random_params(), "bias_correction": True})
    assert [group["bias_correction"] for group in optimizer.param_groups] == [False, False, True]
