"""Tensors whose memory is not what it seems: strided, lazy, moved, freed and shared."""

import itertools

import pytest
import torch

import goptim
from support import (
    FLOATS,
    RULES,
    assert_close,
    assert_follows,
    assert_same,
    native,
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

LAYOUTS = {
    "contiguous": lambda t: t.clone(),
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "transposed": lambda t: t.transpose(0, 3).contiguous().transpose(0, 3),
    "sliced": lambda t: t.repeat_interleave(2, dim=3)[..., ::2],
    "narrowed": lambda t: torch.cat([t, t], dim=1)[:, : t.shape[1]],
}


@pytest.mark.parametrize(
    ("weight_layout", "grad_layout"), [*zip(LAYOUTS, LAYOUTS, strict=True), *itertools.pairwise(LAYOUTS)]
)
def test_large_strided_operands_on_several_threads(weight_layout, grad_layout, device, set_threads, kernel):
    set_threads(2)
    weight = parameter(LAYOUTS[weight_layout](torch.randn(37, 41, 13, 15).to(device)))
    ours, theirs = pair("AdamW", [weight], lr=0.1)
    strides = weight.stride()
    for _ in range(2):
        params_of(theirs)[0].grad = grad = torch.randn(weight.shape).to(device)
        weight.grad = LAYOUTS[grad_layout](grad)
        ours.step()
        theirs.step()
    assert_follows(ours, theirs)
    assert weight.stride() == strides


def test_moments_take_a_dense_weights_layout(kernel):
    weight = parameter(LAYOUTS["channels_last"](torch.randn(2, 3, 4, 5)), 1)
    optimizer = goptim.AdamW([weight])
    optimizer.step()
    assert optimizer.state[weight]["exp_avg"].stride() == weight.stride()


def unaligned(tensor):
    """The same values at an odd address, as a memory-mapped safetensors file may hold them."""
    view = torch.frombuffer(bytearray(tensor.nbytes + 3), dtype=tensor.dtype, offset=3)
    assert view.data_ptr() % 2 == 1
    view.untyped_storage().copy_(tensor.detach().clone().untyped_storage())
    return view.view(tensor.shape)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("state_dtype", [None, torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64], ids=str)
def test_unaligned_operands_give_the_same_bits(dtype, state_dtype, transposed, kernel):
    view = torch.t if transposed else torch.detach
    weight, grad = (torch.randn(67, 70, dtype=dtype) for _ in range(2))
    odd, plain = (
        goptim.AdamW([param], state_dtype=state_dtype, rounding="compensated", max_grad_norm=1)
        for param in (parameter(view(unaligned(weight)), view(unaligned(grad))), parameter(view(weight), view(grad)))
    )
    for _ in range(2):
        odd.step()
        plain.step()
        (state,) = odd.state.values()
        state.update({key: unaligned(value.contiguous()) for key, value in state.items() if value.ndim})
    assert_same(snapshot(odd), snapshot(plain))


LAZY_GRADS = {
    "expanded": lambda t: t[:1].expand(t.shape),
    "negated": torch._neg_view,
    "conjugated": lambda t: t.conj(),
    "zero": lambda t: torch._efficientzerotensor(t.shape, dtype=t.dtype),
}


@pytest.mark.parametrize("max_grad_norm", [None, 0.5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("kind", LAZY_GRADS)
def test_lazy_gradients(kind, dtype, max_grad_norm, kernel):
    (weight,) = random_params(dtype, shapes=[(5, 70)])
    ours, theirs = pair("Adam", [weight], lr=0.1)
    ours.max_grad_norm, (twin,) = max_grad_norm, params_of(theirs)
    for seed in range(3):
        set_grads([weight], seed)
        if seed != 1:
            weight.grad = LAZY_GRADS[kind](weight.grad)
        twin.grad = torch.zeros_like(twin).add_(weight.grad)
        torch.nn.utils.clip_grad_norm_([twin], max_grad_norm or torch.inf)
        ours.step()
        theirs.step()
    assert_follows(ours, theirs)


def test_a_copy_on_write_clone_is_left_alone(kernel):
    weight = parameter(torch.ones(100), 1)
    optimizer = goptim.Adam([weight], lr=0.1)
    optimizer.step()
    lazy, before = torch._lazy_clone(weight.detach()), weight.detach().clone()
    optimizer.step()
    assert_same(lazy, before)
    assert_close(weight, before - 0.1)


@pytest.mark.parametrize("rule", RULES)
def test_storage_and_groups_may_move_between_steps(rule, kernel):
    ours, theirs = pair(rule, random_params(), lr=0.1)
    for optimizer in (ours, theirs):
        train(optimizer, 2)
        shared, replaced, *rest = params = params_of(optimizer)
        shared.share_memory_()
        replaced.data = replaced.data.clone()
        optimizer.state[rest[0]]["exp_avg"] = optimizer.state[rest[0]]["exp_avg"].t().contiguous().t()
        train(optimizer, 1)
        group = optimizer.param_groups[0]
        optimizer.param_groups = [group | {"params": []}, group | {"params": rest}]
        train(optimizer, 1)
        optimizer.param_groups = [group | {"params": params}]
    assert_follows(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_the_model_may_be_cast_between_steps(dtype, kernel):
    model = torch.nn.ParameterList([parameter(torch.ones(40), 1)])
    optimizer = goptim.Adam(model.parameters(), lr=0.25)
    optimizer.step()
    model.to(dtype)
    optimizer.step()
    assert model[0].dtype == dtype
    assert_close(model[0], torch.full((40,), 0.5), torch.float32)


@pytest.mark.parametrize("max_grad_norm", [None, 1])
@pytest.mark.parametrize("bytes_left", [0, 396])
@pytest.mark.parametrize("victim", ["the weight", "the gradient", "exp_avg", "exp_avg_sq"])
def test_freed_or_shrunk_storage_behind_a_view_is_refused(victim, bytes_left, max_grad_norm):
    healthy, weight = parameter(torch.ones(3), 1), parameter(torch.ones(110)[10:], torch.ones(110)[10:])
    optimizer = goptim.AdamW([healthy, weight], max_grad_norm=max_grad_norm)
    optimizer.step()
    before = healthy.detach().clone()
    tensors = {"the weight": weight, "the gradient": weight.grad, **optimizer.state[weight]}
    tensors[victim].untyped_storage().resize_(bytes_left)
    with pytest.raises(RuntimeError, match=f"parameter 1: {victim} .*freed or resized"):
        optimizer.step()
    assert_same(healthy.detach(), before)
    assert optimizer.state[healthy]["step"] == 1


def test_an_expanded_weight_is_refused_as_in_torch():
    optimizer = goptim.AdamW([parameter(torch.ones(3), 1), parameter(torch.ones(1).expand(4), torch.ones(4))])
    with refused(optimizer, RuntimeError, "parameter 1: the weight .*single memory location"):
        optimizer.step()


def test_moments_that_share_memory_are_refused():
    weight = parameter(torch.ones(3), 1)
    optimizer = goptim.AdamW([weight])
    optimizer.step()
    optimizer.state[weight]["exp_avg_sq"] = optimizer.state[weight]["exp_avg"]
    with refused(optimizer, RuntimeError, "exp_avg and exp_avg_sq share memory"):
        optimizer.step()


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("rule", RULES)
def test_a_parameter_listed_twice_steps_twice(rule, device, set_threads):
    set_threads(2)
    values = torch.randn(300_000).to(device)
    ours = getattr(goptim, rule)([parameter(values.clone())] * 2, lr=0.1)
    theirs = reference(rule, [parameter(values)] * 2, lr=0.1)
    with native(rows=4):
        train(ours, 2)
    train(theirs, 2)
    assert_follows(ours, theirs)


ALIASES = {
    "shifted": lambda b: [parameter(b[:-1000]), parameter(b[1000:]), parameter(b[500:700])],
    "interleaved": lambda b: [parameter(b[::2]), parameter(b[1::2])],
    "transposed": lambda b: [parameter(b.view(500, 600)), parameter(b.view(500, 600).t())],
    "own gradient": lambda b: [parameter(b, b)],
    "another's gradient": lambda b: [parameter(b), parameter(torch.ones_like(b), b)],
}


@pytest.mark.parametrize("kind", ALIASES)
def test_overlapping_parameters_update_in_order(kind, set_threads, kernel):
    set_threads(2)
    got, optimizers = torch.rand(300_000) + 1, []
    want = got.clone()
    for library, buffer in ((goptim, got), (torch.optim, want)):
        params = ALIASES[kind](buffer)
        set_grads([param for param in params if param.grad is None], 0)
        optimizer = library.Adam(params, lr=0.1, weight_decay=0.5, eps=1, foreach=False)
        optimizer.step()
        optimizer.step()
        optimizers.append(optimizer)
    assert_close(got, want)
    assert_follows(*optimizers)


def test_offsets_past_two_to_the_31(kernel):
    # Only the pages that are touched take memory.
    weight = parameter(torch.empty(2**31 + 100, dtype=torch.bfloat16).as_strided((2, 100), (2**31, 1)).fill_(1))
    weight.grad = torch.tensor([[1], [-1]], dtype=torch.bfloat16).expand(2, 100)
    goptim.Adam([weight], lr=0.25).step()
    assert weight.tolist() == [[0.75] * 100, [1.25] * 100]
