"""Lays weights and gradients out in chunks: small tensors share one, and a large tensor is cut across several."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.rules import COMPENSATION
from ..._runtime.tensors import is_expanded, local, outgrows_storage
from ..._state.floats import State
from ..._state.formats import BLOCK
from ..._state.settings import Settings
from . import ring as rings
from .ring import Buffer, Ring

_ALIGNMENT = 64  # bytes: a cache line


class Pair(NamedTuple):
    """A real weight and its gradient, of one shape, on one device."""

    weight: Tensor
    grad: Tensor


class Piece(NamedTuple):
    """The elements `first` to `stop` of a pair, in row-major order, as they lie in a buffer.

    A whole pair keeps its shape. Any other piece is flat.
    """

    pair: int
    first: int
    stop: int
    weight: Tensor
    grad: Tensor


@dataclass
class Copies:
    host: list[Tensor] = field(default_factory=list)
    device: list[Tensor] = field(default_factory=list)


@dataclass
class Chunk:
    device: torch.device
    buffer: Buffer
    used: int = 0  # bytes
    pieces: list[Piece] = field(default_factory=list)
    weights: Copies = field(default_factory=Copies)
    grads: Copies = field(default_factory=Copies)


def piece_elements(pair: Pair, ring: Ring) -> int:
    """The most elements that one chunk takes of this pair: whole blocks of state in any format."""
    room = ring.buffer_bytes - 2 * _ALIGNMENT
    return room // (pair.weight.element_size() + pair.grad.element_size()) // BLOCK * BLOCK


def keys_to_flatten(weight: Tensor, grad: Tensor, state: State, settings: Settings) -> list[str]:
    """The state of a tensor that is cut must be in row-major order, as its pieces are. Faulty state is left alone."""
    if weight.numel() <= piece_elements(Pair(weight, grad), rings.shared):
        return []
    tensors = {key: state.get(key) for key in (*settings.rule.slot_names, COMPENSATION)}
    strided = {key: local(one) for key, one in tensors.items() if isinstance(one, Tensor)}
    return [
        key for key, one in strided.items() if not (one.is_contiguous() or is_expanded(one) or outgrows_storage(one))
    ]


def plan(pairs: Sequence[Pair], ring: Ring) -> list[list[Chunk]]:
    """The chunks, in waves. A wave reads memory that the one before it writes, so it cannot start early."""
    return [_pack(pairs, wave, ring) for wave in _waves(pairs)]


def _pack(pairs: Sequence[Pair], wave: range, ring: Ring) -> list[Chunk]:
    by_device: defaultdict[torch.device, list[int]] = defaultdict(list)
    for index in wave:
        by_device[pairs[index].weight.device].append(index)
    chunks: list[Chunk] = []
    for device, indices in by_device.items():
        chunks.append(Chunk(device, ring.buffer(len(chunks))))
        for index in indices:
            weight, grad = pairs[index]
            for first, stop in _ranges(weight.numel(), piece_elements(pairs[index], ring)):
                size = _aligned(weight, stop - first) + _aligned(grad, stop - first)
                if chunks[-1].used + size > ring.buffer_bytes:
                    chunks.append(Chunk(device, ring.buffer(len(chunks))))
                chunk = chunks[-1]
                host_weight = _place(chunk, chunk.weights, weight, first, stop)
                host_grad = _place(chunk, chunk.grads, grad, first, stop)
                chunk.pieces.append(Piece(index, first, stop, host_weight, host_grad))
    return chunks


def _ranges(elements: int, most: int) -> list[tuple[int, int]]:
    """An empty tensor has one range too, since its counter advances."""
    return [(first, min(first + most, elements)) for first in range(0, max(elements, 1), most)]


def _aligned(tensor: Tensor, elements: int) -> int:
    return -(-elements * tensor.element_size() // _ALIGNMENT) * _ALIGNMENT


def _place(chunk: Chunk, copies: Copies, tensor: Tensor, first: int, stop: int) -> Tensor:
    """Gives part of a tensor its room in the chunk, and notes the copies between the two."""
    if stop - first == tensor.numel():
        host = chunk.buffer.view(tensor.dtype, chunk.used, tensor.shape, _host_strides(tensor))
        copies.host.append(host)
        copies.device.append(tensor)
    else:
        host = chunk.buffer.view(tensor.dtype, chunk.used, (stop - first,), (1,))
        done = 0
        for box in boxes(tensor, first, stop):
            copies.host.append(host if box.shape == host.shape else host[done : done + box.numel()].view(box.shape))
            copies.device.append(box)
            done += box.numel()
    chunk.used += _aligned(tensor, stop - first)
    return host


def _host_strides(tensor: Tensor) -> tuple[int, ...]:
    """A dense tensor keeps its order, and is copied as it lies. The device gathers any other in row-major order."""
    if tensor.is_contiguous() or torch.empty_like(tensor, device="meta").stride() == tensor.stride():
        return tensor.stride()
    return torch.empty(tensor.shape, device="meta").stride()


def boxes(tensor: Tensor, first: int, stop: int) -> Iterator[Tensor]:
    """Views that hold the elements `first` to `stop` of a tensor with any strides, in row-major order."""
    if first == stop:
        return
    if tensor.dim() <= 1 or tensor.is_contiguous():
        yield tensor.view(-1)[first:stop]
        return
    width = math.prod(tensor.shape[1:])
    first_row, head = divmod(first, width)
    stop_row, tail = divmod(stop, width)
    if first_row == stop_row:
        yield from boxes(tensor[first_row], head, tail)
        return
    if head:
        yield from boxes(tensor[first_row], head, width)
        first_row += 1
    if first_row < stop_row:
        yield tensor[first_row:stop_row]
    if tail:
        yield from boxes(tensor[stop_row], 0, tail)


class _Span(NamedTuple):
    start: int
    stop: int
    pair: int
    written: bool


def _span(tensor: Tensor, pair: int, *, written: bool) -> _Span:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return _Span(start, start + tensor.nbytes, pair, written)
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return _Span(start, start + (last + 1) * tensor.element_size(), pair, written)


def _waves(pairs: Sequence[Pair]) -> Iterator[range]:
    """Splits the pairs wherever one shares memory with a weight before it, as tied weights listed twice do."""
    spans = [_span(pair.weight, index, written=True) for index, pair in enumerate(pairs)]
    spans += [_span(pair.grad, index, written=False) for index, pair in enumerate(pairs)]
    latest_rival: dict[int, int] = {}
    open_spans: list[_Span] = []
    for span in sorted(spans):
        open_spans = [other for other in open_spans if other.stop > span.start]
        for other in open_spans:
            earlier, later = sorted((span, other), key=lambda one: one.pair)
            if earlier.pair != later.pair and (earlier.written or later.written):
                latest_rival[later.pair] = max(earlier.pair, latest_rival.get(later.pair, -1))
        open_spans.append(span)
    start = 0
    for index in sorted(latest_rival):
        if latest_rival[index] >= start:
            yield range(start, index)
            start = index
    yield range(start, len(pairs))
