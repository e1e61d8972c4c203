"""Adam's step on tensors large enough that moving their bytes is the work."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import bfloat16, float16, float32, float64, int8

from .. import contestants as who
from .. import memory
from ..case import Bar, Case
from ..contestants import FLOAT32, Contestant, Step, deepspeed, ours, torch_default, torch_fused
from ..shapes import GPT2_BLOCKS, GPT2_MEDIUM, GPT2_SMALL, LORA, MLP, RESNET50, Shapes
from ..workload import Dtypes, IdleWorkload, Layout, Workload

_FRESH, _NEAREST = "goptim, fresh gradients", "goptim, nearest"
_BF16 = Dtypes(bfloat16, bfloat16, bfloat16)
_BF16_WEIGHTS = Dtypes(bfloat16, bfloat16, float32)
_FP16_WEIGHTS = Dtypes(float16, float16, float32)
_INT8_STATE = FLOAT32._replace(moment=int8)
_FAST = (ours(), torch_fused(), deepspeed())
_EVERYONE = (*_FAST, torch_default())
_AHEAD = [Bar(1)]
_AHEAD_OF_FUSED = [Bar(1, (who.FUSED,))]
_AHEAD_OF_DEFAULT = [Bar(1, (who.DEFAULT,))]


def _gpt2(name: str, mode: str, contestants: Sequence[Contestant], bars: Sequence[Bar]) -> Case:
    return Case(name, f"GPT-2 small, {mode}", GPT2_SMALL, contestants, bars)


def _on_one_thread(case: Case, bars: Sequence[Bar] | None = None) -> Case:
    contestants = [contestant for contestant in case.contestants if contestant.name != who.DEFAULT]
    name, title = f"{case.name}-1t", f"{case.title}, one thread"
    return dataclasses.replace(case, name=name, title=title, contestants=contestants, bars=bars or case.bars, threads=1)


def _strided(name: str, what: str, layout: Layout) -> Case:
    contestants = ours(), torch_default()
    return Case(name, f"Two GPT-2 blocks, {what}", GPT2_BLOCKS, contestants, _AHEAD_OF_DEFAULT, layout=layout)


def _mixed(name: str, what: str, dtypes: Dtypes, torchs: torch.dtype) -> Case:
    """Torch steps only tensors of one dtype."""
    title = f"Two GPT-2 blocks, {what} (torch: all {str(torchs).removeprefix('torch.')})"
    return Case(name, title, GPT2_BLOCKS, (ours(dtypes), torch_default(torchs)), _AHEAD_OF_DEFAULT, footprint=50)


def _strided_int8(name: str, what: str, shapes: Shapes, layout: Layout) -> Case:
    title = f"{what}, 8-bit moments (torch: fp32)"
    return Case(name, title, shapes, (ours(_INT8_STATE), torch_default()), _AHEAD_OF_DEFAULT, layout=layout)


def _ours_on_fresh_gradients() -> Contestant:
    def prepare(workload: Workload) -> Step:
        return ours().prepare(Workload(workload.shapes))

    return ours()._replace(name=_FRESH, prepare=prepare)


def _sixteen_bit(name: str, dtypes: Dtypes, over_deepspeed: float, of_nearest: float) -> list[Case]:
    """The default rounding beside the cheapest, on the best instruction set and on AVX2."""
    contestants = (
        ours(dtypes, rounding="stochastic"),
        ours(dtypes, rounding="nearest")._replace(name=_NEAREST),
        deepspeed(dtypes),
    )
    bars = [Bar(of_nearest, (_NEAREST,)), Bar(over_deepspeed)]
    best = _gpt2(name, f"{name} weights, fp32 moments, stochastic rounding", contestants, bars)
    forced = _gpt2(f"{name}-avx2", f"{name} weights, fp32 moments, forced to AVX2", contestants[:2], bars[:1])
    return [best, dataclasses.replace(forced, isa="avx2")]


_HEADLINE = _gpt2("gpt2", "fp32", (*_EVERYONE, who.bytes_only()), [Bar(1), Bar(0.95, (who.BYTES_ONLY,))])

_MODES = [
    *_sixteen_bit("bf16", _BF16_WEIGHTS, over_deepspeed=1.2, of_nearest=0.9),
    *_sixteen_bit("fp16", _FP16_WEIGHTS, over_deepspeed=1.1, of_nearest=0.85),
    _gpt2(
        "bf16-state",
        "bf16 weights and moments, nearest rounding",
        (ours(_BF16, rounding="nearest"), torch_fused(bfloat16), deepspeed(_BF16)),
        [Bar(1.2)],
    ),
    _gpt2("adamax", "Adamax", (ours(rule="Adamax"), torch_default(rule="Adamax")), [Bar(4, (who.DEFAULT,))]),
    dataclasses.replace(_gpt2("avx2", "forced to AVX2", (ours(), torch_fused()), _AHEAD_OF_FUSED), isa="avx2"),
    _gpt2(
        "clip",
        "max_grad_norm (torch: clip_grad_norm_ first)",
        (ours(max_grad_norm=1.0), who.after_clipping(torch_fused(), 1.0)),
        [Bar(1.25, (who.FUSED,))],
    ),
    _gpt2(
        "stochastic",
        "bf16 weights and moments, stochastic rounding (torch: nearest)",
        (ours(_BF16, rounding="stochastic"), torch_fused(bfloat16)),
        _AHEAD_OF_FUSED,
    ),
    _gpt2(
        "compensated",
        "compensated bf16 weights (torch: fp32)",
        (ours(_BF16_WEIGHTS, rounding="compensated"), torch_fused()),
        _AHEAD_OF_FUSED,
    ),
    _gpt2("int8", "8-bit moments (torch: fp32)", (ours(_INT8_STATE), torch_fused()), _AHEAD_OF_FUSED),
    # One shape, because torchao compiles each anew.
    Case(
        "int8-peers",
        "Eight of GPT-2's matrices, 8-bit moments",
        ((768, 3072),) * 8,
        (ours(_INT8_STATE), who.eight_bit(who.BITSANDBYTES), who.eight_bit(who.TORCHAO)),
        [Bar(1, (who.BITSANDBYTES, who.TORCHAO))],
        seconds=40,
    ),
    Case(
        "subnormal",
        "4M elements after 1,000 zero gradients",
        ((4_000_000,),),
        (*_FAST, _ours_on_fresh_gradients()),
        [Bar(0.91, (_FRESH,))],  # within 10% of its time
        workload=IdleWorkload,
        footprint=70,
    ),
    Case("mps", "GPT-2 small, fp32, on Metal", GPT2_SMALL, (ours(), torch_fused()), device="mps"),
]

_MODELS = [
    Case("mlp", "A six-tensor MLP", MLP, _EVERYONE, _AHEAD),
    Case("lora", "LoRA adapters of a 7B model", LORA, _EVERYONE, _AHEAD),
    Case("resnet50", "ResNet-50 in channels_last", RESNET50, _EVERYONE, _AHEAD, layout=Layout.CHANNELS_LAST),
    Case("flat-50m", "One buffer of 50M", ((50_000_000,),), _FAST, _AHEAD),
    Case(
        "flat-500m",
        "One buffer of 500M",
        ((500_000_000,),),
        (*_FAST, who.ours_on_a_tenth()),
        [Bar(1), Bar(0.9, (who.TENTHS,))],
        footprint=19,
    ),
]

_GENERAL_PATHS = [
    _strided("transposed", "transposed gradients", Layout.TRANSPOSED_GRADS),
    _strided("expanded", "expanded gradients", Layout.EXPANDED_GRADS),
    _strided("sliced", "weights with a stride of 2", Layout.SLICED_WEIGHTS),
    _strided_int8("int8-transposed", "Two GPT-2 blocks, transposed", GPT2_BLOCKS, Layout.TRANSPOSED),
    _strided_int8("int8-resnet50", "ResNet-50 in channels_last", RESNET50, Layout.CHANNELS_LAST),
    _mixed("mixed-fp32", "fp32 weights, bf16 gradients, fp16 moments", Dtypes(float32, bfloat16, float16), float32),
    _mixed("mixed-bf16", "bf16 weights and moments, fp32 gradients", Dtypes(bfloat16, float32, bfloat16), bfloat16),
    _mixed("float64", "float64", Dtypes(float64, float64, float64), float64),
]

CASES = [
    _HEADLINE,
    *_MODES,
    *_MODELS,
    _on_one_thread(_HEADLINE, _AHEAD),
    *map(_on_one_thread, _MODELS),
    *_GENERAL_PATHS,
    Case("step-memory", "GPT-2 small, memory of a step", GPT2_SMALL, measure_memory=memory.of_a_step),
    Case("load-memory", "One 50M table, converting its moments", ((48_828, 1024),), measure_memory=memory.of_loading),
    Case(
        "backward-memory",
        "GPT-2 medium, step_in_backward",
        GPT2_MEDIUM,
        measure_memory=memory.of_stepping_in_backward,
        footprint=19,
    ),
]
