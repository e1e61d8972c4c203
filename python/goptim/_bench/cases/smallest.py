"""The modes that take the fewest bytes per parameter, where arithmetic and not memory limits the step."""

import torch
from torch import bfloat16, int8

from ..case import Bar, Case
from ..contestants import FLOAT32, FUSED, ours, torch_fused
from ..shapes import GPT2_SMALL
from ..workload import Dtypes

_FP32_WEIGHTS = "goptim, fp32 weights"


def _with_int8_moments(rounding: str, bars: list[Bar]) -> Case:
    contestants = (
        ours(Dtypes(bfloat16, bfloat16, int8), rounding=rounding),
        ours(FLOAT32._replace(moment=int8))._replace(name=_FP32_WEIGHTS),
        torch_fused(),
    )
    title = f"GPT-2 small, bf16 weights, 8-bit moments, {rounding} rounding (torch: fp32)"
    return Case(f"int8-{rounding}", title, GPT2_SMALL, contestants, bars)


_ON_AVX512 = [Bar(1.2, (FUSED,))] if torch.backends.cpu.get_cpu_capability() == "AVX512" else []

CASES = [
    _with_int8_moments("stochastic", [Bar(0.85, (_FP32_WEIGHTS,)), *_ON_AVX512]),
    _with_int8_moments("compensated", [Bar(0.8, (_FP32_WEIGHTS,))]),
    Case(
        "bf16-compensated",
        "GPT-2 small, bf16 weights and moments, compensated rounding (torch: fp32)",
        GPT2_SMALL,
        (ours(Dtypes(bfloat16, bfloat16, bfloat16), rounding="compensated"), torch_fused()),
        [Bar(1, (FUSED,))],
    ),
]
