"""Schedule-free's two forms of a weight, and the numbers that its groups count."""

import pytest
import torch

import goptim
from support import (
    Subclass,
    assert_close,
    assert_follows,
    assert_same,
    build,
    clones,
    counting,
    native,
    pair,
    parameter,
    params_of,
    random_params,
    reference,
    refused,
    set_grads,
    snapshot,
    through_disk,
    train,
)

RULE = "AdamWScheduleFree"
OPTIONS = {"lr": 0.05, "warmup_steps": 4, "r": 1, "weight_decay": 0.1}


def counts(optimizer):
    return [group["k"] for group in optimizer.param_groups]


def backward(params):
    sum(param.sin().sum() for param in params).backward()


@pytest.mark.parametrize("beta1", [0.9, 0.25, 1.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_both_forms_follow_the_reference(dtype, beta1):
    ours, theirs = pair(RULE, random_params(dtype), betas=(beta1, 0.99), **OPTIONS)
    for first, mode in enumerate(["eval", "eval", "train", "train", "eval"]):
        for optimizer in (ours, theirs):
            if optimizer.param_groups[0]["train_mode"]:
                train(optimizer, 2, 2 * first)
        switches = ours.param_groups[0]["train_mode"] != (mode == "train")
        with native(rows=4 * switches):
            getattr(ours, mode)()
        getattr(theirs, mode)()
        assert_follows(ours, theirs)


def test_a_checkpoint_saved_for_evaluation_resumes_in_either_package(kernel):
    ours, theirs = pair(RULE, random_params(), **OPTIONS)
    for optimizer in (ours, theirs):
        train(optimizer, 3)
        optimizer.eval()
    resumed = goptim.AdamWScheduleFree(params_of(theirs)), reference(RULE, params_of(ours))
    for optimizer, saved in zip(resumed, (theirs, ours), strict=True):
        optimizer.load_state_dict(through_disk(saved.state_dict()))
        optimizer.train()
        train(optimizer, 3, first=3)
    assert_follows(*resumed)
    assert counts(resumed[0]) == counts(resumed[1]) == [6]


def test_the_compensation_switches_with_its_weight(kernel):
    narrow = build(RULE, random_params(torch.bfloat16), rounding="compensated", state_dtype=torch.float32)
    wide = build(RULE, [parameter(param.detach().float()) for param in params_of(narrow)])
    for seed in range(5):
        set_grads(params_of(narrow), seed)
        for param, twin in zip(params_of(narrow), params_of(wide), strict=True):
            twin.grad = param.grad.float()
        for optimizer in (narrow, wide):
            optimizer.step()
            optimizer.eval()
            optimizer.train()
    for (weight, state), (want, _) in zip(snapshot(narrow), snapshot(wide), strict=True):
        joined = (weight.float().view(torch.int32) + state["compensation"].int()).view(torch.float32)
        assert_same(joined, want)


def test_switching_leaves_the_state_and_the_gradients(kernel):
    params = random_params(torch.bfloat16, shapes=[(5000,)])
    optimizer = build(RULE, params, rounding="stochastic", state_dtype=torch.int8, **OPTIONS)
    train(optimizer, 3)
    ((weight, state),), grad = snapshot(optimizer), params[0].grad.clone()
    optimizer.eval()
    assert_same(optimizer.state[params[0]], state)
    assert_same(params[0].grad, grad)
    assert_close(params[0], weight.float().lerp(state["z"], 1 - 1 / 0.9))
    assert state["z"].dtype == torch.float32


def test_switching_invalidates_a_graph(kernel):
    weight = parameter(torch.ones(3), grad=1)
    optimizer = build(RULE, [weight])
    optimizer.step()
    loss = (weight * weight).sum()
    optimizer.eval()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_torchs_path_switches_too():
    params = random_params()
    theirs = reference(RULE, clones(params), **OPTIONS)
    ours = build(RULE, [param.detach().as_subclass(Subclass).requires_grad_() for param in params], **OPTIONS)
    with pytest.warns(UserWarning, match="with torch's code"):
        train(ours, 3)
    train(theirs, 3)
    with counting() as count:
        ours.eval()
    theirs.eval()
    assert count.by_torch == len(params)
    assert_follows(ours, theirs)


def test_a_complex_weight_is_pairs_of_reals(kernel):
    weight = parameter(torch.randn(9, dtype=torch.complex64))
    pairs = parameter(torch.view_as_real(weight.detach()).clone())
    optimizers = [build(RULE, [param], **OPTIONS) for param in (weight, pairs)]
    for seed in range(3):
        set_grads([weight], seed)
        pairs.grad = torch.view_as_real(weight.grad)
        for optimizer in optimizers:
            optimizer.step()
    for optimizer in optimizers:
        optimizer.eval()
    assert_same(torch.view_as_real(weight), pairs)


def test_a_step_outside_train_mode_is_refused():
    optimizer = goptim.AdamWScheduleFree(random_params())
    with refused(optimizer, RuntimeError, "not in train mode"):
        train(optimizer, 1)
    goptim.step_in_backward(optimizer)
    with refused(optimizer, RuntimeError, "not in train mode"):
        backward(params_of(optimizer))
    assert counts(optimizer) == [0]


def test_a_failed_step_or_switch_changes_no_group():
    optimizer = build(RULE, [{"params": param} for param in random_params(shapes=[(3,), (4,)])])
    train(optimizer, 2)
    optimizer.state[params_of(optimizer)[1]]["z"] = torch.zeros(5)
    before = optimizer.state_dict()["param_groups"]
    for call in (optimizer.step, optimizer.eval):
        with refused(optimizer, RuntimeError, "parameter 1: z has shape"):
            call()
    assert optimizer.state_dict()["param_groups"] == before


def test_with_no_momentum_there_is_no_average_to_evaluate():
    optimizer = build(RULE, random_params(), betas=(0, 0.9))
    train(optimizer, 1)
    with refused(optimizer, ValueError, "no average"):
        optimizer.eval()


@pytest.mark.parametrize(
    ("options", "name"),
    [({"lr": -1}, "learning rate"), ({"betas": (0.9, 1)}, "beta2"), ({"warmup_steps": -1}, "warmup_steps")],
    ids=str,
)
def test_bad_numbers_are_refused_by_the_constructor(options, name):
    with pytest.raises(ValueError, match=name):
        goptim.AdamWScheduleFree(random_params(), **options)


def test_a_warm_up_from_a_rate_of_zero_follows_the_reference(kernel):
    optimizers = pair(RULE, random_params(), lr=0.0)
    for optimizer in optimizers:
        train(optimizer, 2)
        optimizer.param_groups[0]["lr"] = 0.1
        train(optimizer, 2, first=2)
    assert_follows(*optimizers)


def test_a_group_added_in_training_is_evaluated_too(kernel):
    optimizer, late = build(RULE, random_params()), parameter(torch.ones(2), grad=1)
    optimizer.add_param_group({"params": late, "lr": 0.1})
    optimizer.step()
    optimizer.step()
    optimizer.eval()
    assert_close(late, torch.full((2,), 0.85))


@pytest.mark.parametrize("calls_step", [True, False])
def test_each_backward_pass_is_one_iteration(calls_step, kernel):
    params = random_params()
    early, late = (
        build(RULE, [{"params": own[:3]}, {"params": own[3:]}], **OPTIONS) for own in (clones(params), params)
    )
    goptim.step_in_backward(early)
    for used in (slice(4), slice(1), slice(1, 4), slice(4)):
        backward(params_of(early)[used])
        if calls_step:
            early.step()
        backward(params[used])
        late.step()
        late.zero_grad()
        assert counts(early) == counts(late)
    assert_same(snapshot(early), snapshot(late))


def test_accumulated_passes_are_one_iteration(kernel):
    params = random_params()
    early, late = build(RULE, clones(params), **OPTIONS), build(RULE, params, **OPTIONS)
    handle = goptim.step_in_backward(early)
    for _ in range(2):
        with handle.paused():
            backward(params_of(early))
        backward(params_of(early)[1:])  # which leaves the first gradient to step()
        backward(params)
        backward(params[1:])
        for optimizer in (early, late):
            optimizer.step()
            optimizer.zero_grad()
    handle.remove()
    for optimizer in (early, late):
        train(optimizer, 1)
    assert counts(early) == [3]
    assert_same(snapshot(early), snapshot(late))
