"""Steps what the kernels cannot take, with torch's operators."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from .._runtime.library import ODD, Refusal
from .._runtime.rules import COUNTER, Slot
from .._runtime.tensors import PLAIN_TYPES, as_real, is_dtensor, is_expanded, local, materialised, outgrows_storage
from .._runtime.torch_private import capturable_devices, foreach, increment_versions
from .._state.floats import rounded
from .._state.options import unscaling_factor
from .._state.settings import TorchBatch
from . import noise, shards, sparse_by_torch
from .route import Work
from .scaler import Scaler, unscale
from .stepper import Call, Stepper
from .widened import Column, round_

# A count at which every bias correction is exactly 1.
_ENDLESS_STEPS = 2.0**62
_CHUNK_ELEMENTS = 1 << 25


class TorchPath(Stepper):
    def _take(self, work: Work) -> None:
        work.alike = is_alike(work)
        self._works.append(work)

    def check(self, call: Call) -> Refusal | None:
        for work in {(id(work.settings), work.kind or work.param.device): work for work in self._works}.values():
            if work.settings.group.get("capturable") and work.param.device.type not in (able := capturable_devices()):
                words = f"If capturable=True, params and state_steps must be on supported devices: {able}."
                return Refusal(words, error=AssertionError)  # torch's own error
        for work in self._works:
            if work.kind == ODD and (reason := _fault(work)):
                return Refusal(reason, work.position)
        return None

    def attempt(self, call: Call) -> None:
        """A rule that could not be recorded is anyone's code, and may raise after any number of parameters."""
        works = [work for work in self._works if work.settings.unrecorded()]
        if not works:
            return
        self._works = [work for work in self._works if not work.settings.unrecorded()]
        held = (work.state.get(key) for work in works for key, _ in work.settings.fields())
        tensors = [work.param for work in works] + [tensor for tensor in held if tensor is not None]
        backups = [tensor.detach().clone() for tensor in tensors]
        try:
            step(works, call)
        except BaseException:
            for tensor, backup in zip(tensors, backups, strict=True):
                tensor.detach().copy_(backup)
            raise

    def write(self, call: Call) -> None:
        step(self._works, call)


def _fault(work: Work) -> str | None:
    """What would stop torch halfway through a batch."""
    param = work.param
    if work.settings.group.get("differentiable") and COUNTER in work.state and work.state[COUNTER].requires_grad:
        return "`requires_grad` is not supported for `step` in differentiable mode"
    if not (param.is_floating_point() or param.is_complex()):
        return f"the weight is {param.dtype}, but must be floating-point or complex"
    shapes = {slot.name: slot.shape(param.shape) for slot in work.settings.rule.slots if slot.reduced}
    for name, tensor in (work.written() | {"the gradient": work.grad}).items():
        pairs = (2,) if param.is_complex() and not tensor.is_complex() else ()
        if tensor.shape != (*shapes.get(name, param.shape), *pairs):
            return f"{name} has shape {list(tensor.shape)}, but the weight has shape {list(param.shape)}"
        if tensor.device != param.device:
            return f"{name} is on {tensor.device}, but the weight is on {param.device}"
        if is_dtensor(tensor) != is_dtensor(param):
            return f"only one of {name} and the weight is a DTensor"
        if tensor.is_sparse:
            if reason := sparse_by_torch.bad_index(tensor):
                return reason
        elif is_expanded(tensor) and tensor is not work.grad and tensor.numel():
            return f"{name} is expanded: more than one of its elements refers to a single memory location"
        elif outgrows_storage(local(tensor)):
            return f"{name} reaches past the end of its storage: was the storage freed or resized?"
    return None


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
    dense = _telling_strides(torch.empty_like(param, device="meta"))
    return all(_telling_strides(tensor) == dense for tensor in tensors)


def _telling_strides(tensor: Tensor) -> list[int]:
    """Autograd gives a dimension of size 1 any stride."""
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size != 1]


def step(works: Sequence[Work], call: Call) -> None:
    """With a scaler, every work is fused."""
    scaler = call.scaler
    if scaler is not None and not all(work.alike for work in works):
        if not float(scaler.found_inf):
            step(works, Call(call.grad_scale * unscaling_factor(scaler.grad_scale), call.seed))
            unscale([work.param for work in works], scaler.grad_scale)
        return
    for batch in _batches(works):
        first, rule = batch[0], batch[0].settings.rule
        with torch.set_grad_enabled(bool(first.settings.group.get("differentiable"))):
            _step_batch(batch, call)
        if not rule.counter and COUNTER in dict(first.settings.fields()):  # it is ours, and counts for the noise
            for work in batch:
                if COUNTER in work.state:
                    work.state[COUNTER].add_(1)


def _step_batch(batch: list[Work], call: Call) -> None:
    first = batch[0]
    if first.grad.is_sparse:
        for work in batch:
            sparse_by_torch.step(work, call, _step_widened)
    elif not first.settings.rule.element_wise and any(is_dtensor(work.param) for work in batch):
        for work in batch:
            _step_gathered(work, call)
    elif _is_direct(first, call.grad_scale):
        columns = {key: [work.state[key] for work in batch] for key in first.settings.rule.keys}
        _call_torch(first, [work.param for work in batch], [work.grad for work in batch], columns, call.scaler)
    elif first.alike:
        for chunk in _chunks(batch):
            _step_widened_together(chunk, call)
    else:
        for work in batch:
            _step_widened(work, call)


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
    return work.fresh, work.exact, param.device, param.dtype, *grad_kind, work.alike or _is_conjugated(work), *dtypes


def _is_conjugated(work: Work) -> bool:
    return any(tensor.is_conj() for tensor in (work.grad, *work.written().values()))


def _is_direct(work: Work, grad_scale: float) -> bool:
    """Whether torch takes the tensors as they are."""
    dtype, fused = work.param.dtype, _is_fused(work)
    # Torch's fused kernels compute in float32, as ours do. In float16 they would flush small second moments to zero.
    wide_enough = dtype.to_real() in (torch.float32, torch.float64) or (fused and dtype == torch.bfloat16)
    return (
        wide_enough
        and not work.is_noisy()
        and grad_scale == 1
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


def _step_widened_together(works: list[Work], call: Call) -> None:
    first, settings, scaler = works[0], works[0].settings, call.scaler
    columns = {key: [work.state[key] for work in works] for key in settings.rule.keys}
    params, stored_grads = [work.param for work in works], [work.grad for work in works]
    elementwise = [params, *(columns[key] for key in settings.rule.slot_names)]
    dtype, noisy = _arithmetic(column[0] for column in elementwise), first.is_noisy()
    like = None if noisy else next((one for one in (*elementwise, stored_grads) if one[0].dtype == dtype), None)
    weights, grads = Column(params, dtype, like), Column(stored_grads, dtype, like)
    words = grads.noise_words([noise.key(work, call.seed) for work in works]) if noisy else None
    slots = {slot: Column(columns[slot.name], dtype, None) for slot in settings.rule.slots}
    state = columns | {slot.name: column.wide for slot, column in slots.items()}
    scaled = grads.wide if call.grad_scale == 1 else list(foreach.mul(grads.wide, call.grad_scale))

    _call_torch(first, weights.wide, scaled, state, scaler)

    if scaler is not None and scaler.grad_scale is not None:
        grads.write_back()  # the fused kernel has unscaled them
    weights.write_back(None, words)
    for slot, column in slots.items():
        column.write_back(slot, words)


def _arithmetic(written: Iterable[Tensor]) -> torch.dtype:
    return torch.float64 if any(tensor.dtype == torch.float64 for tensor in written) else torch.float32


def _step_gathered(work: Work, call: Call) -> None:
    """Every rank steps the whole weight. On shards, torch's code for these rules can fail after its first write."""
    slots = {key: shards.gathered(work.state[key]) for key in work.settings.rule.slot_names}
    param, grad = shards.gathered(work.param), shards.gathered(work.grad)
    _step_widened(dataclasses.replace(work, param=param, grad=grad, state=work.state | slots), call)
    shards.keep_share(work.param, param)
    for key, whole in slots.items():
        shards.keep_share(work.state[key], whole)


def _step_widened(work: Work, call: Call) -> None:
    settings = work.settings
    param = work.param.resolve_conj()
    stored_weight = as_real(param)
    stored = {slot: as_real(work.state[slot.name]) for slot in settings.rule.slots}
    dtype = _arithmetic((stored_weight, *stored.values()))

    def widen(tensor: Tensor) -> Tensor:
        # A fused kernel takes only tensors of one layout.
        return tensor.to(dtype).contiguous() if _is_fused(work) else tensor.to(dtype)

    weight = widen(stored_weight)
    grad = widen(as_real(materialised(work.grad))) * call.grad_scale
    key = noise.key(work, call.seed) if work.is_noisy() else None
    state = work.state | {slot.name: widen(tensor) for slot, tensor in stored.items()}

    _call_torch(work, [weight], [grad], {key: [state[key]] for key in settings.rule.keys}, None)

    if weight is not stored_weight:
        _write_back(stored_weight, weight, None, grad, key)
    if work.param.is_conj():
        work.param.copy_(param)
    for slot, target in stored.items():
        if state[slot.name] is not target:
            _write_back(target, state[slot.name], slot, grad, key)


def _write_back(target: Tensor, values: Tensor, slot: Slot | None, grad: Tensor, key: int | None) -> None:
    if key is None:
        target.copy_(values if slot is None else rounded(values, target.dtype, slot))
        return
    shard = local(values)
    # Ranks that hold the same elements must draw alike, so a gradient that is cut otherwise has no say.
    source = local(grad) if grad.shape == values.shape and not shards.mismatch(values, [grad]) else shard.new_zeros(())
    words = noise.hashed(source.expand(shard.shape).reshape(-1), [shard.numel()], [key + shards.first_index(target)])
    flat = shard.reshape(-1)
    round_(flat, target.dtype, slot, words)
    local(target).copy_(flat.view(shard.shape))
    if is_dtensor(target):
        increment_versions([target])


def _call_torch(
    first: Work, params: list[Tensor], grads: list[Tensor], state: dict[str, list[Tensor]], scaler: Scaler | None
) -> None:
    group = first.settings.group
    # On the CPU, torch's per-tensor loop is the reference.
    batched, fused = (False, False) if first.param.is_cpu else (group.get("foreach"), group.get("fused"))
    if first.param.is_complex() and not params[0].is_complex() and not first.settings.family.complex_as_reals:
        params = list(map(torch.view_as_complex, params))
        grads = [torch.view_as_complex(grad.contiguous()) for grad in grads]
        state = state | {key: list(map(torch.view_as_complex, state[key])) for key in first.settings.rule.slot_names}
    counters = None if first.settings.options.bias_correction else state[COUNTER]
    if counters:
        state = state | {COUNTER: list(counters[0].new_full([len(params)], _ENDLESS_STEPS, dtype=torch.float32))}
    scaling = {} if scaler is None else scaler._asdict()
    batch = TorchBatch(group, params, grads, state, first.fresh, batched, fused and _is_fused(first), scaling)
    first.settings.family.torch_step(batch)
    if counters:
        taken = 1 if scaler is None else [1 - scaler.found_inf.to(first.param.device).reshape(())] * len(params)
        foreach.add_(counters, taken)
