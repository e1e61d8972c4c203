"""How much memory any optimizer's state takes, and how to say so."""

from collections.abc import Iterator, Mapping

from torch import Tensor

from .torch_dispatch import without_torch_function
from .torch_private import inner_tensors, sparse_parts

_DEEPEST = 4  # levels of lists and dicts, which may hold themselves


def bytes_of(state: object) -> int:
    """Of the tensors in it, each counted once. A DTensor counts with this rank's shard."""
    with without_torch_function():
        return sum(map(_tensor_bytes, {id(tensor): tensor for tensor in _tensors(state, _DEEPEST)}.values()))


def _tensors(value: object, depth: int) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth and isinstance(value, Mapping | list | tuple):
        for member in list(value.values() if isinstance(value, Mapping) else value):
            yield from _tensors(member, depth - 1)


def _tensor_bytes(tensor: Tensor) -> int:
    parts = sparse_parts(tensor) if tensor.is_sparse else inner_tensors(tensor)
    if parts:
        return sum(map(_tensor_bytes, parts))
    return tensor.numel() * tensor.element_size()


def in_words(count: int) -> str:
    for power, unit in ((12, "TB"), (9, "GB"), (6, "MB"), (3, "kB")):
        amount = count / 10**power
        if amount >= 0.9995:
            return f"{amount:.1f} {unit}" if amount < 99.95 else f"{amount:,.0f} {unit}"
    return f"{count} B"
