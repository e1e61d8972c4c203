"""Convolutions in float32, a few samples at a time. Whatever is invalid or odd is left to torch."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.torch_dispatch import convolution_format
from . import panels
from .panels import Place, part

_GEOMETRY = 6  # arguments


class _Geometry(NamedTuple):
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int


def forward(image: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    geometry = _Geometry(*options[:_GEOMETRY])  # the rest are for cuDNN
    shape = _result_shape(image, weight, geometry)
    if shape is None or not panels.are_ordinary(image.dtype, image, weight, bias):
        return NotImplemented
    if bias is not None and bias.shape != shape[1:2]:
        return NotImplemented
    layout = convolution_format(image, weight, *geometry)
    result = _empty(shape, image.dtype, layout)
    wide_weight, wide_bias = _widened(weight, layout), None if bias is None else bias.float()
    for samples in _samples(image, weight, shape):
        wide_image = _widened(part(image, samples), layout)
        part(result, samples).copy_(torch.convolution(wide_image, wide_weight, wide_bias, *geometry))
        del wide_image  # so that the next panel takes its memory
    return result


def backward(grad: Tensor, image: Tensor, weight: Tensor, bias_sizes: list[int] | None, *options: Any) -> Any:
    geometry, wanted = _Geometry(*options[:_GEOMETRY]), options[_GEOMETRY]
    shape = _result_shape(image, weight, geometry)
    if shape is None or grad.shape != shape or not panels.are_ordinary(grad.dtype, grad, image, weight):
        return NotImplemented
    layout = convolution_format(image, weight, *geometry)
    image_grad = _empty(image.shape, grad.dtype, layout) if wanted[0] else None
    wide_weight = _widened(weight, layout)
    totals: list[Tensor] = []  # the weight's gradient and the bias's
    for samples in _samples(image, weight, shape):
        wide = _widened(part(grad, samples), layout), _widened(part(image, samples), layout), wide_weight
        image_part, *terms = torch.ops.aten.convolution_backward.default(*wide, bias_sizes, *geometry, wanted)
        if image_grad is not None:
            part(image_grad, samples).copy_(image_part)
        for total, term, is_wanted in zip(totals, terms, wanted[1:], strict=False):
            if is_wanted:
                total.add_(term)
        totals = totals or terms
        del wide, image_part, terms
    weight_grad = _empty(weight.shape, grad.dtype, layout).copy_(totals[0]) if wanted[1] else None
    return image_grad, weight_grad, totals[1].to(grad.dtype) if wanted[2] else None


def _samples(image: Tensor, weight: Tensor, result_shape: Sequence[int]) -> list[Place]:
    """Each call rearranges the weight, so a panel is at least as large as that."""
    sample = max(math.prod(image.shape[1:]), math.prod(result_shape[1:]))
    cuts = panels.cuts(image.shape[0], max(panels.ELEMENTS, weight.numel()) // sample)
    return [None] if len(cuts) == 1 else [(cut,) for cut in cuts]


def _widened(tensor: Tensor, layout: torch.memory_format) -> Tensor:
    """In the layout that the kernel wants, which saves it a copy. Some float32 kernels also fail on odd ones."""
    return _empty(tensor.shape, torch.float32, torch.contiguous_format if tensor.dim() == 3 else layout).copy_(tensor)


def _empty(shape: Sequence[int], dtype: torch.dtype, layout: torch.memory_format) -> Tensor:
    if len(shape) == 3 and layout == torch.channels_last:
        return _empty((*shape[:2], 1, shape[2]), dtype, layout).squeeze(2)
    return torch.empty(shape, dtype=dtype, device="cpu", memory_format=layout)


def _result_shape(image: Tensor, weight: Tensor, geometry: _Geometry) -> tuple[int, ...] | None:
    """None if the arguments do not fit."""
    stride, padding, dilation, transposed, extra, groups = geometry
    lists = tuple(map(tuple, (stride, padding, dilation, extra)))
    return _checked_shape(image.shape, weight.shape, lists, transposed, groups)


@functools.lru_cache(maxsize=256)
def _checked_shape(
    image: torch.Size, weight: torch.Size, lists: tuple[tuple[int, ...], ...], transposed: bool, groups: int
) -> tuple[int, ...] | None:
    rank = len(weight) - 2
    if not 1 <= rank <= 3 or len(image) != len(weight) or any(len(values) not in (1, rank) for values in lists):
        return None
    if groups < 1 or weight[0] % groups:
        return None
    inputs, outputs = (weight[0], weight[1] * groups) if transposed else (weight[1] * groups, weight[0])
    sizes = []
    expanded = (values * (rank // len(values)) for values in lists)
    for size, taps, stride, padding, dilation, extra in zip(image[2:], weight[2:], *expanded, strict=True):
        if min(stride, dilation) < 1 or padding < 0 or not 0 <= extra < max(stride, dilation):
            return None
        reach = dilation * (taps - 1) + 1
        if transposed:
            sizes.append((size - 1) * stride - 2 * padding + reach + extra)
        else:
            sizes.append((size + 2 * padding - reach) // stride + 1)
    return (image[0], outputs, *sizes) if image[1] == inputs and min(sizes) > 0 else None
