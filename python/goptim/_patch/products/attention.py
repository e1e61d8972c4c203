"""Flash attention in float32, a few heads at a time. Whatever is invalid or odd is left to torch.

Tensors have the dimensions (sample, head, position, feature). Several heads of the query may share one of the key.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.torch_dispatch import flash_attention, flash_attention_backward
from . import panels
from .panels import Place, part, widened


class _Panel(NamedTuple):
    keys: Place
    queries: list[Place]  # all that attend to those keys


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    is_decoding = query.shape[2:3] == (1,)  # then torch's kernel is done before the keys would have been widened
    if is_decoding or dropout_p or not _fit(query, key, value, attn_mask):
        return NotImplemented
    result, log_sums = torch.empty_like(query), _by_position(query.shape[:3], torch.float32)
    for panel in _panels(query, key, attn_mask, is_causal):
        wide = widened(part(key, panel.keys)), widened(part(value, panel.keys))
        for place in panel.queries:
            parts = flash_attention(
                widened(part(query, place)), *wide, 0.0, is_causal, attn_mask=_mask_at(attn_mask, place), scale=scale
            )
            _store((result, log_sums), place, parts)
    return result, log_sums


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    log_sums: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    if dropout_p or not _fit(query, key, value, attn_mask) or not panels.are_ordinary(query.dtype, grad, result):
        return NotImplemented
    if not grad.shape == result.shape == query.shape:
        return NotImplemented
    if log_sums.shape != grad.shape[:3] or log_sums.dtype != torch.float32:
        return NotImplemented
    query_grad, key_grad, value_grad = (_by_position(tensor.shape, grad.dtype) for tensor in (query, key, value))
    for panel in _panels(query, key, attn_mask, is_causal):
        wide = widened(part(key, panel.keys)), widened(part(value, panel.keys))
        totals: list[Tensor] = []
        for place in panel.queries:
            its_grad, its_query, its_result = (widened(part(tensor, place)) for tensor in (grad, query, result))
            tensors = its_grad, its_query, *wide, its_result, part(log_sums, place)
            query_part, *terms = flash_attention_backward(
                *tensors, 0.0, is_causal, attn_mask=_mask_at(attn_mask, place), scale=scale
            )
            part(query_grad, place).copy_(query_part)
            totals = [total.add_(term) for total, term in zip(totals, terms, strict=False)] or terms
            del its_grad, its_query, its_result, tensors, query_part, terms
        _store((key_grad, value_grad), panel.keys, totals)
    return query_grad, key_grad, value_grad


def _store(tensors: Sequence[Tensor], place: Place, values: Sequence[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        part(tensor, place).copy_(value)


def _fit(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    if not query.dim() == key.dim() == 4 or not panels.are_ordinary(query.dtype, query, key, value):
        return False
    samples, heads, positions, features = query.shape
    if key.shape != value.shape or (key.shape[0], key.shape[3]) != (samples, features) or heads % key.shape[1]:
        return False
    if features > 1 and not query.stride(3) == key.stride(3) == value.stride(3) == 1:
        return False
    return mask is None or (
        mask.dtype in (query.dtype, torch.float32)
        and mask.dim() in (2, 4)
        and panels.broadcasts(mask, (samples, heads, positions, key.shape[2]))
    )


def _by_position(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """In the layout that torch's kernel gives it."""
    samples, heads, positions, *features = shape
    return torch.empty((samples, positions, heads, *features), dtype=dtype, device="cpu").transpose(1, 2)


def _panels(query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool) -> Iterator[_Panel]:
    samples, key_heads, key_positions, features = key.shape
    sharing, positions = query.shape[1] // key_heads, query.shape[2]
    row = sharing * (features if mask is None or mask.dtype == torch.float32 else max(features, key_positions))
    heads = panels.ELEMENTS // max(positions * row, key_positions * features)
    if heads >= samples * key_heads:
        yield _Panel(None, [None])
        return
    # The kernel counts a causal mask's rows from the first that it is given.
    rows = panels.cuts(positions, positions if is_causal else panels.ELEMENTS // row)
    for some in panels.cuts(samples, heads // key_heads):
        for shared in panels.cuts(key_heads, heads):
            own = slice(shared.start * sharing, shared.stop * sharing)
            yield _Panel((some, shared), [(some, own, cut) for cut in rows])


def _mask_at(mask: Tensor | None, place: Place) -> Tensor | None:
    if mask is None:
        return None
    if mask.dim() == 2:
        mask = mask[None, None]
    sizes_and_strides = zip(place or (), mask.shape, mask.stride(), strict=False)
    mask = mask[tuple(cut if size > 1 and stride else slice(1) for cut, size, stride in sizes_and_strides)]
    return mask.to(torch.float32, memory_format=torch.contiguous_format)
