"""A tensor's bits do not depend on the others of its step, although they share threads and scratch memory."""

import random

import pytest
import torch

import goptim
from support import assert_same, parameter, snapshot

SHAPES = [(301, 300), (70, 1001), (90, 20, 3), (40, 30, 3, 3), (2000, 1), (1, 1500), (33, 5), (40_000,), (7,), ()]
RULES = {
    "Adafactor": {},
    "TransformersAdafactor": {"beta1": 0.9},
    "Lars": {"momentum": 0.9, "weight_decay": 0.1},
    "Lamb": {"max_grad_norm": None},
    "AdamW": {"state_dtype": torch.int8},
    "SGD": {},
}


def reversed_in_memory(values):
    order = list(range(values.dim()))[::-1]
    return values.permute(order).contiguous().permute(order)


def with_gaps(values):
    return torch.stack([values, values], -1)[..., 0]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("rule", RULES)
def test_together_and_alone(rule, seed, set_threads, kernel):
    draw = random.Random(seed)
    together, alone = [], []
    for shape in draw.choices(SHAPES, k=8):
        weight, grad = torch.randn(2, *shape).to(draw.choice([torch.float32] * 3 + [torch.bfloat16, torch.float64]))
        layouts = draw.choices([torch.clone, reversed_in_memory, reversed_in_memory, with_gaps], k=2)
        together.append(parameter(layouts[0](weight.clone()), layouts[1](grad)))
        alone.append(getattr(goptim, rule)([parameter(weight.clone(), grad.clone())], **RULES[rule]))
    optimizer = getattr(goptim, rule)(together, **RULES[rule])
    for threads, optimizers in [(1 + seed % 3, [optimizer]), (1, alone)]:
        set_threads(threads)
        for one in optimizers * 2:
            one.step()
    assert_same(snapshot(optimizer), [entry for one in alone for entry in snapshot(one)])
