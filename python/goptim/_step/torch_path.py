"""Steps what the kernels cannot take, with torch's operators."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from .._runtime import library
from .._runtime.library import Row
from .._runtime.rules import COUNTER
from .._runtime.tensors import (
    PLAIN_TYPES,
    as_real,
    is_dtensor,
    is_expanded,
    local,
    materialised,
    outgrows_storage,
)
from .._runtime.torch_private import capturable_devices, foreach, has_storage
from .._state import formats
from .._state.floats import rounded
from .._state.settings import Settings, TorchBatch, unscaling_factor
from . import shards, sparse_by_torch
from .route import Work
from .scaler import Scaler, unscale
from .widened import Column

# A count at which every bias correction is exactly 1.
_ENDLESS_STEPS = 2.0**62
_CHUNK_ELEMENTS = 1 << 25


def check(work: Work) -> None:
    """Finds beforehand what would stop torch halfway through a batch."""
    group = work.settings.group
    if group.get("differentiable") and COUNTER in work.state and work.state[COUNTER].requires_grad:
        raise RuntimeError("`requires_grad` is not supported for `step` in differentiable mode")
    if group.get("capturable"):
        devices = capturable_devices()
        if work.param.device.type not in devices:  # torch's own error
            raise AssertionError(f"If capturable=True, params and state_steps must be on supported devices: {devices}.")
    if not (work.param.is_floating_point() or work.param.is_complex()):
        raise RuntimeError(f"the weight is {work.param.dtype}, but must be floating-point or complex")
    shapes = {slot.name: slot.shape(work.param.shape) for slot in work.settings.rule.slots if slot.reduced}
    for name, tensor in (work.written() | {"the gradient": work.grad}).items():
        pairs = (2,) if work.param.is_complex() and not tensor.is_complex() else ()
        if tensor.shape != (*shapes.get(name, work.param.shape), *pairs):
            raise RuntimeError(
                f"{name} has shape {list(tensor.shape)}, but the weight has shape {list(work.param.shape)}"
            )
        if tensor.device != work.param.device:
            raise RuntimeError(f"{name} is on {tensor.device}, but the weight is on {work.param.device}")
        if is_dtensor(tensor) != is_dtensor(work.param):
            raise RuntimeError(f"only one of {name} and the weight is a DTensor")
        if tensor.is_sparse:
            sparse_by_torch.check_indices(tensor)
            continue
        if is_expanded(tensor) and tensor is not work.grad and tensor.numel():
            raise RuntimeError(f"{name} is expanded: more than one of its elements refers to a single memory location")
        if outgrows_storage(local(tensor)):
            raise RuntimeError(f"{name} reaches past the end of its storage: was the storage freed or resized?")


def ready(rows: list[Row], settings: Settings) -> list[Work] | None:
    """The works of an accelerator's rows, if all of them would pass `check` as they stand, and are alike."""
    rule, group = settings.rule, settings.group
    if not rule.element_wise or settings.rounding != "nearest" or group.get("differentiable"):
        return None
    if not has_storage(rows[0][1]):  # as on XLA
        return None
    scalars = tuple(key for key in rule.keys if key not in rule.slot_names)
    beside_weight = bool(group.get("capturable") or group.get("fused"))
    kinds = library.kinds(rows, rule.slot_names, scalars, beside_weight=beside_weight)
    examples = dict(zip(kinds, rows, strict=True))
    if 0 in examples or not all(_needs_no_conversion(row, settings) for row in examples.values()):
        return None
    pairs = zip(rows, kinds, strict=True)
    return [Work(row[0], row[1], row[2], row[3] or {}, settings, False, True, 0, kind) for row, kind in pairs]


def _needs_no_conversion(row: Row, settings: Settings) -> bool:
    param, state = row[1], row[3] or {}
    if settings.group.get("capturable") and param.device.type not in capturable_devices():
        return False
    if settings.state_dtype is None:
        return True
    slots = settings.rule.slots
    wanted = [formats.wanted(slot, param, settings).dtype for slot in slots]
    return settings.state_dtype != torch.int8 and wanted == [state[slot.name].dtype for slot in slots]


def is_alike(work: Work) -> bool:
    """Whether the work's tensors are real, dense and in one order, on an accelerator that may batch them."""
    param, group = work.param, work.settings.group
    batches = type(param) in PLAIN_TYPES or group.get("foreach") or group.get("fused")
    if work.grad.is_sparse or work.settings.rule.reduces:
        return False
    if not batches or param.is_cpu or is_dtensor(param) or param.is_complex() or group.get("differentiable"):
        return False
    tensors = (work.grad, *work.written().values())
    if all(tensor.is_contiguous() for tensor in tensors):
        return True
    dense = torch.empty_like(param, device="meta").stride()
    return all(tensor.stride() == dense for tensor in tensors)


def step(works: Sequence[Work], grad_scale: float, scaler: Scaler | None = None) -> None:
    """With a `scaler`, every work is fused."""
    if scaler is not None and not all(work.alike for work in works):
        if not float(scaler.found_inf):
            _step_batches(works, grad_scale * unscaling_factor(scaler.grad_scale), None)
            unscale([work.param for work in works], scaler.grad_scale)
    else:
        _step_batches(works, grad_scale, scaler)


def _step_batches(works: Sequence[Work], grad_scale: float, scaler: Scaler | None) -> None:
    for batch in _batches(works):
        first = batch[0]
        if first.grad.is_sparse:
            for work in batch:
                sparse_by_torch.step(work, grad_scale, _step_widened)
        elif not first.settings.rule.element_wise and any(is_dtensor(work.param) for work in batch):
            for work in batch:
                _step_gathered(work, grad_scale)
        elif _is_direct(first, grad_scale):
            columns = {key: [work.state[key] for work in batch] for key in first.settings.rule.keys}
            _call_torch(first, [work.param for work in batch], [work.grad for work in batch], columns, scaler)
        elif first.alike:
            for chunk in _chunks(batch):
                _step_widened_together(chunk, grad_scale, scaler)
        else:
            for work in batch:
                _step_widened(work, grad_scale)


def _batches(works: Sequence[Work]) -> Iterator[list[Work]]:
    """Works that agree in all that decides how they step. Those that are not alike also keep their order."""
    for (_, alike), run in itertools.groupby(works, lambda work: (id(work.settings), work.alike)):
        if not alike:
            yield from (list(batch) for _, batch in itertools.groupby(run, _kind))
            continue
        by_kind: defaultdict[object, list[Work]] = defaultdict(list)
        for work in run:
            by_kind[work.kind or _kind(work)].append(work)
        yield from by_kind.values()


def _kind(work: Work) -> tuple[object, ...]:
    param, state = work.param, work.state
    dtypes = [state[key].dtype for key in work.settings.rule.slot_names]
    grad_kind = work.grad.dtype, work.grad.layout
    return work.fresh, param.device, param.dtype, *grad_kind, work.alike or _is_conjugated(work), *dtypes


def _is_conjugated(work: Work) -> bool:
    return any(tensor.is_conj() for tensor in (work.grad, *work.written().values()))


def _is_direct(work: Work, grad_scale: float) -> bool:
    """Whether torch takes the tensors as they are."""
    dtype, fused = work.param.dtype, _is_fused(work)
    # Torch's fused kernels compute in float32, as ours do. In float16 they would flush small second moments to zero.
    exact = dtype.to_real() in (torch.float32, torch.float64) or (fused and dtype == torch.bfloat16)
    return (
        exact
        and grad_scale == 1
        and work.settings.bias_correction
        and (work.alike or not fused or is_dtensor(work.param))
        and all(tensor.dtype == dtype for tensor in (work.grad, *work.written().values()))
        and not _is_conjugated(work)
    )


def _is_fused(work: Work) -> bool:
    # Torch's fused CPU kernel misreads strided tensors, and on mps the counters stay on the CPU for Metal.
    return bool(work.settings.group.get("fused")) and not (work.param.is_cpu or work.param.is_mps)


def _chunks(batch: list[Work]) -> Iterator[list[Work]]:
    """Bounds the temporaries. A weight that is listed twice starts a new chunk, so that both of its steps count."""
    chunk: dict[int, Work] = {}
    elements = 0
    for work in batch:
        param = work.param
        identity = (type(param) in PLAIN_TYPES and param.data_ptr()) or id(param)
        if chunk and (elements + param.numel() > _CHUNK_ELEMENTS or identity in chunk):
            yield list(chunk.values())
            chunk, elements = {}, 0
        chunk[identity] = work
        elements += param.numel()
    yield list(chunk.values())


def _step_widened_together(works: list[Work], grad_scale: float, scaler: Scaler | None) -> None:
    first, settings = works[0], works[0].settings
    columns = {key: [work.state[key] for work in works] for key in settings.rule.keys}
    params, stored_grads = [work.param for work in works], [work.grad for work in works]
    elementwise = [params, *(columns[key] for key in settings.rule.slot_names)]
    dtype = _arithmetic(column[0] for column in elementwise)
    like = next((column for column in (*elementwise, stored_grads) if column[0].dtype == dtype), None)
    weights, grads = Column(params, dtype, like), Column(stored_grads, dtype, like)
    slots = {slot: Column(columns[slot.name], dtype, None) for slot in settings.rule.slots}
    state = columns | {slot.name: column.wide for slot, column in slots.items()}
    scaled = grads.wide if grad_scale == 1 else list(foreach.mul(grads.wide, grad_scale))
    if not settings.bias_correction:
        state[COUNTER] = list(_endless_counters(columns[COUNTER][0], len(works)).unbind())

    _call_torch(first, weights.wide, scaled, state, scaler)

    if not settings.bias_correction:
        taken = 1 if scaler is None else [1 - scaler.found_inf.to(first.param.device).reshape(())] * len(works)
        foreach.add_(columns[COUNTER], taken)
    if scaler is not None and scaler.grad_scale is not None:
        grads.write_back()  # the fused kernel has unscaled them
    weights.write_back()
    for slot, column in slots.items():
        column.write_back(slot)


def _arithmetic(written: Iterable[Tensor]) -> torch.dtype:
    return torch.float64 if any(tensor.dtype == torch.float64 for tensor in written) else torch.float32


def _endless_counters(counter: Tensor, *shape: int) -> Tensor:
    return counter.new_full(shape, _ENDLESS_STEPS, dtype=torch.float32)


def _step_gathered(work: Work, grad_scale: float) -> None:
    """Every rank steps the whole weight. On shards, torch's code for these rules can fail after its first write."""
    slots = {key: shards.gathered(work.state[key]) for key in work.settings.rule.slot_names}
    param, grad = shards.gathered(work.param), shards.gathered(work.grad)
    _step_widened(dataclasses.replace(work, param=param, grad=grad, state=work.state | slots), grad_scale)
    shards.keep_share(work.param, param)
    for key, whole in slots.items():
        shards.keep_share(work.state[key], whole)


def _step_widened(work: Work, grad_scale: float) -> None:
    settings = work.settings
    param = work.param.resolve_conj()
    stored_weight = as_real(param)
    stored = {slot: as_real(work.state[slot.name]) for slot in settings.rule.slots}
    dtype = _arithmetic((stored_weight, *stored.values()))

    def widen(tensor: Tensor) -> Tensor:
        # A fused kernel takes only tensors of one layout.
        return tensor.to(dtype).contiguous() if _is_fused(work) else tensor.to(dtype)

    weight = widen(stored_weight)
    grad = widen(as_real(materialised(work.grad))) * grad_scale
    state = work.state | {slot.name: widen(tensor) for slot, tensor in stored.items()}
    if not settings.bias_correction:
        state[COUNTER] = _endless_counters(work.state[COUNTER])

    _call_torch(work, [weight], [grad], {key: [state[key]] for key in settings.rule.keys}, None)

    if not settings.bias_correction:
        work.state[COUNTER].add_(1)
    if weight is not stored_weight:
        stored_weight.copy_(weight)
    if work.param.is_conj():
        work.param.copy_(param)
    for slot, target in stored.items():
        if state[slot.name] is not target:
            target.copy_(rounded(state[slot.name], target.dtype, slot))


def _call_torch(
    first: Work, params: list[Tensor], grads: list[Tensor], state: dict[str, list[Tensor]], scaler: Scaler | None
) -> None:
    group = first.settings.group
    # On the CPU, torch's per-tensor loop is the reference.
    batched, fused = (False, False) if first.param.is_cpu else (group.get("foreach"), group.get("fused"))
    if first.param.is_complex() and not params[0].is_complex() and not first.settings.family._complex_as_reals:
        params = list(map(torch.view_as_complex, params))
        grads = [torch.view_as_complex(grad.contiguous()) for grad in grads]
        state = state | {key: list(map(torch.view_as_complex, state[key])) for key in first.settings.rule.slot_names}
    scaling = {} if scaler is None else scaler._asdict()
    batch = TorchBatch(group, params, grads, state, first.fresh, batched, fused and _is_fused(first), scaling)
    first.settings.family._torch_step(batch)
