"""The native library's refusals, as exceptions."""

_BAD_TENSOR, _BAD_VALUE, _FAULT, _NEEDS_PYTHON = 1, 2, 4, 5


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


def refusal(status: int, index: int, address: int, message: bytes) -> Exception:
    if status == _NEEDS_PYTHON:
        return TensorError("a tensor is not a plain strided CPU tensor of a supported dtype", index)
    text = message.decode(errors="replace")
    if status == _BAD_TENSOR:
        return TensorError(text, index)
    if status == _FAULT:
        return MemoryFault(text, address)
    return ValueError(text) if status == _BAD_VALUE else RuntimeError(text)
