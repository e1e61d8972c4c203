"""goptim.clip_grad_norm_ against torch's."""

import doctest
import inspect
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils import clip_grad_norm_ as imported_early
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

import goptim
from goptim._patch import clipping, handle, tally
from support import Subclass, assert_same, clones, parameter, random_params, set_grads


def with_grads(dtype=torch.float32, scale=1.0):
    params = random_params(dtype)
    set_grads(params, 0, scale)
    return params


def grads_of(params):
    return [param.grad for param in params]


def kernel_calls():
    return sum(count for entry, count in tally.counts.items() if entry.what == tally.CLIPPING and entry.kernel)


def assert_as_torch(params, *arguments, on_kernel, **options):
    twins, before = clones(params), kernel_calls()
    got = goptim.clip_grad_norm_(params, *arguments, **options)
    assert kernel_calls() - before == on_kernel
    want = imported_early(twins, *arguments, **options)
    narrow = [param.dtype for param in params if param.dtype.itemsize == 2]
    rtol = 2 * torch.finfo(narrow[0]).eps if narrow else 1e-5
    for ours, theirs in zip([got, *grads_of(params)], [want, *grads_of(twins)], strict=True):
        torch.testing.assert_close(ours, theirs, rtol=rtol if on_kernel else 0, atol=1e-7 * on_kernel, equal_nan=True)


def test_the_signature_is_torchs():
    def arguments(function):
        return [(name, argument.default) for name, argument in inspect.signature(function).parameters.items()]

    assert arguments(goptim.clip_grad_norm_) == arguments(imported_early)


@pytest.mark.parametrize("module", [clipping, handle], ids=lambda module: module.__name__)
def test_the_docstrings_examples(module):
    failed, attempted = doctest.testmod(module)
    assert attempted > 0
    assert failed == 0


@settings(max_examples=60)
@given(
    dtypes=st.lists(st.sampled_from([torch.float32, torch.float64, torch.bfloat16]), min_size=1, max_size=2),
    max_norm=st.sampled_from([0, 1, 30.0, 1e3, math.inf, -1.0, torch.tensor(2.0)]),
    norm_type=st.sampled_from([2, 2.0, 2.0, 1, 3.5, 0, math.inf, "inf"]),
    foreach=st.sampled_from([None, True, False]),
    transposed=st.booleans(),
)
def test_any_arguments(dtypes, max_norm, norm_type, foreach, transposed):
    params = [param for dtype in dtypes for param in with_grads(dtype)]
    if transposed:
        params[2].grad = params[2].grad.t().contiguous().t()
    params.append(parameter(torch.ones(3)))
    assert_as_torch(params, max_norm, norm_type, foreach=foreach, on_kernel=norm_type == 2)


@settings(max_examples=40)
@given(
    sizes=st.lists(st.integers(0, 40) | st.sampled_from([1 << 16, 1 << 17]), min_size=1, max_size=4),
    copies=st.sampled_from([1, 1, 32, 33]),
    stride=st.sampled_from([1, 1, 2]),
)
def test_either_side_of_the_limits_for_small_networks_inside_sentinels(sizes, copies, stride):
    sizes = sizes + [3, 9] * copies
    buffers = [torch.full((stride * size + 2,), 7.0) for size in sizes]
    params = [parameter(torch.ones(size)) for size in sizes]
    for param, buffer in zip(params, buffers, strict=True):
        param.grad = buffer[1:-1:stride].normal_()
    assert_as_torch(params, 0.5, on_kernel=True)
    assert [int((buffer != 7).sum()) for buffer in buffers] == sizes


@pytest.mark.parametrize(("norm_type", "dtype"), [(2, torch.float32), (2, torch.float64), (math.inf, torch.float32)])
def test_nothing_is_written_within_the_limit(norm_type, dtype):
    params = with_grads(dtype)
    versions = [grad._version for grad in grads_of(params)]
    goptim.clip_grad_norm_(params, 1e6, norm_type)
    assert [grad._version for grad in grads_of(params)] == versions
    goptim.clip_grad_norm_(params, 1e-3, norm_type)
    assert all(grad._version > version for grad, version in zip(grads_of(params), versions, strict=True))


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [(torch.float32, math.inf), (torch.float32, math.nan), (torch.float32, 1e30), (torch.float16, 1e4)],
)
def test_a_norm_that_is_not_finite_in_torch(dtype, scale):
    assert_as_torch(with_grads(dtype, scale), 1.0, on_kernel=False)
    params = with_grads(dtype, scale)
    before = grads_of(clones(params))
    with pytest.raises(RuntimeError, match="is non-finite, so it cannot be clipped"):
        goptim.clip_grad_norm_(params, 1.0, error_if_nonfinite=True)
    assert_same(grads_of(params), before)


def test_gradients_that_no_kernel_reads():
    assert_as_torch(with_grads(torch.complex64), 1.0, on_kernel=False)
    assert_as_torch([*with_grads(), parameter(torch.ones(3), torch.ones(3).as_subclass(Subclass))], 1, on_kernel=False)
    assert goptim.clip_grad_norm_(parameter(torch.ones(3, device="meta"), 1.0), 1.0).is_meta


def test_one_tensor_a_repeated_one_and_none():
    param = parameter(torch.zeros(4), 1.0)
    assert goptim.clip_grad_norm_(param, 1.0) == 2
    assert goptim.clip_grad_norm_(iter([param, param]), math.sqrt(0.5)) == pytest.approx(math.sqrt(2))
    torch.testing.assert_close(param.grad, torch.full((4,), 0.125))  # torch scales it twice too
    assert_same(goptim.clip_grad_norm_([parameter(torch.ones(1))], 1.0), torch.tensor(0.0))
    with pytest.warns(UserWarning, match="empty generator"):
        goptim.clip_grad_norm_((param for param in ()), 1.0)


def test_a_gradient_with_a_graph_is_scaled_outside_it():
    weight = torch.tensor([3.0, 4.0], requires_grad=True)
    (weight.grad,) = torch.autograd.grad(weight.square().sum(), weight, create_graph=True)
    assert not goptim.clip_grad_norm_(weight, 1.0).requires_grad
    torch.testing.assert_close(weight.grad.detach(), torch.tensor([0.6, 0.8]))


def test_patch_reaches_the_function_however_it_was_imported():
    params, before = with_grads(), kernel_calls()
    versions = [grad._version for grad in grads_of(params)]
    with goptim.patch():
        imported_early(params, 1e6)
        torch.nn.utils.clip_grad_norm_(params, 1e6)
    assert kernel_calls() - before == 2
    assert [grad._version for grad in grads_of(params)] == versions
    assert torch.nn.utils.clip_grad_norm_ is imported_early
    imported_early(params, 1e6)
    assert kernel_calls() - before == 2


@pytest.mark.parametrize("container", [list, tuple, iter])
def test_the_two_halves_under_patch(container):
    params, before = with_grads(), kernel_calls()
    twins, versions = clones(params), [grad._version for grad in grads_of(params)]
    with goptim.patch():
        norm = get_total_norm(container(grads_of(params)), 2, foreach=None)
        clip_grads_with_norm_(container(params), 1e6, norm)
        assert [grad._version for grad in grads_of(params)] == versions
        clip_grads_with_norm_(container(params), max_norm=1, total_norm=norm)
    assert kernel_calls() - before == 1
    torch.testing.assert_close([norm, *grads_of(params)], [imported_early(twins, 1), *grads_of(twins)])


@pytest.mark.parametrize(
    "call",
    [
        lambda params: get_total_norm(grads_of(params), dtype=torch.float64),
        lambda params: get_total_norm(grads_of(params), "inf"),
        lambda params: get_total_norm([]),
        lambda params: clip_grads_with_norm_(params[1], 1, torch.arange(7.0), foreach=False),
        lambda params: clip_grads_with_norm_(params, 1, torch.tensor(5)),
    ],
)
def test_what_the_two_halves_leave_to_torch(call):
    params = with_grads()
    twins = clones(params)
    with goptim.patch():
        got = call(params)
    assert_same([got, *grads_of(params)], [call(twins), *grads_of(twins)])


def test_a_norm_of_integers_is_torchs_error():
    with goptim.patch(), pytest.raises(RuntimeError, match="floating point"):
        get_total_norm([torch.ones(3, dtype=torch.int8)])
