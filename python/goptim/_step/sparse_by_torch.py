"""Steps the sparse gradients that no kernel takes, with torch's operators."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from .._runtime.torch_private import sparse_parts
from .._state.settings import TorchBatch
from . import sparse
from .route import Work


def check_indices(grad: Tensor) -> None:
    """Torch checks no index of a sparse tensor, and would write outside the weight."""
    indices, _ = sparse_parts(grad)
    if grad.is_meta or indices.numel() == 0:
        return
    lowest, highest = torch.stack(torch.aminmax(indices, dim=1)).tolist()
    for dim, (low, high, size) in enumerate(zip(lowest, highest, grad.shape, strict=False)):
        if low >= 0 and high < size:
            continue
        index = low if low < 0 else high
        if dim == 0:
            raise RuntimeError(f"the gradient names row {index}, but the weight has {size} rows")
        raise RuntimeError(f"the gradient names index {index} of dimension {dim}, but that has size {size}")


def step(work: Work, grad_scale: float, step_dense: Callable[[Work, float], None]) -> None:
    if not sparse.is_torchs_own(work.settings):
        _step_rows(work, grad_scale, step_dense)
    elif all(work.state[key].is_sparse for key in work.settings.rule.slot_names):
        _step_whole(work, grad_scale)
    else:  # dense momentum, which torch cannot add to a sparse gradient
        step_dense(dataclasses.replace(work, grad=sparse.summed(work.grad).to_dense()), grad_scale)


def _step_whole(work: Work, grad_scale: float) -> None:
    settings = work.settings
    grad = work.grad if grad_scale == 1 else sparse.summed(work.grad) * grad_scale
    state = {key: [work.state[key]] for key in settings.rule.keys}
    batch = TorchBatch(settings.group, [work.param], [grad.to(work.param.dtype)], state, work.fresh, False, False, {})
    settings.family._torch_step(batch)


def _step_rows(work: Work, grad_scale: float, step_dense: Callable[[Work, float], None]) -> None:
    """Copies out the rows that the gradient names, steps them as a dense weight, and puts them back."""
    grad = sparse.summed(work.grad)
    indices = grad.indices()
    # With a leading dimension of 1, a gradient that has no sparse dimension needs no case of its own.
    where = (indices.new_zeros(indices.shape[1]), *indices)
    slots = {key: work.state[key].unsqueeze(0) for key in work.settings.rule.slot_names}
    weight = work.param.unsqueeze(0)
    state = work.state | {key: slot[where] for key, slot in slots.items()}
    rows = dataclasses.replace(work, param=weight[where], grad=grad.values(), state=state)

    step_dense(rows, grad_scale)

    weight[where] = rows.param
    for key, slot in slots.items():
        slot[where] = state[key]
