"""The cases that need a GPU: whole iterations with the state offloaded, and steps with it on the device."""

import functools
import importlib
import os
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._cli.process import in_new_process
from ..._optim.adam import AdamW
from ..._step.offload.link import accelerator
from .. import memory, timing
from ..case import Case, Effort
from ..contestants import DEEPSPEED, OURS, TORCH, TORCHAO, Step
from ..results import Result, Timing, Verdict

_HYPER: dict[str, Any] = {"lr": 1e-4, "weight_decay": 0.01}
_VOCABULARY, _WIDTH, _DEPTH, _HEAD = 50257, 1280, 36, 64  # GPT-2 large
_SHAPES = ((_VOCABULARY, _WIDTH), (_DEPTH, 12 * _WIDTH, _WIDTH))  # nearly all its elements, to reckon memory by
_BATCH, _TOKENS = 4, 1024
_WARM_UP, _ROUNDS = 3, 11
_AS_FAST = 0.95  # within the noise between processes

Iteration = Callable[[], Tensor]
"""Trains on one batch, and returns the loss."""


class _Transformer(nn.Module):
    def __init__(self, shrink: int) -> None:
        super().__init__()
        heads = max(_WIDTH // _HEAD // shrink, 1)
        width = heads * _HEAD
        self.embedding = nn.Embedding(_VOCABULARY // shrink + 1, width)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.blocks = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(width, heads, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
                for _ in range(max(_DEPTH // shrink, 1))
            ),
            nn.LayerNorm(width),
        )
        self.tokens = torch.randint(self.embedding.num_embeddings, (_BATCH, _TOKENS // shrink + 1))

    def forward(self) -> Tensor:
        with torch.autocast(self.tokens.device.type, torch.bfloat16):
            logits = nn.functional.linear(self.blocks(self.embedding(self.tokens[:, :-1])), self.embedding.weight)
            return nn.functional.cross_entropy(logits.flatten(0, 1), self.tokens[:, 1:].flatten())


def _model(dtype: torch.dtype, shrink: int) -> nn.Module:
    torch.manual_seed(0)
    with torch.device(accelerator() or "cpu"):
        return _Transformer(shrink).to(dtype)


def _iteration(model: nn.Module, optimizer: torch.optim.Optimizer) -> Iteration:
    def iterate() -> Tensor:
        loss: Tensor = model()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return iterate


def _ours(model: nn.Module, **options: Any) -> Iteration:
    return _iteration(model, AdamW(model.parameters(), offload=True, **_HYPER, **options))


def _torchao(model: nn.Module) -> Iteration:
    offloading = importlib.import_module("torchao.optim").CPUOffloadOptimizer
    return _iteration(model, offloading(model.parameters(), torch.optim.AdamW, fused=True, **_HYPER))


def _deepspeed(model: nn.Module) -> Iteration:
    """ZeRO-2 with its optimizer offloaded to pinned memory, on one rank."""
    deepspeed = importlib.import_module("deepspeed")
    config = {
        "train_micro_batch_size_per_gpu": _BATCH,
        "optimizer": {"type": "AdamW", "params": _HYPER},
        "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": True}},
        "bf16": {"enabled": next(model.parameters()).dtype == torch.bfloat16},
        "gradient_clipping": 0.0,
    }
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    backend = deepspeed.get_accelerator().communication_backend_name()
    store = torch.distributed.HashStore()  # type: ignore[attr-defined,unused-ignore]
    torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]

    def iterate() -> Tensor:
        loss: Tensor = engine()
        engine.backward(loss)
        engine.step()
        return loss

    return iterate


def _on_the_gpu(model: nn.Module) -> Iteration:
    return _iteration(model, torch.optim.AdamW(model.parameters(), fused=True, **_HYPER))


class Entrant(NamedTuple):
    name: str
    prepare: Callable[[nn.Module], Iteration]
    package: str | None = None  # a rival's, which may be absent or fail to build


class _Measured(NamedTuple):
    seconds: list[float]
    device_bytes: int
    host_bytes: int
    elements: int


def _timed(step: Step) -> float:
    torch.accelerator.synchronize()
    start = time.perf_counter()
    step()
    torch.accelerator.synchronize()
    return time.perf_counter() - start


def _measure(entrant: Entrant, dtype: torch.dtype, rounds: int, shrink: int) -> _Measured:
    """Needs a process of its own, since torch never gives pinned memory back."""
    os.environ.pop("DS_ACCELERATOR", None)  # the CPU cases set it
    if entrant.package:
        importlib.import_module(entrant.package)
    model = _model(dtype, shrink)
    model().backward()  # loads the GPU's libraries, which are not the optimizer's memory
    model.zero_grad()
    untrained_loss = model().item()
    before = memory.resident_bytes()
    iterate = entrant.prepare(model)
    for _ in range(_WARM_UP):
        iterate()
    torch.accelerator.reset_peak_memory_stats()
    seconds = [_timed(iterate) for _ in range(rounds)]
    if not iterate().item() < untrained_loss:
        raise RuntimeError("its loss did not fall")
    elements = sum(param.numel() for param in model.parameters())
    return _Measured(seconds, torch.accelerator.max_memory_allocated(), memory.resident_bytes() - before, elements)


def _timing(name: str, seconds: Sequence[float], ratios: Sequence[float]) -> Timing:
    ordered = sorted(ratios)
    spread = ordered[len(ordered) // 4], ordered[len(ordered) * 3 // 4]
    return Timing(name, len(seconds), 1e3 * statistics.median(seconds), 0.0, statistics.median(ratios), spread)


def _as_fast(rival: Timing) -> Verdict:
    return Verdict(f"{_AS_FAST}x {rival.contestant}", f"{rival.ratio:.2f}x", rival.ratio >= _AS_FAST)


def _race_iterations(dtype: torch.dtype, entrants: Sequence[Entrant], result: Result, effort: Effort) -> None:
    measured: dict[str, _Measured] = {}
    for entrant in entrants:
        measure = functools.partial(_measure, entrant, dtype, effort.rounds or _ROUNDS, effort.shrink)
        try:
            measured[entrant.name] = in_new_process(measure)
        except Exception as error:
            if entrant.package is None:
                raise
            result.notes.append(f"{entrant.name} did not run: {error}")
    ours = measured[OURS]
    result.elements = ours.elements
    for name, theirs in measured.items():
        ratios = [seconds / statistics.median(ours.seconds) for seconds in theirs.seconds]
        result.timings.append(_timing(name, theirs.seconds, ratios))
        result.megabytes[f"GPU peak, {name}"] = theirs.device_bytes / 1e6
        result.megabytes[f"host, {name}"] = theirs.host_bytes / 1e6
        if name in (TORCHAO, DEEPSPEED):
            share = ours.host_bytes / theirs.host_bytes
            result.verdicts.append(_as_fast(result.timings[-1]))
            result.notes.append(f"goptim takes {share:.0%} of the host memory of {name}")
            result.verdicts.append(Verdict(f"less host memory than {name}", f"{share:.0%}", share < 1))


def _race_steps(dtype: torch.dtype, options: dict[str, Any], result: Result, effort: Effort) -> None:
    """Without offload, goptim's class runs torch's code, and should add nothing to it."""
    model = _model(dtype, effort.shrink)
    model().backward()
    result.elements = sum(param.numel() for param in model.parameters())
    optimizers = {
        OURS: AdamW(model.parameters(), state_dtype=None if dtype == torch.float32 else dtype, **_HYPER, **options),
        TORCH: torch.optim.AdamW(model.parameters(), **_HYPER, **options),
    }
    if dtype != torch.float32:
        optimizers[f"{OURS}, fp32 moments"] = AdamW(model.parameters(), **_HYPER, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "goptim steps")
        for optimizer in [*optimizers.values()] * _WARM_UP:
            optimizer.step()
    timers = {name: functools.partial(_timed, optimizer.step) for name, optimizer in optimizers.items()}
    times = timing.interleave(timers, dict.fromkeys(timers, effort.rounds or 3 * _ROUNDS))
    for name, theirs in times.items():
        ratios = [seconds / times[OURS][index] for index, seconds in theirs.items()]
        result.timings.append(_timing(name, list(theirs.values()), ratios))
    result.verdicts.append(_as_fast(result.timings[1]))


_DEVICE = (accelerator() or torch.device("cuda")).type
_TORCHAO = Entrant(TORCHAO, _torchao, "torchao.optim")
_DEEPSPEED = Entrant(DEEPSPEED, _deepspeed, "deepspeed")


def _offload(name: str, mode: str, dtype: torch.dtype, *entrants: Entrant) -> Case:
    title = f"A whole iteration of a transformer like GPT-2 large, offloaded, {mode}"
    measure = functools.partial(_race_iterations, dtype, entrants)
    return Case(name, title, _SHAPES, measure=measure, device=_DEVICE, footprint=25, seconds=20 * len(entrants))


def _resident(name: str, mode: str, dtype: torch.dtype, **options: Any) -> Case:
    title = f"The step of a transformer like GPT-2 large on the GPU, {mode}"
    measure = functools.partial(_race_steps, dtype, options)
    return Case(name, title, _SHAPES, measure=measure, device=_DEVICE, footprint=1, seconds=5)


def _ours_with(name: str = OURS, **options: Any) -> Entrant:
    return Entrant(name, functools.partial(_ours, **options))


CASES = [
    _offload("offload", "fp32", torch.float32, _ours_with(), _TORCHAO, _DEEPSPEED, Entrant("no offload", _on_the_gpu)),
    _offload(
        "offload-master",
        "compensated bf16 weights (DeepSpeed: fp32 master weights)",
        torch.bfloat16,
        _ours_with(rounding="compensated"),
        _ours_with(f"{OURS}, 8-bit moments", rounding="compensated", state_dtype=torch.int8),
        _DEEPSPEED,
    ),
    _offload(
        "offload-bf16", "bf16 weights and moments", torch.bfloat16, _ours_with(state_dtype=torch.bfloat16), _TORCHAO
    ),
    _resident("gpu", "fp32", torch.float32),
    _resident("gpu-fused", "fp32, fused=True", torch.float32, fused=True),
    _resident("gpu-bf16", "bf16 weights and moments", torch.bfloat16),
    _resident("gpu-bf16-fused", "bf16 weights and moments, fused=True", torch.bfloat16, fused=True),
]
