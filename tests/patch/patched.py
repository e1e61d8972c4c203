"""The classes that `patch` reaches, and what the tally says of their steps."""

import contextlib
import inspect
import types

import torch

from goptim._patch import adopted, guests, tally
from support import require_module

TORCHS = {f"torch.{family.name}": family for family in guests.FAMILIES}
ADOPTED = {f"{entry.module.partition('.')[0]}.{entry.name}": entry for entry in adopted.CLASSES}
CLASSES = [*TORCHS, *ADOPTED]

_EXAMPLES = {
    "timm.Lamb": (
        {},
        {"max_grad_norm": None, "trust_clip": True, "bias_correction": False, "grad_averaging": False},
        {"caution": True, "decoupled_decay": True, "corrected_weight_decay": True},
    ),
    "transformers.Adafactor": (
        {"lr": 0.01, "relative_step": False, "scale_parameter": False},
        {},
        {"beta1": 0.8, "weight_decay": 0.125, "warmup_init": True},
    ),
    "timm.Lars": (
        {},
        {"momentum": 0.9, "weight_decay": 0.125, "nesterov": True},
        {"momentum": 0.5, "dampening": 0.25, "always_adapt": True, "trust_clip": True},
    ),
    "timm.RMSpropTF": (
        {},
        {"momentum": 0.9, "weight_decay": 0.125},
        {"momentum": 0.5, "centered": True, "lr_in_momentum": False, "weight_decay": 0.125, "decoupled_decay": True},
    ),
}


def class_named(name):
    module = require_module(ADOPTED[name].module) if name in ADOPTED else torch.optim
    return getattr(module, name.partition(".")[2])


def examples(name):
    """Keywords that between them reach each branch of the class."""
    family = ADOPTED[name].family if name in ADOPTED else TORCHS[name]
    taken = inspect.signature(class_named(name)).parameters.keys()
    return [example for example in _EXAMPLES.get(name, family.examples) if example.keys() <= taken]


def made(cls, params, **options):
    optimizer = cls(params, **options)
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


@contextlib.contextmanager
def steps_taken():
    """Afterwards it has the number of steps `on_kernels`, and the `reasons` of the others."""
    tally.clear()
    taken = types.SimpleNamespace()
    yield taken
    steps = {entry: count for entry, count in tally.counts.items() if entry.what != tally.CLIPPING}
    taken.on_kernels = sum(count for entry, count in steps.items() if entry.kernel)
    taken.reasons = [entry.reason for entry, count in steps.items() if entry.reason for _ in range(count)]
