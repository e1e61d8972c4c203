"""DTensors, which step as this rank's shards."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._runtime.library import Row
from .._runtime.rules import COMPENSATION
from .._runtime.tensors import is_dtensor
from .._runtime.torch_private import is_partial, shard_like, shard_of, sharding_of
from .._state import formats
from .._state.settings import Settings

_FLOAT32_SIZE = torch.float32.itemsize


def placed_like(param: Tensor, grad: Tensor) -> Tensor:
    """The gradient, sharded as its parameter is. This sums a Partial one across ranks."""
    if will_be_placed(param, grad):
        return grad.redistribute(placements=param.placements)  # type: ignore[attr-defined,no-any-return]
    return grad


def will_be_placed(param: Tensor, grad: Tensor) -> bool:
    if not (is_dtensor(param) and is_dtensor(grad)) or grad.device_mesh != param.device_mesh:
        return False
    return grad.placements != param.placements and not is_partial(param)


def mismatch(param: Tensor, others: Iterable[Tensor]) -> str | None:
    """Why the tensors' shards do not hold the same elements of the whole."""
    if not is_dtensor(param):
        return "a DTensor stands beside a plain weight" if any(map(is_dtensor, others)) else None
    if is_partial(param):
        return "the weight is a Partial DTensor"
    return "its tensors are not sharded alike" if any(shard_like(one, param) is None for one in others) else None


def gathered(tensor: Tensor) -> Tensor:
    """The whole of a DTensor, or the tensor itself."""
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def keep_share(tensor: Tensor, whole: Tensor) -> None:
    """Writes back this rank's part of what `gathered` gave."""
    if is_dtensor(tensor):
        from torch.distributed.tensor import DTensor

        tensor.copy_(DTensor.from_local(whole, tensor.device_mesh).redistribute(placements=tensor.placements))


def first_index(param: Tensor) -> int:
    """The index that keys the rounding noise of this rank's first element. Replicas share it, and shards do not."""
    if not is_dtensor(param):
        return 0
    return _first_index(sharding_of(param)) * (2 if param.dtype.is_complex else 1)


@functools.lru_cache(maxsize=4096)
def _first_index(sharding: Any) -> int:
    from torch.distributed.tensor import Shard

    mesh, shape = sharding.mesh, sharding.shape
    places = zip(sharding.placements, mesh.shape, mesh.get_coordinate() or (), strict=False)
    cuts = [(placement, count, index) for placement, count, index in places if not placement.is_replicate()]
    if not all(type(placement) is Shard and placement.dim == 0 for placement, _, _ in cuts):
        # Its elements are scattered over the whole, so it takes a range that no other shard has.
        number = 0
        for _, count, index in cuts:
            number = number * count + index
        return number * math.prod(shape)
    first_row, rows = 0, math.prod(shape[:1])
    for _, count, index in cuts:  # as torch.chunk cuts
        length = -(-rows // count)
        skipped = min(index * length, rows)
        first_row, rows = first_row + skipped, min(length, rows - skipped)
    return first_row * math.prod(shape[1:])


def local_row(row: Row, settings: Settings) -> Row | None:
    """The row of this rank's shards, if all of a DTensor's tensors are sharded alike."""
    rule, param, stored = settings.rule, row.weight, row.state or {}
    if rule.partial or rule.reduces or (settings.program and settings.program.knows_size and not param.is_cpu):
        return None  # on torch's path a program would take the shard's size for the weight's
    # It runs for every DTensor in every step, so it asks each tensor as little as it can.
    shard, grad, state, whole_size = shard_of(param), shard_like(row.grad, param), dict(stored), None
    narrow = shard.itemsize < _FLOAT32_SIZE
    for key in rule.slot_names:
        state[key] = held = shard_like(state.get(key), param)
        if held is None:
            return None
        narrow |= held.itemsize < _FLOAT32_SIZE
    if grad is None or is_partial(param) or (COMPENSATION in stored and mismatch(param, [stored[COMPENSATION]])):
        return None
    if len(stored) > len(rule.keys):  # a format has added keys of its own
        state = formats.shards(stored, settings)
    if settings.options.state_dtype is not None:
        chosen = formats.chosen(settings)
        whole_size = chosen.smallest * chosen.takes(param)
    first = _first_index(sharding_of(param)) if narrow else 0  # only noise needs it
    return Row(row.position, shard, grad, state, first, 0, None, whole_size)
