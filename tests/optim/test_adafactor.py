"""Adafactor, whose kernels take sums over the whole tensor."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import goptim
from support import (
    NARROW,
    Subclass,
    assert_close,
    assert_same,
    clones,
    counting,
    native,
    parameter,
    params_of,
    random_params,
    refused,
    set_grads,
    snapshot,
    through_disk,
    train,
)

SHAPES = [(), (7,), (40_000,), (1, 1), (33, 65), (700, 96), (3, 1100), (1300, 2), (9, 5, 3, 3), (2, 130, 300)]
OPTIONS = [
    {},
    {"weight_decay": 0.1, "maximize": True, "eps": (1e-3, 2.0)},
    {"lr": 0.9, "eps": (4.0, 1e-3), "d": 1.2, "beta2_decay": -0.3},
]


def widened(params):
    return [parameter(param.detach().double().contiguous().clone()) for param in params]


def step_both(ours, theirs, seed, **arguments):
    set_grads(params_of(ours), seed)
    for param, twin in zip(params_of(ours), params_of(theirs), strict=True):
        twin.grad = param.grad.to(twin.dtype, copy=True)
    ours.step(**arguments)
    theirs.step()


def assert_follows(ours, theirs):
    for (weight, state), (want, want_state) in zip(snapshot(ours), snapshot(theirs), strict=True):
        assert_close(weight, want)
        assert state.keys() == want_state.keys()
        for key, value in state.items():
            assert_close(value, want_state[key])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_it_follows_torch(options, dtype, kernel):
    params = random_params(dtype, shapes=SHAPES)
    ours = goptim.Adafactor(params, **options)
    theirs = torch.optim.Adafactor(widened(params), **{"eps": (torch.finfo(dtype).eps, 1e-3)} | options)
    for seed in range(3):
        step_both(ours, theirs, seed)
    assert_follows(ours, theirs)


@settings(max_examples=25)
@given(shape=st.lists(st.integers(1, 70), min_size=1, max_size=3), seed=st.integers(0, 9))
def test_any_shape_follows_torch(shape, seed):
    params = random_params(shapes=[tuple(shape)])
    ours, theirs = (
        library.Adafactor(p, eps=(1e-6, 1e-3)) for library, p in ((goptim, params), (torch.optim, widened(params)))
    )
    with native():
        step_both(ours, theirs, seed)
    assert_follows(ours, theirs)


def test_checkpoints_swap_both_ways(kernel):
    params = random_params()
    ours, theirs = goptim.Adafactor(params), torch.optim.Adafactor(clones(params))
    for seed in range(3):
        step_both(ours, theirs, seed)
        saved = [through_disk(optimizer.state_dict()) for optimizer in (ours, theirs)]
        ours.load_state_dict(saved[1])
        theirs.load_state_dict(saved[0])
    assert_follows(ours, theirs)


@pytest.mark.parametrize(
    "mode", [(torch.float32, "nearest"), (torch.bfloat16, "stochastic"), (torch.float16, "compensated")]
)
def test_threads_and_layouts_change_no_bit(mode, set_threads, kernel):
    def run(threads, arrange):
        set_threads(threads)
        torch.manual_seed(0)
        params = [parameter(arrange(torch.randn(shape).to(mode[0]))) for shape in [(700, 301), (4, 90, 200), (70_001,)]]
        optimizer = goptim.Adafactor(params, rounding=mode[1], state_dtype=torch.bfloat16)
        for seed in range(2):
            set_grads(params, seed)
            for param in params:
                param.grad = arrange(param.grad)
            optimizer.step()
        return snapshot(optimizer)

    def reversed_in_memory(tensor):
        order = list(range(tensor.dim()))[::-1]
        return tensor.permute(order).contiguous().permute(order)

    want = run(1, torch.clone)
    assert_same(run(3, torch.clone), want)
    assert_same(run(2, reversed_in_memory), want)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_a_narrow_weight_takes_the_epsilon_of_its_dtype_as_in_torch(dtype, kernel):
    params = random_params(dtype)
    ours = goptim.Adafactor(params, lr=0.5)
    theirs = torch.optim.Adafactor(widened(params), lr=0.5, eps=(torch.finfo(dtype).eps, 1e-3))
    step_both(ours, theirs, 0)
    assert_follows(ours, theirs)
    assert ours.state[params[2]]["row_var"].dtype == torch.float32


@pytest.mark.parametrize("rounding", ["stochastic", "compensated"])
@pytest.mark.parametrize("shape", [(64, 64), (4096,)])
def test_small_updates_add_up(shape, rounding, kernel):
    weight = parameter(torch.ones(shape, dtype=torch.bfloat16), 1)
    optimizer = goptim.Adafactor([weight], lr=1e-3, rounding=rounding)
    for _ in range(100):
        optimizer.step()
    assert abs(weight.float().mean() - 0.999**100) < 0.003


def test_clipping_and_the_loss_scale(kernel):
    params = random_params()
    ours, theirs = goptim.Adafactor(params, max_grad_norm=0.5), torch.optim.Adafactor(clones(params))
    for seed in range(2):
        set_grads(params, seed, 8)
        set_grads(params_of(theirs), seed)
        norm = torch.nn.utils.clip_grad_norm_(params_of(theirs), 0.5)
        ours.step(div_scale=8)
        theirs.step()
        assert_close(ours.grad_norm, norm)
    assert_follows(ours, theirs)


def test_rows_with_no_gradient_stay_and_a_nan_spoils_only_what_it_does_in_torch(kernel):
    params = [parameter(torch.ones(40, 40), torch.eye(40) * (torch.arange(40) < 9)), parameter(torch.ones(5), 1)]
    params[1].grad[0] = math.nan
    ours, theirs = goptim.Adafactor(params), torch.optim.Adafactor(clones(params))
    ours.step()
    theirs.step()
    torch.testing.assert_close(params, params_of(theirs), equal_nan=True)
    assert (params[0][9:] == 1).all()


def test_step_in_backward_gives_the_same_bits(kernel):
    params = random_params()
    early, late = goptim.Adafactor(params), goptim.Adafactor(clones(params))
    goptim.step_in_backward(early)
    for optimizer in (early, late):
        sum(param.square().sum() for param in params_of(optimizer)).backward()
        optimizer.step()
    assert_same(snapshot(early), snapshot(late))


@pytest.mark.filterwarnings("ignore:goptim steps")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_torchs_path_gives_the_kernels_result(dtype):
    params = random_params(dtype)
    hidden = goptim.Adafactor([parameter(param.detach().clone().as_subclass(Subclass)) for param in params])
    ours = goptim.Adafactor(params)
    with counting() as count:
        step_both(hidden, ours, 0)
    assert (count.rows, count.by_torch) == (4, 4)
    assert_follows(hidden, ours)


def test_state_of_another_shape_stops_the_whole_step():
    params = random_params()
    optimizer = goptim.Adafactor(params)
    train(optimizer, 1)
    optimizer.state[params[3]]["col_var"] = torch.ones(2, 3, 4, 1)
    with refused(optimizer, RuntimeError, r"parameter 3: col_var has shape \[2, 3, 4, 1\].*\[2, 3, 1, 5\]"):
        optimizer.step()


def test_what_it_cannot_honour_is_an_error():
    with pytest.raises(ValueError, match="int8"):
        goptim.Adafactor(random_params(), state_dtype=torch.int8)
    with pytest.raises(ValueError, match="offload"):
        goptim.Adafactor([{"params": random_params(), "offload": True}])
    optimizer = goptim.Adafactor([*random_params(), *random_params(torch.complex64)])
    with refused(optimizer, RuntimeError, "does not support complex"):
        train(optimizer, 1)


def test_a_vector_after_a_transposed_matrix_on_one_thread(set_threads, kernel):
    """The two step together, and the thread that has gathered the matrix in bands goes straight on to the vector."""
    set_threads(1)
    matrix, memory = torch.randn(301, 300), torch.ones(200_000)
    together = [parameter(matrix.t(), 1), parameter(memory[150_000:150_100], 1)]
    apart = [parameter(param.detach().clone(), 1) for param in together]
    goptim.Adafactor(together).step()
    for param in apart:
        goptim.Adafactor([param]).step()
    assert_same(together, apart)
    assert (memory[:150_000] == 1).all()
