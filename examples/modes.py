"""The ways to train that compare_modes.py compares."""

from dataclasses import dataclass, field
from typing import Any

import torch
from char_model import LEARNING_RATE

import goptim


@dataclass(frozen=True)
class Mode:
    label: str
    dtype: torch.dtype = torch.float32  # of weights and gradients
    options: dict[str, Any] = field(default_factory=dict)
    in_backward: bool = False
    by_torch: bool = False

    def optimizer(self, model: torch.nn.Module, seed: int) -> torch.optim.Optimizer:
        if self.by_torch:
            return torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
        optimizer = goptim.AdamW(model.parameters(), lr=LEARNING_RATE, seed=seed, **self.options)
        if any(route.backend == "torch" for route in goptim.explain(optimizer)):
            raise RuntimeError(f"{self.label} would not run on a kernel:\n{goptim.explain(optimizer)}")
        if self.in_backward:
            goptim.step_in_backward(optimizer)
        return optimizer


BASELINE = "fp32"
MODES = {
    BASELINE: Mode("fp32"),
    "clip": Mode("fp32, max_grad_norm=1", options={"max_grad_norm": 1.0}),
    "stochastic": Mode("bf16 weights and moments, stochastic", torch.bfloat16, {"state_dtype": torch.bfloat16}),
    "compensated": Mode("bf16 weights, compensated", torch.bfloat16, {"rounding": "compensated"}),
    "int8": Mode("fp32 weights, int8 moments", options={"state_dtype": torch.int8}),
    "in-backward": Mode("fp32, step_in_backward", in_backward=True),
    "torch-bf16": Mode("torch.optim.AdamW in bf16", torch.bfloat16, by_torch=True),
}
