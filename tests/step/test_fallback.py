"""What the kernels cannot take goes through torch's code, with one warning."""

import warnings

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import goptim
from support import (
    RULES,
    Subclass,
    assert_close,
    assert_follows,
    assert_same,
    clones,
    counting,
    pair,
    parameter,
    params_of,
    random_params,
    reference,
    refused,
    set_grads,
    snapshot,
    train,
)

pytestmark = pytest.mark.filterwarnings("ignore:goptim steps")


def subclassed(params):
    return [parameter(param.detach().clone().as_subclass(Subclass)) for param in params]


def on_cuda(params):
    return [parameter(param.detach().cuda()) for param in params]


@pytest.mark.parametrize("move", [subclassed, on_cuda] if torch.cuda.is_available() else [subclassed])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.complex64], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bias_correction": False, "maximize": True},
        {"max_grad_norm": 0.5, "eps": 0.01},
        {"state_dtype": torch.float64},
    ],
    ids=str,
)
@pytest.mark.parametrize("rule", RULES)
def test_torchs_path_gives_the_kernels_result(rule, options, dtype, move):
    params = random_params(dtype)
    by_torch, by_kernel = (
        getattr(goptim, rule)(p, lr=0.01, weight_decay=0.1, **options) for p in (move(params), params)
    )
    with counting() as count:
        for seed, div_scale in enumerate([None, 4, None]):
            for optimizer in (by_torch, by_kernel):
                set_grads(params_of(optimizer), seed)
                optimizer.step(div_scale=div_scale)
            for got, want in zip(params_of(by_torch), params, strict=True):
                assert_close(got, want)
                assert by_torch.state[got]["step"] == seed + 1
                assert by_torch.state[got]["exp_avg"].dtype == by_kernel.state[want]["exp_avg"].dtype
                got.detach().copy_(want.detach())  # or a last-place difference would add up
    assert count.rows == count.by_torch == 3 * len(params)


@pytest.mark.parametrize("rule", RULES)
def test_one_warning_hooks_once_and_the_rest_on_the_kernel(rule):
    params, calls = random_params(), []
    ours = getattr(goptim, rule)(zip("abcd", params[:2] + subclassed(params[2:]), strict=True))
    theirs = reference(rule, clones(params))
    ours.register_step_post_hook(lambda *_: calls.append(1))
    with counting() as count, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(ours, 3)
    train(theirs, 3)
    assert_follows(ours, theirs)
    assert (count.rows, count.by_torch, len(calls), len(caught)) == (6, 6, 3, 1)
    assert "parameter c" in str(caught[0].message)
    assert "Subclass" in str(caught[0].message)


@pytest.mark.parametrize("rule", RULES)
def test_a_wrapper_subclass(rule):
    halves = [parameter(torch.randn(5), torch.randn(5)) for _ in range(2)]
    weight = parameter(TwoTensor(*(half.detach().clone() for half in halves)))
    weight.grad = TwoTensor(*(half.grad for half in halves))
    for optimizer in (getattr(goptim, rule)([weight]), reference(rule, halves)):
        optimizer.step()
        optimizer.step()
    assert_same([weight.a, weight.b], halves)


@pytest.mark.parametrize("max_grad_norm", [None, 1])
@pytest.mark.parametrize("rule", RULES)
def test_meta_tensors(rule, max_grad_norm):
    weight = parameter(torch.ones(3, 4, device="meta"), 1)
    optimizer = getattr(goptim, rule)([weight], max_grad_norm=max_grad_norm)
    optimizer.step()
    optimizer.step()
    assert optimizer.state[weight]["step"] == 2
    assert optimizer.state[weight]["exp_avg"].is_meta


@pytest.mark.parametrize(("view", "dtype"), [(torch._neg_view, torch.float32), (torch.conj, torch.complex64)])
@pytest.mark.parametrize("rule", RULES)
def test_a_lazily_negated_or_conjugated_weight(rule, view, dtype):
    ours, theirs = pair(rule, [parameter(view(torch.randn(9, dtype=dtype)))], lr=0.1, weight_decay=0.1)
    for optimizer in (ours, theirs):
        train(optimizer, 3)
    assert_follows(ours, theirs)


@pytest.mark.parametrize("rule", RULES)
def test_gradients_flow_through_a_differentiable_step(rule):
    start, grad = torch.randn(2, 6, dtype=torch.float64)

    def derivatives(library):
        leaves = [tensor.clone().requires_grad_() for tensor in (start, grad)]
        weight = leaves[0].clone()
        weight.grad = leaves[1]
        optimizer = getattr(library, rule)([weight], lr=0.1, eps=0.1, weight_decay=0.1, differentiable=True)
        optimizer.step()
        return weight.detach(), torch.autograd.grad(weight.square().sum(), leaves)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The .grad attribute")
        assert_same(derivatives(goptim), derivatives(torch.optim))


@pytest.mark.parametrize("rule", RULES)
def test_capturable_on_the_cpu_raises_torchs_error_and_changes_nothing(rule):
    plain, captured = random_params(shapes=[(3,), (3,)])
    optimizer = getattr(goptim, rule)([{"params": plain}, {"params": captured, "capturable": True}])
    with refused(optimizer, (AssertionError, RuntimeError), "capturable=True"):
        train(optimizer, 1)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}, {"capturable": True}], ids=str)
def test_cuda_gives_torchs_bits(options):
    params = on_cuda(random_params())
    ours, theirs = goptim.AdamW(clones(params), **options), torch.optim.AdamW(params, **options)
    for optimizer in (ours, theirs):
        train(optimizer, 2)
        optimizer.load_state_dict(optimizer.state_dict())
        train(optimizer, 2, first=2)
    assert_same(snapshot(ours), snapshot(theirs))


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"rounding": "stochastic"}, "rounding='stochastic'"),
        ({"rounding": "compensated"}, "rounding='compensated'"),
        ({"state_dtype": torch.int8}, "state_dtype=torch.int8"),
    ],
)
def test_an_option_that_torchs_path_lacks_is_an_error(options, name):
    params = random_params(torch.bfloat16, shapes=[(5000,)])
    optimizer = goptim.AdamW(params + subclassed(params), **options)
    with refused(optimizer, RuntimeError, f"parameter 1: {name}"):
        train(optimizer, 1)


def test_a_mismatch_on_torchs_path_stops_the_whole_step():
    params = random_params()
    optimizer = goptim.AdamW(params[:2] + subclassed(params[2:]))
    train(optimizer, 1)
    optimizer.state[params_of(optimizer)[3]]["exp_avg_sq"] = torch.ones(1)
    with refused(optimizer, RuntimeError, r"parameter 3: exp_avg_sq has shape \[1\].*\[2, 3, 4, 5\]"):
        optimizer.step()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda moment: moment.untyped_storage().resize_(4), "freed or resized"),
        (lambda moment: moment.as_strided_((3,), (0,)), "single memory location"),
    ],
    ids=["shrunk", "expanded"],
)
def test_misleading_memory_on_torchs_path_stops_the_whole_step(damage, message):
    healthy, weight = parameter(torch.ones(3), 1), parameter(torch.ones(3).as_subclass(Subclass), 1)
    optimizer = goptim.AdamW([healthy, weight])
    optimizer.step()
    damage(optimizer.state[weight]["exp_avg"])
    with pytest.raises(RuntimeError, match=f"parameter 1: exp_avg .*{message}"):
        optimizer.step()
    assert optimizer.state[healthy]["step"] == optimizer.state[weight]["step"] == 1


def test_float16_moments_do_not_blow_up():
    (weight,) = subclassed([torch.ones(3)])
    optimizer = goptim.Adam([weight], state_dtype=torch.float16)
    for grad in (1e-3, 0.0, 0.0):
        weight.grad = torch.full((3,), grad)
        optimizer.step()
    assert ((weight > 0.997) & (weight < 0.999)).all()


def test_adamax_without_eps():
    (weight,) = subclassed([torch.ones(2)])
    weight.grad = torch.tensor([0.0, 1])
    goptim.Adamax([weight], lr=0.1, eps=0).step()
    assert_close(weight, torch.tensor([1, 0.9]))


def test_adamax_update():
    grad, first, second = (torch.full((2,), value).as_subclass(Subclass) for value in (1.0, 0.0, 0.0))
    with counting() as count:
        update = goptim.functional.adamax_update(grad, first, second, 1, lr=0.5)
    assert count.by_torch == 1
    assert_close(torch.stack([update, first, second]), torch.tensor([[0.5], [0.1], [1]]).expand(3, 2))
