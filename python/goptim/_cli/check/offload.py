"""Offloaded steps on this machine's GPU, against the same steps on CPU tensors. They must have the same bits."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from ..._step.offload import ring
from ..optimizers import OPTIMIZERS, ready, rule_of
from .compare import Check, MismatchError

_STEPS = 3
_MODES: tuple[tuple[torch.dtype, dict[str, Any]], ...] = (
    (torch.float32, {}),
    (torch.float16, {"rounding": "stochastic", "state_dtype": torch.bfloat16}),
    (torch.bfloat16, {"rounding": "compensated"}),
)
_LEAN = torch.bfloat16, {"rounding": "compensated", "state_dtype": torch.int8}
_SMALL = ((), (7,), (65, 129), (2, 3, 4, 5))


def checks(device: torch.device) -> Iterator[tuple[str, Check]]:
    for name, rule in OPTIMIZERS.items():
        if "offload" not in inspect.signature(rule).parameters:
            continue
        for example in rule._family.examples:
            for dtype, options in _MODES:
                keywords = example | options
                if "state_dtype" in options and all(slot.wide for slot in rule_of(rule, example).slots):
                    del keywords["state_dtype"]  # it has no state to narrow
                yield f"{name} {dtype} {keywords}", functools.partial(_compare, device, name, dtype, keywords, _SMALL)
    # Enough to be cut, and to go round the ring.
    large = (ring.shared.depth * ring.shared.buffer_bytes // 1000 // 3, 1000)
    for dtype, options in (_MODES[0], _LEAN):
        yield f"a large {dtype} weight", functools.partial(_compare, device, "AdamW", dtype, options, (*_SMALL, large))


def _compare(
    device: torch.device,
    name: str,
    dtype: torch.dtype,
    options: dict[str, Any],
    shapes: tuple[tuple[int, ...], ...],
    compare: bool,
) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    starts = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
    offloaded = _trained(device, name, starts, options)
    on_the_cpu = _trained(torch.device("cpu"), name, starts, options) if compare else {}
    for what, want in on_the_cpu.items():
        if not torch.equal(offloaded[what], want):
            raise MismatchError(f"{what} differs from the same step's on the CPU")
    return list(offloaded.values())


def _trained(
    device: torch.device, name: str, starts: list[torch.Tensor], options: dict[str, Any]
) -> dict[str, torch.Tensor]:
    """Each gradient is the weight, so it depends on the last upload. Nothing in the loop waits for the device."""
    params = [torch.nn.Parameter(start.to(device, copy=True)) for start in starts]
    rule: Any = OPTIMIZERS[name]
    optimizer = ready(rule(params, lr=0.01, offload=True, **options))
    for _ in range(_STEPS):
        for param in params:
            param.grad = param.detach().clone()
        optimizer.step()
    found = {f"weight {index}": param.detach().cpu() for index, param in enumerate(params)}
    for index, param in enumerate(params):
        found |= {f"{key} {index}": value for key, value in optimizer.state.get(param, {}).items()}
    return found
