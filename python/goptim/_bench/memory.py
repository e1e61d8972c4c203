"""Measures resident memory, as Linux reports it. A measurement needs a process of its own."""

import contextlib
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._optim.adam import AdamW
from .._optim.backward import step_in_backward
from .contestants import ours, require_kernel, resume
from .results import Verdict
from .shapes import Shapes, elements
from .workload import Workload

Measurement = tuple[dict[str, float], Verdict]
"""Megabytes by what they measure, and the verdict on them."""

MEASURABLE = sys.platform == "linux"
_MOST_STEP_MEGABYTES = 16
_MOST_LOAD_MEGABYTES = 80
_LOADED_FORMATS = ("float32", "bfloat16", "int8")
_LEAST_SAVING = 0.6


def proc_bytes(path: str, field: str) -> int:
    (kilobytes,) = re.findall(rf"^{field}:\s+(\d+) kB", Path(path).read_text(), re.MULTILINE)
    return int(kilobytes) * 1024


def available_bytes() -> float:
    if sys.platform == "linux":
        limits = [proc_bytes("/proc/meminfo", "MemAvailable")]
        with contextlib.suppress(OSError, ValueError):  # no container, or no limit on it
            limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()) - resident_bytes())
        return min(limits)
    if sys.platform == "win32":
        return 4e9  # a cautious guess: the standard library cannot tell
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2


def resident_bytes() -> int:
    return proc_bytes("/proc/self/status", "VmRSS")


def peak_bytes(work: Callable[[], object]) -> int:
    """The most that was resident during the work."""
    # Where the mark cannot be reset, it also covers what came before.
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    work()
    return proc_bytes("/proc/self/status", "VmHWM")


def of_a_step(shapes: Shapes) -> Measurement:
    step = ours().prepare(Workload(shapes))
    before = resident_bytes()
    extra = (peak_bytes(lambda: [step() for _ in range(5)]) - before) / 1e6
    verdict = Verdict(f"under {_MOST_STEP_MEGABYTES} MB", f"{extra:.1f} MB", extra < _MOST_STEP_MEGABYTES)
    return {"beyond weights, gradients and state": extra}, verdict


def of_loading(shapes: Shapes) -> Measurement:
    """Converts a checkpoint's moments from each format to each other one."""
    params = [torch.empty(shape, dtype=torch.bfloat16) for shape in shapes]
    megabytes = {}
    for saved_as in _LOADED_FORMATS:
        saved = AdamW(params, state_dtype=saved_as)
        for param in params:
            param.grad = torch.randn_like(param)
        saved.step()
        checkpoint = saved.state_dict()
        for loaded_as in _LOADED_FORMATS:
            if loaded_as != saved_as:
                megabytes[f"{saved_as} to {loaded_as}"] = _beyond_state(
                    AdamW(params, state_dtype=loaded_as), checkpoint
                )
    most = max(megabytes.values())
    verdict = Verdict(f"under {_MOST_LOAD_MEGABYTES} MB", f"{most:.1f} MB", most < _MOST_LOAD_MEGABYTES)
    return {f"beyond the state, {name}": extra for name, extra in megabytes.items()}, verdict


def _beyond_state(optimizer: AdamW, checkpoint: dict[str, Any]) -> float:
    before = resident_bytes()
    peak = peak_bytes(lambda: optimizer.load_state_dict(checkpoint))
    state = sum(tensor.nbytes for held in optimizer.state.values() for tensor in held.values())
    return max(peak - before - state, 0) / 1e6


def _loss(params: list[Tensor]) -> Tensor:
    """Uses the parameters in a chain, with next to no activations. As in GPT-2, the embedding is also the head."""
    embedding, *layers = params
    hidden = torch.nn.functional.embedding(torch.zeros(4, dtype=torch.int64), embedding)
    for param in layers:
        hidden = hidden * (1 + param.mean())
    return torch.nn.functional.linear(hidden, embedding).logsumexp(-1).mean()


def of_stepping_in_backward(shapes: Shapes) -> Measurement:
    workload = Workload(shapes)
    params = workload.weights(torch.float32)
    optimizer = AdamW(params)
    resume(optimizer, workload.moments(torch.float32))
    require_kernel(optimizer)

    def train() -> None:
        for _ in range(2):
            _loss(params).backward()
            optimizer.step()
            optimizer.zero_grad()

    # The lower peak comes first, since the allocator may keep what the other frees.
    handle = step_in_backward(optimizer)
    lean = peak_bytes(train) / 1e6
    handle.remove()
    usual = peak_bytes(train) / 1e6
    grads = elements(shapes) * torch.float32.itemsize / 1e6
    saving = (usual - lean) / grads
    verdict = Verdict(f"saves {_LEAST_SAVING:.0%} of the gradients", f"{saving:.0%}", saving >= _LEAST_SAVING)
    return {"peak with step()": usual, "peak with step_in_backward": lean, "the gradients": grads}, verdict
