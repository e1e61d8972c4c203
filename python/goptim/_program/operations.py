"""Torch's operations, written in a program's. Their arguments have torch's names.

One that raises a TypeError has no kernel in that form. That includes the forms that torch refuses, so that real
tensors give torch's own error.
"""

import math
from collections.abc import Callable

import torch

from .._runtime import programs_gen as codes
from .tape import FormError, Operand, Value

_LARGEST_EXPONENT = 16
_ROOTS = 3  # an exponent may be any multiple of 2**-3


def _is_mask(x: Operand) -> bool:
    return x.is_mask if isinstance(x, Value) else type(x) is bool


def _no_masks(*operands: Operand) -> None:
    if any(map(_is_mask, operands)):
        raise FormError


def _scaled(x: Operand, factor: Operand) -> Operand:
    return x if not isinstance(factor, Value) and factor == 1 else x * factor


def add(x: Value, other: Operand, *, alpha: Operand = 1) -> Value:
    if x.is_mask and _is_mask(other):
        return logical_or(x, _scaled(other, alpha))
    return x + _scaled(other, alpha)


def sub(x: Value, other: Operand, *, alpha: Operand = 1) -> Value:
    _no_masks(x, other)
    return x - _scaled(other, alpha)


def mul(x: Value, other: Operand) -> Value:
    return x.binary(codes.MUL, other, is_mask=x.is_mask and _is_mask(other))


def div(x: Value, other: Operand) -> Value:
    return x / other


def neg(x: Value) -> Value:
    _no_masks(x)
    return -x


def absolute(x: Value) -> Value:
    _no_masks(x)
    return x.unary(codes.ABS)


def sign(x: Value) -> Value:
    return x if x.is_mask else x.unary(codes.SIGN)


def sqrt(x: Value) -> Value:
    return x.unary(codes.SQRT)


def power(x: Value, exponent: Operand) -> Value:
    """By squares and square roots, one for each binary digit of the exponent."""
    if isinstance(exponent, Value) or not abs(exponent) <= _LARGEST_EXPONENT or exponent * 2**_ROOTS % 1:
        raise FormError
    whole, fraction = divmod(abs(float(exponent)), 1)
    factors, square, root = [], x, x
    while whole:
        whole, digit = divmod(whole, 2)
        factors += [square] * int(digit)
        square = square * square if whole else square
    while fraction:
        digit, fraction = divmod(2 * fraction, 1)
        root = sqrt(root)
        factors += [root] * int(digit)
    product = factors.pop() if factors else full_like(x, 1.0)
    for factor in factors:
        product = product * factor
    return 1 / product if exponent < 0 else product.marked(is_mask=False)


def lerp(x: Value, end: Operand, weight: Operand) -> Value:
    """From the nearer end, as torch does, so that both ends are exact."""
    _no_masks(x, end)
    gap = end - x
    if isinstance(weight, Value):
        return where(less(absolute(weight), 0.5), x + gap * weight, end - gap * (1 - weight))
    return x + gap * weight if abs(weight) < 0.5 else end - gap * (1 - weight)


def addcmul(x: Value, tensor1: Operand, tensor2: Operand, *, value: Operand = 1) -> Value:
    return x + _scaled(tensor1, value) * tensor2


def addcdiv(x: Value, tensor1: Operand, tensor2: Operand, *, value: Operand = 1) -> Value:
    return x + x.tape.value(_scaled(tensor1, value)) / tensor2


def maximum(x: Value, other: Operand) -> Value:
    return x.binary(codes.MAX, other, is_mask=x.is_mask and _is_mask(other))


def minimum(x: Value, other: Operand) -> Value:
    return x.binary(codes.MIN, other, is_mask=x.is_mask and _is_mask(other))


def clamp(x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    if min is None and max is None:
        raise FormError
    raised = x if min is None else maximum(x, min)
    return raised if max is None else minimum(raised, max)


def where(condition: Operand, input: Operand, other: Operand) -> Value:
    tape = next(x.tape for x in (condition, input, other) if isinstance(x, Value))
    test, then, otherwise = operands = [tape.value(x) for x in (condition, input, other)]
    if not test.is_mask:
        raise FormError
    index = tape.add(codes.WHERE, test.index, then.index, otherwise.index)
    return Value(tape, index, any(x.varies for x in operands), then.is_mask and otherwise.is_mask)


def less(x: Value, other: Operand) -> Value:
    return x.binary(codes.LESS, other, is_mask=True)


def less_equal(x: Value, other: Operand) -> Value:
    return x.binary(codes.LESS_EQUAL, other, is_mask=True)


def equal(x: Value, other: Operand) -> Value:
    return x.binary(codes.EQUAL, other, is_mask=True)


def not_equal(x: Value, other: Operand) -> Value:
    return logical_not(equal(x, other))


def logical_not(x: Value) -> Value:
    return (1 - x).marked(is_mask=True) if x.is_mask else equal(x, 0)


def _truth(x: Value) -> Value:
    return x if x.is_mask else not_equal(x, 0)


def logical_and(x: Value, other: Operand) -> Value:
    return minimum(_truth(x), _truth(x.tape.value(other)))


def logical_or(x: Value, other: Operand) -> Value:
    return maximum(_truth(x), _truth(x.tape.value(other)))


def logical_xor(x: Value, other: Operand) -> Value:
    return not_equal(_truth(x), _truth(x.tape.value(other)))


def _of_masks(logical: Callable[..., Value]) -> Callable[..., Value]:
    def bitwise(*operands: Operand) -> Value:
        if not all(map(_is_mask, operands)):
            raise FormError
        return logical(*operands)

    return bitwise


def copy(x: Value, src: Operand) -> Value:
    """The source with the shape and the dtype of x."""
    source = x.tape.value(src)
    return Value(x.tape, (_truth(source) if x.is_mask else source).index, x.varies or source.varies, x.is_mask)


def full_like(x: Value, fill_value: Operand, *, dtype: torch.dtype | None = None) -> Value:
    return copy(x if dtype is None else cast(x, dtype), fill_value)


def cast(x: Value, dtype: object) -> Value:
    """To a dtype or to that of another value. Only a mask may change its dtype, since that loses nothing."""
    if isinstance(dtype, Value):
        return _truth(x) if dtype.is_mask else x.marked(is_mask=False)
    if dtype is torch.bool:
        return _truth(x)
    if (x.is_mask and dtype in (torch.float32, torch.float64)) or dtype is x.tape.dtype():
        return x.marked(is_mask=False)
    raise FormError


def total(x: Value) -> Value:
    return x.total(codes.SUM) if x.varies else x.marked(is_mask=False)


def mean(x: Value) -> Value:
    _no_masks(x)
    return x.total(codes.MEAN) if x.varies else x


def greatest(x: Value) -> Value:
    return x.total(codes.GREATEST).marked(is_mask=x.is_mask) if x.varies else x


def least(x: Value) -> Value:
    return x.total(codes.LEAST).marked(is_mask=x.is_mask) if x.varies else x


def _alone_or_with(alone: Callable[[Value], Value], paired: Callable[[Value, Operand], Value]) -> Callable[..., Value]:
    def extreme(x: Value, other: Operand | None = None) -> Value:
        if isinstance(other, int):  # a dimension
            raise FormError
        return alone(x) if other is None else paired(x, other)

    return extreme


def norm(x: Value, p: object = 2) -> Value:
    _no_masks(x)
    if p in (2, "fro"):
        return x.total(codes.NORM) if x.varies else absolute(x)
    if p not in (1, math.inf):
        raise FormError
    return total(absolute(x)) if p == 1 else greatest(absolute(x))


_BY_NAMES: dict[str, Callable[..., Value]] = {
    "add": add,
    "sub subtract": sub,
    "mul multiply": mul,
    "div divide true_divide": div,
    "neg negative": neg,
    "abs absolute": absolute,
    "sign sgn": sign,
    "sqrt": sqrt,
    "rsqrt": lambda x: 1 / sqrt(x),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "pow": power,
    "lerp": lerp,
    "addcmul": addcmul,
    "addcdiv": addcdiv,
    "maximum": maximum,
    "minimum": minimum,
    "clamp clip": clamp,
    "clamp_min": lambda x, min: maximum(x, min),
    "clamp_max": lambda x, max: minimum(x, max),
    "relu": lambda x: maximum(x, 0.0),
    "masked_fill": lambda x, mask, value: where(mask, copy(x, value), x),
    "lt less": less,
    "le less_equal": less_equal,
    "gt greater": lambda x, other: less(x.tape.value(other), x),
    "ge greater_equal": lambda x, other: less_equal(x.tape.value(other), x),
    "eq": equal,
    "ne not_equal": not_equal,
    "isnan": lambda x: not_equal(x, x),
    "isfinite": lambda x: less(x.unary(codes.ABS), math.inf),
    "logical_not": logical_not,
    "logical_and": logical_and,
    "logical_or": logical_or,
    "logical_xor": logical_xor,
    "bitwise_not": _of_masks(logical_not),
    "bitwise_and": _of_masks(logical_and),
    "bitwise_or": _of_masks(logical_or),
    "bitwise_xor": _of_masks(logical_xor),
    "clone": lambda x, *, memory_format=None: x,
    "copy": copy,
    "fill": lambda x, value: copy(x, value),
    "zero": lambda x: copy(x, 0.0),
    "full_like": full_like,
    "zeros_like": lambda x, **keywords: full_like(x, 0.0, **keywords),
    "ones_like": lambda x, **keywords: full_like(x, 1.0, **keywords),
    "sum": total,
    "mean": mean,
    "norm": norm,
    "max": _alone_or_with(greatest, maximum),
    "min": _alone_or_with(least, minimum),
    "amax": greatest,
    "amin": least,
    "any": lambda x: greatest(_truth(x)),
    "all": lambda x: least(_truth(x)),
}
OPERATIONS = {name: operation for names, operation in _BY_NAMES.items() for name in names.split()}
"""By the name of torch's function, method and in-place method, where it has those. Each gives a new tensor."""
