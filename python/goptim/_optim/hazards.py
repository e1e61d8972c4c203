"""Choices of state that can damage a run, and so get a warning when the state is made or loaded."""

import warnings

from torch import Tensor

from .._runtime.tensors import is_dtensor
from .._runtime.torch_private import is_fsdp1_shard
from .._state import formats
from .._state.compensation import is_compensated
from .._state.settings import Settings
from . import frameworks


def warn(param: Tensor, settings: Settings, given: set[str]) -> None:
    """Gives the warnings about a parameter that are not among those `given`, and adds them."""
    options = settings.options
    if options.state_dtype is None and options.rounding != "compensated" and not settings.moments_like_weight:
        return
    for message in _messages(param, settings):
        if message not in given:
            warnings.warn(message, stacklevel=2)
            given.add(message)


def _messages(param: Tensor, settings: Settings) -> list[str]:
    wanted = {slot: formats.wanted(slot, param, settings) for slot in settings.rule.slots}
    messages = [hazard for slot, one in wanted.items() if (hazard := one.hazard(slot, settings))]
    option = f"state_dtype={settings.options.state_dtype}"
    has_scales = any(one.block > 1 for one in wanted.values())
    if is_fsdp1_shard(param):
        # Asked for is enough: ranks hold shards of different sizes, and any one of them stops the save.
        if wanted and formats.chosen(settings).block > 1:
            messages.append(_unsaved_by_fsdp1(option, "its scales are not one for each weight"))
        if is_compensated(param, settings):
            messages.append(_unsaved_by_fsdp1("rounding='compensated'", "collectives cannot gather its int16 values"))
    elif has_scales and not is_dtensor(param) and frameworks.is_called_by_deepspeed():
        messages.append(
            f"DeepSpeed's universal checkpoint drops the scales of {option}, so a run would resume from "
            "it with wrong moments. Resume from DeepSpeed's ordinary checkpoint, at the same world size"
        )
    return messages


def _unsaved_by_fsdp1(option: str, cause: str) -> str:
    return (
        f"FullyShardedDataParallel (FSDP1) will fail to save the optimizer state of {option}, because {cause}. "
        "Use fully_shard (FSDP2), or save each rank's own optimizer.state_dict()"
    )
