"""The native library's refusals, as exceptions."""

import re

_BAD_TENSOR, _BAD_VALUE, _NEEDS_PYTHON = 1, 2, 4


class TensorError(RuntimeError):
    """The library would not take the tensors of one row, and wrote nothing."""

    def __init__(self, message: str, index: int = -1) -> None:
        super().__init__(message)
        self.index = index


class MemoryFault(RuntimeError):
    """The library met memory that it could not read or write, and stopped where it was."""

    def __init__(self, message: str, address: int = 0) -> None:
        super().__init__(message)
        self.address = address


def refusal(status: int, index: int, message: bytes) -> Exception:
    if status == _NEEDS_PYTHON:
        return TensorError("a tensor is not a plain strided CPU tensor of a supported dtype", index)
    text = message.decode(errors="replace")
    if status == _BAD_TENSOR:
        return TensorError(text, index)
    fault = re.match(r"memory fault at (0x[0-9a-f]+)", text)
    if fault:
        return MemoryFault(text, int(fault[1], 16))
    return ValueError(text) if status == _BAD_VALUE else RuntimeError(text)
