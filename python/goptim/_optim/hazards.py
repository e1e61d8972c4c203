"""Choices of state that can damage a run, and so get a warning when the state is made or loaded."""

import warnings

import torch
from torch import Tensor

from .._runtime.tensors import is_dtensor
from .._runtime.torch_private import is_fsdp1_shard
from .._state import formats
from .._state.compensation import is_compensated
from .._state.settings import Settings
from . import frameworks

_NEVER_FORGET = ("amsgrad", "adagrad")  # the rules with a second moment that can only grow

FLOAT16_MOMENTS = (
    "float16 moments are too coarse for small gradients, whose updates shrink (Adam's to about a third at 1e-4), and "
    "they overflow for large ones: keep them in float32, or in bfloat16 with rounding='stochastic'"
)


def warn(param: Tensor, settings: Settings, given: set[str]) -> None:
    """Gives the warnings about a parameter that are not among those `given`, and adds them."""
    if settings.state_dtype is None and settings.rounding != "compensated" and not settings.moments_like_weight:
        return
    for message in _messages(param, settings):
        if message not in given:
            warnings.warn(message, stacklevel=2)
            given.add(message)


def _messages(param: Tensor, settings: Settings) -> list[str]:
    dtypes = {slot: formats.wanted(slot, param, settings).dtype for slot in settings.rule.slots}
    messages = []
    if any(dtype == torch.float16 and slot.quantity == "second" for slot, dtype in dtypes.items()):
        messages.append(FLOAT16_MOMENTS)
    quantised = torch.int8 in dtypes.values()
    if quantised and settings.rule.name in _NEVER_FORGET:
        messages.append(
            f"with {settings.rule.name} and state_dtype=torch.int8, one outlying gradient slows the 127 weights that "
            "share its block for good, since the state never decays: use state_dtype=torch.bfloat16, or max_grad_norm"
        )
    if is_fsdp1_shard(param):
        # Asked for is enough: ranks hold shards of different sizes, and any one of them stops the save.
        if settings.state_dtype == torch.int8:
            messages.append(_unsaved_by_fsdp1("state_dtype=torch.int8", "its scales are not one for each weight"))
        if is_compensated(param, settings):
            messages.append(_unsaved_by_fsdp1("rounding='compensated'", "collectives cannot gather its int16 values"))
    elif quantised and not is_dtensor(param) and frameworks.is_called_by_deepspeed():
        messages.append(
            "DeepSpeed's universal checkpoint drops the scales of state_dtype=torch.int8, so a run would resume from "
            "it with wrong moments. Resume from DeepSpeed's ordinary checkpoint, at the same world size"
        )
    return messages


def _unsaved_by_fsdp1(option: str, cause: str) -> str:
    return (
        f"FullyShardedDataParallel (FSDP1) will fail to save the optimizer state of {option}, because {cause}. "
        "Use fully_shard (FSDP2), or save each rank's own optimizer.state_dict()"
    )
