"""What the frameworks around an optimizer do with its gradients. None of them tells the optimizer."""

import sys
import traceback
from collections.abc import Collection, Iterator
from types import FrameType

import torch
from torch import Tensor

from .._runtime.tensors import is_dtensor
from .._runtime.torch_private import is_fsdp1_shard

_TOO_EARLY = "each parameter would step before its gradient is averaged across ranks"


def refuse_averaging(optimizer: torch.optim.Optimizer, params: Collection[Tensor], *, local: bool) -> None:
    """DDP leaves no mark on its weights, so only a DTensor, or the user, can say that a gradient is complete."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    if any(map(is_fsdp1_shard, params)):
        raise RuntimeError(f"step_in_backward cannot work with FullyShardedDataParallel (FSDP1): {_TOO_EARLY}")
    if "deepspeed" in sys.modules and _is_deepspeeds(optimizer, params):
        raise RuntimeError(f"step_in_backward cannot work with DeepSpeed: {_TOO_EARLY}")
    if not local and any(param.requires_grad and not is_dtensor(param) for param in params):
        raise RuntimeError(
            f"step_in_backward cannot work with DistributedDataParallel (DDP) or DeepSpeed, where {_TOO_EARLY}. "
            "A process group exists, and these weights are not DTensors: pass local=True if nothing averages their "
            "gradients"
        )


def _is_deepspeeds(optimizer: torch.optim.Optimizer, params: Collection[Tensor]) -> bool:
    engines = (frame.f_locals["self"] for frame in _callers("deepspeed.runtime.engine", "backward"))
    partitioned = any("ds_id" in param.__dict__ or "_hp_mapping" in param.__dict__ for param in params)
    return partitioned or any(vars(engine).get("basic_optimizer") is optimizer for engine in engines)


def is_another_backward_running() -> bool:
    """Asked inside a backward pass: whether one on another thread may enclose it."""
    return len(sys._current_frames()) > 1 and len(list(_callers("torch.autograd", "backward"))) > 1


def is_called_by_deepspeed() -> bool:
    if "deepspeed" not in sys.modules:
        return False
    return any(any(_callers("deepspeed.runtime.engine", function)) for function in ("step", "load_checkpoint"))


def consolidating(optimizer: torch.optim.Optimizer) -> Iterator[torch.optim.Optimizer]:
    """The ZeroRedundancyOptimizer, if any, that is gathering this optimizer's state."""
    frames = _callers("torch.distributed.optim.zero_redundancy_optimizer", "consolidate_state_dict")
    return (frame.f_locals["self"] for frame in frames if frame.f_locals["self"].optim is optimizer)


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
        if ((limit := frame.f_locals["self"].args.max_grad_norm) or 0) > 0:
            return f"Trainer's max_grad_norm={limit}"
    for package in ("lightning.pytorch", "pytorch_lightning"):
        for frame in _callers(f"{package}.trainer.trainer", "fit"):
            if ((limit := frame.f_locals["self"].gradient_clip_val) or 0) > 0:
                return f"Lightning's gradient_clip_val={limit}"
    return None


def _callers(module: str, function: str) -> Iterator[FrameType]:
    """The running calls of a function. Those of every thread count, since a GPU's hooks have a thread of their own."""
    for innermost in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(innermost):
            if frame.f_code.co_name == function and frame.f_globals.get("__name__") == module:
                yield frame
