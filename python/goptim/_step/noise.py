"""Stochastic rounding in torch's operators.

The noise is a hash of what the kernels' noise takes in: the seed, the step, an element's index, and the bits of its
gradient and of its result. So it needs no generator, and replicas agree.
"""

import hashlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._runtime.rules import COUNTER, Slot
from .._runtime.torch_private import foreach
from .route import Work

_SLICE = 1 << 23
_EXPONENT = 0x7F800000
_FLOAT32 = torch.finfo(torch.float32)
_MULTIPLIERS = (0x7FEB352D, 0x46CA68B5)


def key(work: Work, seed: int) -> int:
    """A number that is new in each step. Reading a counter that is on a GPU would make the host wait."""
    counter = work.state.get(COUNTER)
    count = int(counter) if isinstance(counter, Tensor) and counter.is_cpu else work.settings.iteration - 1
    digest = hashlib.blake2s(f"{seed} {count}".encode(), digest_size=4).digest()
    return _as_int32(int.from_bytes(digest, "little") + work.first)


def _as_int32(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31


def hashed(grads: Tensor, sizes: Sequence[int], keys: Sequence[int]) -> Tensor:
    """A word for each element of a flat gradient, which holds tensors of these sizes."""
    words = torch.arange(grads.numel(), device=grads.device, dtype=torch.int32 if grads.numel() < 2**31 else None).int()
    shifts, start = [], 0
    for size, own_key in zip(sizes, keys, strict=True):
        shifts.append(_as_int32(own_key - start))  # so that no word depends on where its tensor lies
        start += size
    foreach.add_(words.split(sizes), shifts)
    for part, grad in in_slices(words, grads):
        _mixed(part.bitwise_xor_(grad.float().view(torch.int32)))
    return words


def in_slices(*flat: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Bounds the temporaries, of which there are several, however large a weight is."""
    return zip(*(tensor.split(_SLICE) for tensor in flat), strict=True)


def _mixed(words: Tensor) -> Tensor:
    words.mul_(_MULTIPLIERS[0])
    return words.bitwise_xor_((words >> 15).bitwise_and_(0x1FFFF))


def rounded(values: Tensor, dtype: torch.dtype, words: Tensor, slot: Slot | None) -> Tensor:
    """Each value as one of its two neighbours in the dtype, so that on average it is unchanged. Still in float32."""
    info, values = torch.finfo(dtype), values.float()
    bits = values.view(torch.int32)
    # Dividing by it and by eps counts in spacings. Their product could be flushed to zero.
    power = (bits & _EXPONENT).view(torch.float32).clamp_(info.tiny, info.max)
    # As many random bits as float32 has beyond the dtype's, so that the sum below is exact.
    levels = round(info.eps / _FLOAT32.eps)
    draws = (_mixed(words ^ bits).mul_(_MULTIPLIERS[1]) >> 16).bitwise_and_(levels - 1)
    result = (values / power).div_(info.eps).add_(draws, alpha=1 / levels).floor_().mul_(info.eps).mul_(power)
    if slot is not None and slot.quantity == "second":  # at 0 it would leave only eps to divide by
        return torch.where(result == 0, values.sign().mul_(info.tiny * info.eps), result)
    return result
