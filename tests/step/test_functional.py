"""`goptim.functional`, on the caller's tensors."""

import itertools
import math

import pytest
import torch

import goptim
from goptim.functional import adam_step, adamax_step, adamax_update
from support import (
    FLOATS,
    assert_close,
    assert_same,
    clones,
    parameter,
    random_params,
    reference,
    set_grads,
    snapshot,
)


def zeros(params, dtype=None):
    return [torch.zeros_like(param, dtype=dtype) for param in params]


def operands():
    """The positional arguments of a step, for two weights of 1 with gradients of 1."""
    columns = (torch.ones(3), torch.ones(3), torch.zeros(3), torch.zeros(3), torch.zeros(()))
    return [[tensor.clone(), tensor.clone()] for tensor in columns]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"betas": (0.5, 0.6), "eps": 0.1, "weight_decay": 0.1, "maximize": True, "bias_correction": False},
        {"max_grad_norm": 0.5, "rounding": "stochastic", "seed": 4},
        {"rounding": "compensated"},
        {"amsgrad": True, "decoupled_weight_decay": True, "weight_decay": 0.1},
    ],
    ids=str,
)
@pytest.mark.parametrize(("rule", "function"), [("Adam", adam_step), ("Adamax", adamax_step)])
def test_the_functions_give_the_classes_bits(rule, function, options, dtype, device, kernel):
    if rule == "Adamax":
        options = {key: value for key, value in options.items() if key not in ("amsgrad", "decoupled_weight_decay")}
    params = random_params(dtype, device)
    twins = clones(params)
    optimizer = getattr(goptim, rule)(twins, lr=0.1, **options)
    wide = torch.promote_types(dtype, torch.float32)
    firsts, seconds, steps = zeros(params, wide), zeros(params, wide), [torch.tensor(0.0) for _ in params]
    more = {"max_exp_avg_sqs": zeros(params, wide)} if "amsgrad" in options else {}
    if options.get("rounding") == "compensated" and dtype == torch.bfloat16:
        more["compensations"] = zeros(params, torch.int16)
    for seed in range(3):
        set_grads(twins[1:], seed)
        optimizer.step(div_scale=4)
        grads = [twin.grad for twin in twins]
        norm = function(params, grads, firsts, seconds, steps, lr=0.1, div_scale=4, **options, **more)
        assert norm == optimizer.grad_norm
    assert_same(params, twins)
    assert_same(firsts[1:], [state["exp_avg"] for _, state in snapshot(optimizer)[1:]])
    assert steps == [0, 3, 3, 3]


@pytest.mark.parametrize(("rule", "function"), [("Adam", adam_step), ("Adamax", adamax_step)])
def test_each_operand_has_its_own_dtype(rule, function, device, kernel):
    for dtypes in itertools.product(FLOATS, repeat=4):
        tensors = [(torch.rand(70) + 0.5).to(device, dtype) for dtype in dtypes]
        weight, grad, first, second = (tensor.to("cpu", torch.float32, copy=True) for tensor in tensors)
        twin = parameter(weight, grad)
        oracle = reference(rule, [twin], lr=0.1)
        oracle.state[twin] = {"step": torch.tensor(5.0), "exp_avg": first, "exp_avg_sq": second, "exp_inf": second}
        oracle.step()
        function(*([tensor] for tensor in tensors), [torch.tensor(5.0)], lr=0.1)
        for got, want in zip(tensors, (weight, grad, first, second), strict=True):
            assert_close(got, want)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32, torch.int64], ids=str)
def test_counters_of_any_dtype_and_lists_of_any_kind(dtype, kernel):
    params, grads, firsts, seconds, _ = operands()
    steps = torch.zeros(2, 1, dtype=dtype)
    for _ in range(2):
        adam_step(iter(params), tuple(grads), firsts, seconds, steps.unbind(), lr=torch.tensor(0.1))
    assert_close(torch.stack(params), torch.full((2, 3), 0.8))
    assert steps.tolist() == [[2], [2]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1}, "learning rate"),
        ({"lr": math.nan}, "lr is nan"),
        ({"eps": -1}, "eps is"),
        ({"betas": (0.9, 1)}, "beta2 is"),
        ({"weight_decay": -1}, "weight_decay"),
        ({"div_scale": 0}, "div_scale"),
        ({"max_grad_norm": -1}, "max_grad_norm"),
        ({"rounding": "up"}, "rounding"),
        ({"amsgrad": True}, "max_exp_avg_sqs"),
        ({"max_exp_avg_sqs": operands()[2]}, "amsgrad"),
        ({"compensations": operands()[2]}, "rounding"),
    ],
)
def test_bad_options_change_nothing(options, message):
    lists = operands()
    with pytest.raises(ValueError, match=message):
        adam_step(*lists, **{"lr": 0.1} | options)
    assert_same(lists, operands())


@pytest.mark.parametrize(
    ("column", "last", "error", "message"),
    [
        (1, [], ValueError, "grads has length 1"),
        (4, [0], TypeError, "steps must hold tensors"),
        (4, [torch.zeros((), dtype=torch.bfloat16)], ValueError, "parameter 1: its counter in steps is torch.bfloat16"),
        (4, [torch.zeros((), dtype=torch.float16)], ValueError, "parameter 1: its counter in steps is torch.float16"),
        (4, [torch.zeros((), device="meta")], ValueError, "parameter 1: its counter in steps is on meta"),
        (1, [torch.ones(4)], RuntimeError, r"parameter 1: the gradient has shape \[4\].*\[3\]"),
        (3, [torch.ones(3, 1)], RuntimeError, "parameter 1: exp_avg_sq has shape"),
        (2, [torch.ones(3, 1, dtype=torch.int8)], RuntimeError, "parameter 1: exp_avg is 8-bit"),
        (2, [torch.ones(3, device="meta")], RuntimeError, "parameter 1: exp_avg is on meta"),
        (0, [torch.ones(3, dtype=torch.int64)], RuntimeError, "parameter 1: the weight is .*int64"),
    ],
)
def test_bad_tensors_change_nothing(column, last, error, message):
    lists = operands()
    lists[column][1:] = last
    with pytest.raises(error, match=message):
        adam_step(*lists, lr=0.1)
    assert_same([tensors[0] for tensors in lists], [tensors[0] for tensors in operands()])


@pytest.mark.parametrize("column", [0, 2, 3, 4], ids=["weight", "exp_avg", "exp_avg_sq", "step"])
def test_a_graph_that_holds_a_written_tensor_is_stale(column, kernel):
    lists = operands()
    loss = (torch.ones((), requires_grad=True) * lists[column][1]).sum()
    adam_step(*lists, lr=0.1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_compensated_rounding_needs_somewhere_to_keep_it():
    params, *rest = operands()
    with pytest.raises(ValueError, match="compensations"):
        adam_step([param.bfloat16() for param in params], *rest, lr=0.1, rounding="compensated")


@pytest.mark.parametrize("counts", [False, True])
@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64, torch.complex64], ids=str)
def test_adamax_update_is_what_adamax_subtracts(dtype, counts, kernel):
    wide = torch.promote_types(dtype, torch.float32)
    twin = parameter(torch.zeros(40, 30, dtype=wide))
    options = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-3}
    oracle = reference("Adamax", [twin], **options)
    first, second, counter = torch.zeros_like(twin), torch.zeros_like(twin), torch.tensor(0.0)
    for step in (1, 2, 3):
        grad = torch.randn(30, 40, dtype=dtype).t()
        twin.detach().zero_()
        twin.grad = grad.to(wide, copy=True)
        oracle.step()
        update = adamax_update(grad, first, second, counter if counts else step, **options)
        assert update.dtype == dtype
        assert_close(update, -twin)
        assert_same(grad.to(wide), twin.grad)
    assert_close(first, oracle.state[twin]["exp_avg"])
    assert_close(second, oracle.state[twin]["exp_inf"])
    assert counter == 3 * counts


@pytest.mark.parametrize("kind", ["full of NaN", "strided", "the gradient"])
def test_adamax_update_writes_to_out(kind, device, kernel):
    grad, first, second = torch.ones(70, device=device), *zeros([torch.ones(70, device=device)] * 2)
    out = {"full of NaN": grad * math.nan, "strided": grad.repeat(2).half()[::2], "the gradient": grad}[kind]
    assert adamax_update(grad, first, second, 1, lr=0.1, out=out) is out
    assert_close(out, torch.full((70,), 0.1))


def test_adamax_update_counts_from_one():
    with pytest.raises(ValueError, match="step"):
        adamax_update(torch.ones(2), torch.zeros(2), torch.zeros(2), 0, lr=0.1)
