"""A training run whose bits depend on nothing but the optimizer."""

import hashlib

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor, init_device_mesh

import goptim

BEFORE_SAVING, AFTER_SAVING = range(1, 4), range(4, 7)


def _values(param, salt, scale):
    """Integers times a power of two, which every dtype holds exactly."""
    count = param.numel() * (2 if param.is_complex() else 1)
    index = torch.arange(count) + 131 * salt
    values = ((index * index * 31 + index * 17) % 251 - 125).double() * scale
    if param.is_complex():
        values = torch.view_as_complex(values.view(-1, 2))
    values = values.view(param.shape).to(param.dtype)
    if isinstance(param, DTensor):
        return distribute_tensor(values, param.device_mesh, param.placements, src_data_rank=None)
    return values


class Weights(torch.nn.Module):
    def __init__(self, mode):
        super().__init__()
        for index, shape in enumerate(mode.shapes):
            self.register_parameter(f"weight{index}", torch.nn.Parameter(torch.zeros(shape, dtype=mode.dtype)))


def build(mode, sharded=False, **keywords):
    """A model of zeros and its optimizer. The mode's options win over the keywords."""
    model = Weights(mode)
    if sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    *params, last = model.parameters()
    groups = [{"params": params}, {"params": [last]} | mode.overrides]
    if mode.rule == "Lion":  # its decay is relative to the constructor's rate
        keywords |= mode.hyperparameters
    optimizer = getattr(goptim, mode.rule)(groups, **keywords | mode.options)
    if hasattr(optimizer, "train"):
        optimizer.train()
    return model, optimizer


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


@torch.no_grad()
def start(mode, sharded=False, **keywords):
    """A model and its optimizer, at the point where they are saved."""
    model, optimizer = build(mode, sharded, **mode.hyperparameters, **keywords)
    for position, param in enumerate(model.parameters()):
        param.copy_(_values(param, position, 2**-7))
    train(mode, optimizer, BEFORE_SAVING)
    return model, optimizer


def train(mode, optimizer, steps):
    for step in steps:
        for position, param in enumerate(params_of(optimizer)):
            grad = _values(param, 10 * step + position, 2.0 ** -(5 + step % 3))
            if mode.sparse:
                grad[1 + step % 3 :: 3] = 0
            param.grad = grad.to_sparse(1) if mode.sparse else grad
        optimizer.step()
    optimizer.zero_grad()


def local(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def digest(optimizer, leave_out=()):
    """Covers the name, dtype, shape and bits of every weight and all state that this rank holds."""
    hashed = hashlib.sha256()
    for param in params_of(optimizer):
        for key, value in [("weight", param), *sorted(optimizer.state.get(param, {}).items())]:
            if key in leave_out:
                continue
            if not isinstance(value, torch.Tensor):
                hashed.update(f"{key} {value!r}".encode())
                continue
            held = local(value)
            hashed.update(f"{key} {held.dtype} {tuple(held.shape)}".encode())
            if held.numel():
                hashed.update(bytes(held.flatten().contiguous().view(torch.uint8).tolist()))
    return hashed.hexdigest()[:16]


def resumed_digest(mode, optimizer):
    """Muon's weights and their compensation come from torch's matrix products, whose bits depend on the machine."""
    return digest(optimizer, leave_out=("weight", "compensation") if mode.rule == "Muon" else ())


def distributed_state(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def load_distributed(mode, model, optimizer, folder):
    if mode.rule == "SparseAdam":  # torch would make its state with a dense gradient, which it refuses
        train(mode, optimizer, [0])
    state = distributed_state(model, optimizer)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
