"""The list of operations that a rule is recorded on, and the values that they give."""

import numbers
import os
import traceback
from pathlib import Path

import torch

from .._runtime import programs_gen as codes
from .._runtime.programs import Instruction

_PLUMBING = tuple(f"{Path(path).parent}{os.sep}" for path in (__file__, torch.__file__))
# Past these, a divisor's reciprocal could leave the range of float32.
_SMALLEST_DIVISOR, _LARGEST_DIVISOR = 2.0**-60, 2.0**60


class UnrecordableError(RuntimeError):
    """The rule does something that only real tensors can."""


class FormError(TypeError):
    """An operation exists, but not for these arguments."""


class Tape:
    def __init__(self, name: str, shape: torch.Size, dtype: torch.dtype) -> None:
        self.name = name
        self.instructions: list[Instruction] = []
        self.sums: list[int] = []
        self.obstacle = ""
        self.asked: set[str] = set()  # the facts that the recording holds only for
        self.missed: set[str] = set()  # the attributes that were looked for on a placeholder in vain
        self._shape, self._dtype = shape, dtype

    def shape(self) -> torch.Size:
        self.asked.add("shape")
        return self._shape

    def ndim(self) -> int:
        self.asked.add("ndim")
        return len(self._shape)

    def dtype(self) -> torch.dtype:
        self.asked.add("dtype")
        return self._dtype

    def add(self, op: int, a: int = 0, b: int = 0, c: int = 0, number: float = 0.0) -> int:
        index = len(self.instructions)
        if index == codes.MAX_LENGTH:
            raise ValueError(f"{self.name} is too long: it may have at most {codes.MAX_LENGTH} operations and numbers")
        self.instructions.append((op, a, b, c, number))
        return index

    def load(self, tensor: int) -> "Value":
        return Value(self, self.add(codes.LOAD, number=tensor), varies=True)

    def value(self, given: object) -> "Value":
        """Of a value or a number."""
        if type(given) is Value:
            return given
        if not isinstance(given, (float, int, numbers.Real)):
            raise FormError
        return Value(self, self.add(codes.NUMBER, number=float(given)), varies=False, is_mask=type(given) is bool)

    def unrecordable(self, what: str, why: str = "which has no kernel") -> UnrecordableError:
        """Raising it ends the recording. The tape remembers, in case the rule catches the exception."""
        frames = traceback.walk_stack(None)
        frame, line = next(found for found in frames if not found[0].f_code.co_filename.startswith(_PLUMBING))
        reason = f"{self.name} uses {what} ({frame.f_code.co_filename}, line {line}), {why}"
        self.obstacle = self.obstacle or reason
        return UnrecordableError(reason)


class Value:
    """The result of an instruction. It never changes, and its operators are plain arithmetic on floats."""

    __slots__ = ("index", "is_mask", "tape", "varies")

    def __init__(self, tape: Tape, index: int, varies: bool, is_mask: bool = False) -> None:
        self.tape, self.index = tape, index
        self.varies = varies  # it has the weight's shape, and is not one number
        self.is_mask = is_mask  # torch would give it the dtype bool. It holds 1 or 0

    def marked(self, *, is_mask: bool) -> "Value":
        return Value(self.tape, self.index, self.varies, is_mask)

    def unary(self, op: int) -> "Value":
        return Value(self.tape, self.tape.add(op, self.index), self.varies)

    def binary(self, op: int, other: "Operand", *, is_mask: bool = False) -> "Value":
        second = self.tape.value(other)
        return Value(self.tape, self.tape.add(op, self.index, second.index), self.varies or second.varies, is_mask)

    def total(self, op: int) -> "Value":
        tape = self.tape
        if len(tape.sums) == codes.MAX_SUMS:
            raise ValueError(f"{tape.name} is too long: it may take at most {codes.MAX_SUMS} sums over a tensor")
        tape.sums.append(tape.add(op, self.index))
        return Value(tape, tape.sums[-1], varies=False)

    def __neg__(self) -> "Value":
        return self.unary(codes.NEG)

    def __add__(self, other: "Operand") -> "Value":
        return self.binary(codes.ADD, other)

    def __sub__(self, other: "Operand") -> "Value":
        return self + -other

    def __rsub__(self, other: float) -> "Value":
        return -self + other

    def __mul__(self, other: "Operand") -> "Value":
        return self.binary(codes.MUL, other)

    def __truediv__(self, other: "Operand") -> "Value":
        """A number's reciprocal is multiplied by, as torch does on a GPU. That costs a primitive nothing."""
        if isinstance(other, numbers.Real) and _SMALLEST_DIVISOR < abs(float(other)) < _LARGEST_DIVISOR:
            return self * (1 / float(other))
        return self.binary(codes.DIV, other)

    def __rtruediv__(self, other: float) -> "Value":
        return self.tape.value(other).binary(codes.DIV, self)

    __radd__, __rmul__ = __add__, __mul__


Operand = Value | float
