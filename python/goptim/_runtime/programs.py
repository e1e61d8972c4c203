"""A rule's recorded operations, in the form that the library reads. gosrc/internal/program defines the encoding."""

import itertools
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from . import programs_gen as codes
from .rules import Rule

Instruction = tuple[int, int, int, int, float]
"""An operation, the indexes of three earlier instructions, and a number. What it has no use for is 0."""

WEIGHT, GRAD, FIRST_SLOT = 0, 1, 2  # the tensors, as LOAD and STORE number them

_HEADER = struct.Struct(f"<HBB{codes.MAX_SLOTS}s")
_INSTRUCTION = struct.Struct("<4Hd")
_SQUARED, _WIDE = 1, 2
_WORD = 8
_ADDS_UP = {codes.MEAN: codes.SUM, codes.NORM: codes.SQUARES}


class Program(NamedTuple):
    instructions: Sequence[Instruction] = ()
    sums: Sequence[int] = ()  # the indexes of the instructions that take a whole tensor
    knows_size: bool = False  # whether the rule asked for the weight's shape
    obstacle: str = ""  # why the rule could not be recorded, and so runs on real tensors

    def encoded(self, rule: Rule) -> bytes:
        flags = bytes(_SQUARED * (slot.quantity == "second") + _WIDE * slot.wide for slot in rule.slots)
        header = _HEADER.pack(len(self.instructions), len(rule.slots), rule.counter, flags)
        names = "".join(f"{name}\0" for name in rule.slot_names).encode()
        body = b"".join(itertools.starmap(_INSTRUCTION.pack, self.instructions))
        return header + body + names + bytes(-len(names) % _WORD)

    def first_sums(self) -> list[int]:
        """The sums that depend on no other."""
        waiting: set[int] = set()
        ready = []
        for index, (op, *args, _) in enumerate(self.instructions):
            if not waiting.isdisjoint(args[: codes.ARITIES[op]]):
                waiting.add(index)
            elif index in self.sums:
                waiting.add(index)
                ready.append(index)
        return ready

    def reporting(self, sums: Sequence[int]) -> "Program":
        """One that writes no tensor, and reports these sums in a form that adds up over the shards of a tensor."""
        instructions = list(self.instructions[: max(sums) + 1])
        for place, index in enumerate(sums):
            op, argument, *_ = instructions[index]
            instructions[index] = (_ADDS_UP.get(op, op), argument, 0, 0, 0.0)
            instructions.append((codes.REPORT, index, 0, 0, place))
        return self._replace(instructions=instructions)

    def knowing(self, sums: Mapping[int, float]) -> "Program":
        """The same program with these values in place of their sums."""
        instructions = list(self.instructions)
        for index, value in sums.items():
            instructions[index] = (codes.NUMBER, 0, 0, 0, value)
        return self._replace(instructions=instructions, sums=[index for index in self.sums if index not in sums])
