"""A recorded formula gives what eager torch gives, in every spelling."""

import math
import operator

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from written_rules import written

from goptim import Slot
from goptim._program.operations import OPERATIONS
from support import assert_same, native, parameter

NUMBER = 0.7
UNARY = "neg negative abs absolute sign sgn sqrt rsqrt square reciprocal relu clone"
BINARY = "add sub subtract mul multiply div divide true_divide"
COMPARISONS = "lt less le less_equal gt greater ge greater_equal eq ne not_equal"
TESTS = "isnan isfinite logical_not"
JOINS = "logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor"
SIGNS = "+ - * / < <= > >= == !="
SUMS = "sum mean norm max min amax amin"

# Each is a name, and what it takes after its first argument.
CALLS = [
    *((name, "") for name in f"{UNARY} {TESTS} {SUMS}".split()),
    *((name, rest) for name in f"{BINARY} {COMPARISONS}".split() for rest in ("y", "n")),
    *((name, "y") for name in ("maximum", "minimum", "max", "min", "clamp_min", "clamp_max", "logical_and")),
    *(("pow", str(exponent)) for exponent in (0, 1, 2, 3, 5, -1, -2, 0.5, -0.5, 1.5, 0.25, 0.875)),
    *(("lerp", f"y, {weight}") for weight in ("0.1", "n", "z")),
    *((name, f"y, z{value}") for name in ("addcmul", "addcdiv") for value in ("", ", value=-n")),
    *(("clamp", bounds) for bounds in ("-n, n", "min=n", "max=y", "y, z", "None, 0")),
    *(("norm", order) for order in ("1", "2.0", "p='fro'", "inf")),
    ("clip", "0, 1"),
    ("add", "y, alpha=n"),
    ("sub", "y, alpha=2"),
    ("masked_fill", "y > 0, n"),
]
FORMULAS = [
    *(f"x.{name}({rest})" for name, rest in CALLS),
    *(f"torch.{name}(x, {rest})" for name, rest in CALLS),
    *(f"(x + 0 * w).{name}_({rest})" for name, rest in CALLS if hasattr(torch.Tensor, f"{name}_")),
    *(f"{a} {sign} {b}" for sign in SIGNS.split() for a, b in ("xy", "xn", "nx", "tx", "xt")),
    *(f"operator.i{name}(x + 0 * w, y)" for name in ("add", "sub", "mul", "truediv")),
    *(f"torch.{name}(x > 0, y > n)" for name in JOINS.split()),
    *(f"(x > 0) {sign} (y > 0)" for sign in ["&", "|", "^", "+", "*"]),
    *(f"torch.where(x > 0, {branches})" for branches in ("y, z", "y, n", "1.0, z", "0.5, -0.25", "other=y, input=z")),
    *(f"(x > 0).{method}" for method in ("sum()", "any()", "all()", "to(y.dtype)", "type_as(y)", "bitwise_not()")),
    *(f"torch.{name}_like(x)" for name in ("zeros", "ones")),
    *(f"(x + 0 * w).{method}" for method in ("zero_()", "fill_(n)", "copy_(y)", "copy_(y > 0)", "detach().mul_(2)")),
    *("-x", "+x", "abs(x)", "x ** 2", "~(x > 0)", "x.where(y > 0, z)", "torch.full_like(x, n)", "torch.fill(x, n)"),
    *(
        "torch.linalg.norm(x)",
        "torch.linalg.vector_norm(x, 1)",
        "x / x.numel()",
        "x * x.ndim",
        "x.data * x.size().numel()",
    ),
    *("torch.ones_like(x).sum()", "x.mean().sum()", "x.sum().norm()", "(x > 0).float()", "x.to(x.dtype)"),
]


def evaluate(formula, x, y, z, w):
    """`w` has the weight's shape, which the others may not."""
    names = dict(x=x, y=y, z=z, w=w, n=NUMBER, t=torch.tensor(1.5), inf=math.inf, torch=torch, operator=operator)
    return torch.ones((), dtype=w.dtype) * eval(formula, names)


def by_kernel(update, weight, grad, slot):
    param = parameter(weight.clone(), grad.clone())
    optimizer = written(update, {"slot": Slot()})([param], {})
    optimizer.state[param] = {"step": torch.tensor(0.0), "slot": slot.clone()}
    with native(1):
        optimizer.step()
    assert_same(param.grad, grad)
    return torch.stack([param.detach(), optimizer.state[param]["slot"]])


def by_torch(update, weight, grad, slot):
    state = {"slot": slot.clone()}
    return torch.stack(
        [one.expand(weight.shape) for one in (update(weight.clone(), grad.clone(), state), state["slot"])]
    )


def test_the_formulas_use_every_operation():
    assert [name for name in OPERATIONS if not any(name in formula for formula in FORMULAS)] == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("special", [False, True], ids=["ordinary", "special"])
def test_each_spelling_follows_torch(dtype, special):
    tensors = torch.randn(3, 343, dtype=dtype)
    if special:
        values = torch.tensor([0.0, 1.0, -2.0, NUMBER, math.inf, -math.inf, math.nan], dtype=dtype)
        tensors = torch.cartesian_prod(values, values, values).t().contiguous()
    for formula in FORMULAS:

        def update(weight, grad, state, *_, formula=formula):
            return evaluate(formula, weight, grad, state["slot"], torch.zeros_like(weight))

        got, want = by_kernel(update, *tensors), by_torch(update, *tensors)
        if "pow" in formula or "lerp" in formula:  # torch's own forms disagree about infinities
            got, want = (one[:, ~tensors.isinf().any(0)] for one in (got, want))
        tolerance = 30 * torch.finfo(dtype).eps
        torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, equal_nan=True, msg=formula)


@settings(max_examples=200)
@given(
    steps=st.lists(st.tuples(st.sampled_from(FORMULAS), *[st.integers(1, 6)] * 3), min_size=2, max_size=12),
    shape=st.sampled_from([(37,), (5, 61), (3, 700)]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_a_random_formula_follows_torch(steps, shape, dtype):
    def update(weight, grad, state, *_):
        values = [weight, grad, state["slot"]]
        for formula, *distances in steps:
            operands = [values[-distance % len(values)] for distance in distances]
            values.append(evaluate(formula, *operands, torch.zeros_like(weight)))
        state["slot"] = values[len(values) // 2 + 1]
        return values[-1]

    tensors = torch.randn(3, *shape, generator=torch.Generator().manual_seed(len(steps)))
    try:
        narrow, wide = by_torch(update, *tensors), by_torch(update, *tensors.double())
    except RuntimeError:  # such as one number that is to hold a whole tensor
        assume(False)
    # Where torch's own two precisions disagree, rounding decides the result.
    settled = torch.isclose(narrow.double(), wide, rtol=2e-6, atol=1e-7, equal_nan=True) & ~wide.isinf()
    assume(settled.float().mean() > 0.5)
    got, tolerance = by_kernel(update, *tensors.to(dtype)), 1e-3 if dtype == torch.float32 else 1e-11
    torch.testing.assert_close(got.double()[settled], wide[settled], rtol=tolerance, atol=tolerance, equal_nan=True)


def in_place_on_everything(weight, grad, state, *_):
    earlier = state["slot"].clone()
    same = state["slot"].detach().float()
    same += grad.mul_(2)
    weight.data.sub_(grad * earlier)
    return weight


def changing_places(weight, grad, state, *_):
    weight, state["slot"] = state["slot"], weight
    return weight


@pytest.mark.parametrize("update", [in_place_on_everything, changing_places])
def test_aliases_behave_as_tensors_do(update):
    tensors = torch.randn(3, 100)
    assert_same(by_kernel(update, *tensors), by_torch(update, *tensors))
