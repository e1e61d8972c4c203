"""What the frameworks around an optimizer do with its gradients. None of them tells the optimizer."""

import gc
import sys
import traceback
import weakref
from collections.abc import Collection, Iterator
from types import FrameType

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from .._runtime.torch_private import is_fsdp1_shard

_wrappers: weakref.WeakSet[Module] = weakref.WeakSet()


def _note_wrapper(parent: Module, name: str, child: Module | None) -> None:
    if isinstance(parent, DistributedDataParallel):
        _wrappers.add(parent)


# DDP leaves no mark on its parameters, but registers the model as its submodule.
torch.nn.modules.module.register_module_module_registration_hook(_note_wrapper)


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def search_for_wrappers() -> None:
    """Finds those that never announce themselves: DeepSpeed's engines, and DDP from a pickle or before our import."""
    engine = getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", DistributedDataParallel)
    _wrappers.update(found for found in gc.get_objects() if issubclass(type(found), (DistributedDataParallel, engine)))


def gradient_averager(optimizer: torch.optim.Optimizer, params: Collection[Tensor]) -> str | None:
    """The name of the wrapper, if any, that averages these gradients across ranks after their hooks have run."""
    if any(map(is_fsdp1_shard, params)):
        return "FullyShardedDataParallel (FSDP1)"
    if _averager(optimizer, params) is None:
        return None
    gc.collect()  # the wrapper may be garbage
    return _averager(optimizer, params)


def _averager(optimizer: torch.optim.Optimizer, params: Collection[Tensor]) -> str | None:
    if "deepspeed" in sys.modules:
        _wrappers.update(frame.f_locals["self"] for frame in _callers("deepspeed.runtime.engine", "backward"))
    for wrapper in _wrappers:
        if vars(wrapper).get("basic_optimizer") is optimizer:
            return "DeepSpeed"
        if "reducer" in vars(wrapper) and any(param in params for param in wrapper.parameters()):
            return "DistributedDataParallel (DDP)"
    return None


def is_called_by_deepspeed() -> bool:
    if "deepspeed" not in sys.modules:
        return False
    return any(any(_callers("deepspeed.runtime.engine", function)) for function in ("step", "load_checkpoint"))


def is_accumulating(*, prepared: bool) -> bool:
    """Whether Accelerate, and so Trainer, will add another batch's gradients to those of this backward pass."""
    accelerate = sys.modules.get("accelerate.state")
    if accelerate is None or accelerate.GradientState._shared_state.get("sync_gradients", True):
        return False
    # The flag is global and outlives the loop that set it, so it counts only for Accelerate's own passes.
    return prepared or any(_callers("accelerate.accelerator", "backward"))


def clipping_setting() -> str | None:
    """The setting, if any, with which the trainer that is running clips gradients."""
    for frame in _callers("transformers.trainer", "train"):
        limit = frame.f_locals["self"].args.max_grad_norm
        if limit and limit > 0:
            return f"Trainer's max_grad_norm={limit}"
    for package in ("lightning.pytorch", "pytorch_lightning"):
        for frame in _callers(f"{package}.trainer.trainer", "fit"):
            limit = frame.f_locals["self"].gradient_clip_val
            if limit and limit > 0:
                return f"Lightning's gradient_clip_val={limit}"
    return None


def _callers(module: str, function: str) -> Iterator[FrameType]:
    """The running calls of a function. Those of every thread count, since a GPU's hooks have a thread of their own."""
    for innermost in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(innermost):
            if frame.f_code.co_name == function and frame.f_globals.get("__name__") == module:
                yield frame
