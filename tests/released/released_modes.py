"""The modes that version 0.1 saved state in, and a training run whose bits depend on nothing but the optimizer."""

import hashlib
import math
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import bfloat16, complex64, complex128, float16, float32, float64, int8
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor, init_device_mesh

import goptim

ARCHIVE = Path(__file__).with_name("saved.tar.xz")
DIGESTS = Path(__file__).with_name("saved.json")
BEFORE_SAVING, AFTER_SAVING = range(1, 4), range(4, 7)

HYPERPARAMETERS = dict(lr=0.01, betas=(0.8, 0.95), eps=1e-6, weight_decay=0.1)
SHAPES = ((5, 9), (1,), (37,))
QUANTISED_SHAPES = ((5, 9), (1,), (33, 125))  # the last is large enough for int8, and ends in a partial block


@dataclass(frozen=True)
class Mode:
    rule: str
    dtype: torch.dtype = float32
    options: dict = field(default_factory=dict)
    overrides: dict = field(default_factory=dict)  # of the second group, which holds the last parameter

    @property
    def quantised(self):
        return int8 in (self.options.get("state_dtype"), self.overrides.get("state_dtype"))

    @property
    def roundings(self):
        return {self.options.get("rounding", "nearest"), self.overrides.get("rounding", "nearest")}


def _mode(rule, dtype=float32, overrides=(), **options):
    return Mode(rule, dtype, options, dict(overrides))


def _name(mode):
    words = [mode.rule, mode.dtype, *(f"{key}={value}" for key, value in mode.options.items())]
    words += [f"group.{key}={value}" for key, value in mode.overrides.items()]
    return "-".join(map(str, words)).replace("torch.", "")


def _every_mode():
    for rule, options in (("AdamW", {}), ("Adam", {}), ("AdamW", {"amsgrad": True}), ("Adamax", {}), ("CPUAdam", {})):
        for dtype in (float32, float64, bfloat16, float16, complex64):
            yield _mode(rule, dtype, **options)
        yield _mode(rule, **options, max_grad_norm=0.5)
        yield _mode(rule, **options, bias_correction=False)
        yield _mode(rule, **options, state_dtype=int8)
        yield _mode(rule, bfloat16, **options, rounding="stochastic", state_dtype=bfloat16, seed=7)
        yield _mode(rule, float16, **options, rounding="compensated")
    for state_dtype in (float32, float64, bfloat16, float16):
        yield _mode("AdamW", state_dtype=state_dtype)
    for dtype in (bfloat16, float16):
        for state_dtype in (None, bfloat16, float16, int8):
            for rounding in ("nearest", "stochastic", "compensated"):
                yield _mode("AdamW", dtype, rounding=rounding, state_dtype=state_dtype)
    yield _mode("AdamW", complex128)
    yield _mode("AdamW", complex64, state_dtype=bfloat16, rounding="stochastic")
    yield _mode("AdamW", complex64, state_dtype=int8)
    yield _mode("AdamW", float64, state_dtype=float32)
    yield _mode("AdamW", state_dtype=bfloat16, rounding="stochastic", seed=-1)
    yield _mode("AdamW", bfloat16, state_dtype=int8, rounding="stochastic", seed=2**63 + 5, max_grad_norm=0.5)
    yield _mode("AdamW", max_grad_norm=math.inf)
    yield _mode("AdamW", fused=True, maximize=True)
    yield _mode("Adam", decoupled_weight_decay=True)
    yield _mode("Adam", bfloat16, amsgrad=True, rounding="compensated", state_dtype=bfloat16)
    yield _mode("Adamax", maximize=True, foreach=True)
    yield _mode("CPUAdam", adamw_mode=False)
    yield _mode("CPUAdam", bfloat16, fp32_optimizer_states=False)
    yield _mode("AdamW", overrides=dict(weight_decay=0.0, amsgrad=True, bias_correction=False))
    yield _mode("AdamW", overrides=dict(state_dtype=int8))
    yield _mode("AdamW", bfloat16, overrides=dict(rounding="compensated"))
    yield _mode("Adamax", bfloat16, overrides=dict(rounding="stochastic", state_dtype=bfloat16), seed=3)


MODES = {_name(mode): mode for mode in _every_mode()}
SHARDED_MODES = {name: mode for name, mode in MODES.items() if not mode.quantised and not mode.dtype.is_complex}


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
        for index, shape in enumerate(QUANTISED_SHAPES if mode.quantised else SHAPES):
            self.register_parameter(f"weight{index}", torch.nn.Parameter(torch.zeros(shape, dtype=mode.dtype)))


def build(mode, sharded=False, **hyperparameters):
    """A model of zeros and its optimizer."""
    model = Weights(mode)
    if sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    *params, last = model.parameters()
    groups = [{"params": params}, {"params": [last]} | mode.overrides]
    return model, getattr(goptim, mode.rule)(groups, **hyperparameters, **mode.options)


def _params(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


@torch.no_grad()
def start(mode, sharded=False):
    """A model and its optimizer, at the point where they are saved."""
    model, optimizer = build(mode, sharded, **HYPERPARAMETERS)
    for position, param in enumerate(model.parameters()):
        param.copy_(_values(param, position, 2**-7))
    train(optimizer, BEFORE_SAVING)
    return model, optimizer


def train(optimizer, steps):
    for step in steps:
        for position, param in enumerate(_params(optimizer)):
            param.grad = _values(param, 10 * step + position, 2.0 ** -(5 + step % 3))
        optimizer.step()
    optimizer.zero_grad()


def digest(optimizer):
    """Covers the name, dtype, shape and bits of every weight and all state that this rank holds."""
    hashed = hashlib.sha256()
    for param in _params(optimizer):
        for key, tensor in [("weight", param), *sorted(optimizer.state[param].items())]:
            local = (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()
            hashed.update(f"{key} {local.dtype} {tuple(local.shape)}".encode())
            if local.numel():
                hashed.update(bytes(local.flatten().contiguous().view(torch.uint8).tolist()))
    return hashed.hexdigest()[:16]


def distributed_state(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def load_distributed(model, optimizer, folder):
    state = distributed_state(model, optimizer)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
