"""Steps the sparse gradients that no kernel takes, with torch's operators."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from .._runtime.torch_private import sparse_parts
from .._state.settings import TorchBatch
from . import sparse
from .route import Work
from .stepper import Call


def bad_index(grad: Tensor) -> str | None:
    """Torch checks no index of a sparse tensor, and would write outside the weight."""
    indices, _ = sparse_parts(grad)
    if grad.is_meta or indices.numel() == 0:
        return None
    lowest, highest = torch.stack(torch.aminmax(indices, dim=1)).tolist()
    for dim, (low, high, size) in enumerate(zip(lowest, highest, grad.shape, strict=False)):
        if low >= 0 and high < size:
            continue
        index = low if low < 0 else high
        if dim == 0:
            return f"the gradient names row {index}, but the weight has {size} rows"
        return f"the gradient names index {index} of dimension {dim}, but that has size {size}"
    return None


def step(work: Work, call: Call, step_dense: Callable[[Work, Call], None]) -> None:
    if not sparse.is_torchs_own(work.settings):
        _step_rows(work, call, step_dense)
    elif not all(work.state[key].is_sparse for key in work.settings.rule.slot_names):
        # Dense momentum, which torch cannot add to a sparse gradient.
        step_dense(dataclasses.replace(work, grad=sparse.summed(work.grad).to_dense()), call)
    elif work.is_noisy() and not work.grad.is_meta:
        _step_rows(work, call, step_dense)
    else:
        _step_whole(work, call.grad_scale)


def _step_whole(work: Work, grad_scale: float) -> None:
    settings = work.settings
    grad = work.grad if grad_scale == 1 else sparse.summed(work.grad) * grad_scale
    state = {key: [work.state[key]] for key in settings.rule.keys}
    batch = TorchBatch(settings.group, [work.param], [grad.to(work.param.dtype)], state, work.fresh, False, False, {})
    settings.family.torch_step(batch)


def _step_rows(work: Work, call: Call, step_dense: Callable[[Work, Call], None]) -> None:
    """Copies out the rows that the gradient or a sparse momentum names, steps them densely, and puts them back."""
    grad = sparse.summed(work.grad)
    slots = {key: work.state[key] for key in work.settings.rule.slot_names}
    for slot in slots.values():
        grad = _with_rows_of(slot, grad) if slot.is_sparse else grad
    indices = grad.indices()
    # With a leading dimension of 1, a gradient that has no sparse dimension needs no case of its own.
    where = (indices.new_zeros(indices.shape[1]), *indices)
    state = work.state | {
        key: _with_rows_of(grad, slot).values().to(slot.dtype) if slot.is_sparse else slot.unsqueeze(0)[where]
        for key, slot in slots.items()
    }
    rows = dataclasses.replace(work, param=work.param.unsqueeze(0)[where], grad=grad.values(), state=state)

    step_dense(rows, call)

    work.param.unsqueeze(0)[where] = rows.param
    for key, slot in slots.items():
        if slot.is_sparse:
            slot.copy_(torch.sparse_coo_tensor(indices, state[key], slot.shape, check_invariants=False))
        else:
            slot.unsqueeze(0)[where] = state[key]


def _with_rows_of(other: Tensor, tensor: Tensor) -> Tensor:
    """The tensor, summed, with zeros in the rows that only the other names."""
    tensor, other = sparse.summed(tensor), other.coalesce()
    zeros = torch.zeros_like(other.values(), dtype=tensor.dtype)
    return (tensor + torch.sparse_coo_tensor(other.indices(), zeros, other.shape, check_invariants=False)).coalesce()
