"""What frameworks and users rely on beyond the numbers: classes, state, groups, hooks, autograd and errors."""

import copy
import inspect
import math
import pickle

import pytest
import torch

import goptim
from support import (
    RULES,
    assert_same,
    clones,
    native,
    pair,
    parameter,
    params_of,
    random_params,
    refused,
    set_grads,
    snapshot,
    train,
)

OUR_OPTIONS = {
    "state_dtype": None,
    "bias_correction": True,
    "max_grad_norm": None,
    "rounding": "auto",
    "seed": 0,
    "offload": False,
    "lazy": False,
}


@pytest.mark.parametrize("rule", RULES)
def test_classes_keep_torchs_names_arguments_and_defaults(rule):
    ours, theirs = getattr(goptim, rule), getattr(torch.optim, rule)
    assert issubclass(ours, theirs)
    assert ours.__name__ == rule
    got, want = (
        [(p.name, p.kind, p.default) for p in inspect.signature(cls).parameters.values()] for cls in (ours, theirs)
    )
    assert got == want + [(name, inspect.Parameter.KEYWORD_ONLY, value) for name, value in OUR_OPTIONS.items()]


@pytest.mark.parametrize("rule", RULES)
def test_groups_hold_no_key_of_ours(rule):
    params = random_params()
    options = {"state_dtype": torch.int8, "bias_correction": False, "max_grad_norm": 1, "rounding": "stochastic"}
    ours, theirs = getattr(goptim, rule)(params, seed=3, **options), getattr(torch.optim, rule)(params)
    train(ours, 1)
    assert ours.defaults == theirs.defaults
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]


@pytest.mark.parametrize("default_dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("rule", "options"), [*((rule, {}) for rule in RULES), ("Adam", {"amsgrad": True})], ids=str)
def test_state_is_torchs_and_lazy_with_a_counter_each(rule, options, default_dtype, request, kernel):
    ours, theirs = pair(rule, random_params(), **options)
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(default_dtype)
    for optimizer in (ours, theirs):
        optimizer.step()
        assert not optimizer.state
        for count in (1, 2, 3):
            set_grads(params_of(optimizer)[:count], count)
            optimizer.step()
        assert [state["step"] for state in optimizer.state.values()] == [3, 2, 1]

    def form(optimizer):
        return [[(k, v.dtype, v.shape, v.requires_grad) for k, v in s.items()] for s in optimizer.state.values()]

    assert form(ours) == form(theirs)


def test_a_default_device_and_inference_mode_change_nothing(kernel):
    params = random_params(torch.bfloat16, shapes=[(5000,), (3,)])
    set_grads(params, 0)
    options = {"state_dtype": torch.int8, "rounding": "compensated", "max_grad_norm": 1}
    odd, plain = goptim.AdamW(clones(params), **options), goptim.AdamW(params, **options)
    for context in (torch.device("meta"), torch.inference_mode()):
        with context:
            odd.step()
        plain.step()
    assert_same(snapshot(odd), snapshot(plain))


@pytest.mark.parametrize(
    "override", [{"state_dtype": torch.int8}, {"bias_correction": False}, {"rounding": "compensated"}], ids=str
)
def test_a_group_overrides_our_options(override, kernel):
    params = random_params(torch.bfloat16, shapes=[(5000,), (5000,)])
    mixed = goptim.AdamW([{"params": params[:1]}, {"params": params[1:], **override}], lr=0.1)
    without, throughout = goptim.AdamW(clones(params), lr=0.1), goptim.AdamW(clones(params), lr=0.1, **override)
    for optimizer in (mixed, without, throughout):
        train(optimizer, 3)
    assert_same(snapshot(mixed), [snapshot(without)[0], snapshot(throughout)[1]])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))])
@pytest.mark.parametrize("rule", [*RULES, "CPUAdam"])
def test_our_options_survive_pickle_and_deepcopy(rule, duplicate, kernel):
    options = {"state_dtype": torch.int8, "bias_correction": False, "max_grad_norm": 2, "rounding": "stochastic"}
    original = getattr(goptim, rule)(random_params(torch.bfloat16, shapes=[(5000,), (3,)]), seed=5, **options)
    train(original, 2)
    twin = duplicate(original)
    assert type(twin) is type(original)
    assert {name: getattr(twin, name) for name in OUR_OPTIONS} == OUR_OPTIONS | options | {"seed": 5}
    for optimizer in (original, twin):
        train(optimizer, 2, first=2)
    assert_same(snapshot(twin), snapshot(original))


@pytest.mark.parametrize("rule", [*RULES, "CPUAdam"])
def test_hooks_fire_once(rule, kernel):
    pair("AdamW", random_params())  # constructing a class wraps its step, here those of the bases
    optimizer, calls = getattr(goptim, rule)(random_params()), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("pre"))
    optimizer.register_step_post_hook(lambda *_: calls.append("post"))
    train(optimizer, 2)
    assert calls == ["pre", "post"] * 2


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_a_stale_graph_is_caught(dtype, steps_before, device, kernel):
    weight = parameter(torch.ones(3, dtype=dtype, device=device), 1)
    optimizer = goptim.AdamW([weight])
    train(optimizer, steps_before)
    loss = (weight * weight).abs().sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_gradients_are_never_written(device, kernel):
    params = random_params(device=device)
    set_grads(params, 0)
    before = [(param.grad.clone(), param.grad._version) for param in params]
    optimizer = goptim.Adam(params, weight_decay=0.1, maximize=True, max_grad_norm=0.1)
    optimizer.step(div_scale=8)
    optimizer.step(div_scale=8)
    assert_same([(param.grad, param.grad._version) for param in params], before)


@pytest.mark.parametrize("max_grad_norm", [None, 1])
@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("rule", RULES)
def test_a_sparse_gradient_raises_torchs_error(rule, steps_before, max_grad_norm):
    ours, theirs = pair(rule, random_params())
    ours.max_grad_norm = max_grad_norm
    for optimizer in (ours, theirs):
        train(optimizer, steps_before)
        set_grads(params_of(optimizer), 0)
        params_of(optimizer)[2].grad = params_of(optimizer)[2].grad.to_sparse()
    with pytest.raises(RuntimeError) as caught:
        theirs.step()
    with refused(ours, RuntimeError, f"^{caught.value}$"):
        ours.step()


@pytest.mark.parametrize("through_loader", [True, False])
@pytest.mark.parametrize("shape", [(4, 6), (60, 40), (2400,), (400, 60)], ids=str)
def test_state_of_another_shape_stops_the_whole_step(shape, through_loader, device):
    other = goptim.AdamW(random_params(device=device, shapes=[(3,), shape]))
    train(other, 1)
    params = random_params(device=device, shapes=[(3,), (40, 60)])
    optimizer = goptim.AdamW(zip(["bias", "head.weight"], params, strict=True))
    if through_loader:
        optimizer.load_state_dict(other.state_dict())
    else:
        optimizer.state[params[1]] = other.state[params_of(other)[1]]
    shapes = rf"\[{str(list(shape))[1:-1]}\].*\[40, 60\]"
    with refused(optimizer, RuntimeError, f"head.weight: exp_avg .*{shapes}"):
        train(optimizer, 1)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("step", torch.tensor(-1.0), "step is -1"),
        ("step", torch.tensor(math.nan), "step is NaN"),
        ("step", torch.ones(2), "step has shape"),
        ("exp_avg", torch.ones(7, dtype=torch.int32), "exp_avg is int32"),
        ("exp_avg", 0.5, "exp_avg is a float, not a tensor"),
    ],
)
def test_damaged_state_is_refused(key, value, message):
    optimizer = goptim.AdamW(random_params())
    train(optimizer, 1)
    optimizer.state[params_of(optimizer)[1]][key] = value
    with refused(optimizer, RuntimeError, f"parameter 1: {message}"):
        optimizer.step()


def test_amsgrad_turned_on_late_is_refused():
    optimizer = goptim.AdamW(random_params())
    train(optimizer, 1)
    optimizer.param_groups[0]["amsgrad"] = True
    with refused(optimizer, RuntimeError, "max_exp_avg_sq"):
        optimizer.step()


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"lr": math.nan}, "lr"),
        ({"lr": math.inf}, "lr"),
        ({"betas": (1.0, 0.9)}, "beta1"),
        ({"betas": (0.9, -0.1)}, "beta2"),
        ({"eps": -1}, "eps"),
        ({"weight_decay": -1}, "weight_decay"),
        ({"rounding": "up"}, "rounding"),
    ],
    ids=str,
)
def test_a_bad_number_in_a_late_group_stops_the_whole_step(change, name, steps_before):
    optimizer = goptim.AdamW([{"params": param} for param in random_params()])
    train(optimizer, steps_before)
    optimizer.param_groups[-1].update(change)
    with refused(optimizer, ValueError, name):
        train(optimizer, 1)


@pytest.mark.parametrize("div_scale", [0, -2, math.inf, math.nan])
def test_a_bad_div_scale_is_refused(div_scale):
    optimizer = goptim.AdamW([parameter(torch.ones(3), 1)])
    with refused(optimizer, ValueError, "div_scale"):
        optimizer.step(div_scale=div_scale)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("state_dtype", torch.int16),
        ("state_dtype", "int4"),
        ("rounding", "kahan"),
        ("max_grad_norm", -1),
        ("max_grad_norm", math.nan),
        ("seed", 0.5),
        ("seed", 2**64),
    ],
)
@pytest.mark.parametrize("rule", RULES)
def test_bad_options_are_refused_by_name(rule, name, value):
    with pytest.raises(ValueError, match=name):
        getattr(goptim, rule)(random_params(), **{name: value})
    with pytest.raises(ValueError, match=name):
        getattr(goptim, rule)([{"params": random_params(), name: value}])


@pytest.mark.parametrize("name", ["max_grad_norm", "seed"])
def test_a_group_cannot_set_what_spans_the_optimizer(name):
    optimizer = goptim.AdamW(random_params())
    with pytest.raises(ValueError, match="whole optimizer"):
        optimizer.add_param_group({"params": random_params(), name: 1})
    assert len(optimizer.param_groups) == 1


def test_state_that_the_user_clears_starts_again():
    params = random_params()
    optimizer = goptim.AdamW(params)
    train(optimizer, 2)
    optimizer.state.clear()
    fresh = goptim.AdamW(clones(params))
    with native():
        train(optimizer, 1)
        train(fresh, 1)
    assert_same(snapshot(optimizer), snapshot(fresh))


def test_a_group_may_repeat_the_seed_as_zero_redundancy_optimizer_makes_it():
    optimizer = goptim.AdamW([{"params": random_params(), "seed": 7}], seed=7)
    with native():
        train(optimizer, 1)


@pytest.mark.parametrize(("value", "error"), [("1e-2", TypeError), (float("nan"), ValueError)])
def test_a_bad_number_in_a_group_on_torchs_path_is_named_before_any_step(value, error):
    plain, by_torch = random_params(shapes=[(3,), (3,)])
    optimizer = goptim.AdamW([{"params": [plain]}, {"params": [by_torch], "differentiable": True}])
    optimizer.param_groups[1]["weight_decay"] = value
    with refused(optimizer, error, "weight_decay"):
        train(optimizer, 1)
