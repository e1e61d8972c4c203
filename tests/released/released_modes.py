"""The modes that each released commit saved state in."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import bfloat16, complex64, complex128, float16, float32, float64, int8

NARROW = (bfloat16, float16)
SHAPES = ((5, 9), (1,), (37,))


@dataclass(frozen=True)
class Mode:
    rule: str
    dtype: torch.dtype = float32
    options: dict = field(default_factory=dict)
    overrides: dict = field(default_factory=dict)  # of the second group, which holds the last parameter
    hyperparameters: dict = field(default_factory=dict)  # which only the checkpoint gives to a resumed run
    shapes: tuple = SHAPES
    sharded: bool = False  # whether it was also saved from two ranks

    @property
    def groups(self):
        return self.options, self.options | self.overrides

    @property
    def quantised(self):
        return any(group.get("state_dtype") == int8 for group in self.groups)

    @property
    def sparse(self):
        return self.rule == "SparseAdam" or "lazy" in self.options

    @property
    def noisy(self):
        """Whether it rounds at random. The noise is no part of a saved format, and a release may change it."""
        return self.quantised or any(
            (group.get("rounding") == "stochastic" and self.dtype in NARROW)
            or (group.get("rounding", "nearest") != "nearest" and group.get("state_dtype") in NARROW)
            for group in self.groups
        )


def _mode(rule, dtype=float32, overrides=(), **options):
    return Mode(rule, dtype, options, dict(overrides))


def _name(mode):
    words = [mode.rule, mode.dtype, *(f"{key}={value}" for key, value in mode.options.items())]
    words += [f"group.{key}={value}" for key, value in mode.overrides.items()]
    return "-".join(map(str, words)).replace("torch.", "")


def _adam_modes():
    for rule, options in (("AdamW", {}), ("Adam", {}), ("AdamW", {"amsgrad": True}), ("Adamax", {}), ("CPUAdam", {})):
        for dtype in (float32, float64, bfloat16, float16, complex64):
            yield _mode(rule, dtype, **options)
        yield _mode(rule, **options, max_grad_norm=0.5)
        yield _mode(rule, **options, bias_correction=False)
        yield _mode(rule, **options, state_dtype=int8)
        yield _mode(rule, bfloat16, **options, rounding="stochastic", state_dtype=bfloat16, seed=7)
        yield _mode(rule, float16, **options, rounding="compensated")
    for state_dtype in (float32, float64, bfloat16, float16):
        yield _mode("AdamW", state_dtype=state_dtype)
    for dtype in (bfloat16, float16):
        for state_dtype in (None, bfloat16, float16, int8):
            for rounding in ("nearest", "stochastic", "compensated"):
                yield _mode("AdamW", dtype, rounding=rounding, state_dtype=state_dtype)
    yield _mode("AdamW", complex128)
    yield _mode("AdamW", complex64, state_dtype=bfloat16, rounding="stochastic")
    yield _mode("AdamW", complex64, state_dtype=int8)
    yield _mode("AdamW", float64, state_dtype=float32)
    yield _mode("AdamW", state_dtype=bfloat16, rounding="stochastic", seed=-1)
    yield _mode("AdamW", bfloat16, state_dtype=int8, rounding="stochastic", seed=2**63 + 5, max_grad_norm=0.5)
    yield _mode("AdamW", max_grad_norm=math.inf)
    yield _mode("AdamW", fused=True, maximize=True)
    yield _mode("Adam", decoupled_weight_decay=True)
    yield _mode("Adam", bfloat16, amsgrad=True, rounding="compensated", state_dtype=bfloat16)
    yield _mode("Adamax", maximize=True, foreach=True)
    yield _mode("CPUAdam", adamw_mode=False)
    yield _mode("CPUAdam", bfloat16, fp32_optimizer_states=False)
    yield _mode("AdamW", overrides=dict(weight_decay=0.0, amsgrad=True, bias_correction=False))
    yield _mode("AdamW", overrides=dict(state_dtype=int8))
    yield _mode("AdamW", bfloat16, overrides=dict(rounding="compensated"))
    yield _mode("Adamax", bfloat16, overrides=dict(rounding="stochastic", state_dtype=bfloat16), seed=3)


def _modes_of_49b4bbb():
    for mode in _adam_modes():
        yield replace(
            mode,
            hyperparameters=dict(lr=0.01, betas=(0.8, 0.95), eps=1e-6, weight_decay=0.1),
            # The last is large enough for int8, and ends in a partial block.
            shapes=((5, 9), (1,), (33, 125)) if mode.quantised else SHAPES,
            sharded=not mode.quantised and not mode.dtype.is_complex,
        )


# Each class with the arguments that choose its state, a rate that moves the weights well beyond their rounding, and
# the options that only some classes offer.
_CLASSES = (
    ("AdamW", {}, 0.05, "int8 lazy"),
    ("Adam", {"amsgrad": True}, 0.05, "int8 lazy"),
    ("CPUAdam", {}, 0.05, "int8"),
    ("Adamax", {}, 0.1, "int8 lazy"),
    ("NAdam", {}, 0.05, "int8 lazy"),
    ("RAdam", {}, 0.1, "int8 lazy"),
    ("AdamWScheduleFree", {}, 0.1, "int8"),
    ("SGD", {}, 0.05, "lazy"),
    ("SGD", {"momentum": 0.75}, 0.05, "int8 lazy"),
    ("Lion", {"weight_decay": 0.01, "decoupled_weight_decay": True}, 0.05, "int8 lazy"),
    ("Adagrad", {}, 0.1, "int8 lazy"),
    ("RMSprop", {"momentum": 0.75}, 0.01, "int8 lazy"),
    ("RMSprop", {"momentum": 0.75, "centered": True}, 0.01, "lazy"),
    ("Adadelta", {"eps": 0.01}, 1.0, ""),
    ("ASGD", {"t0": 1}, 0.05, ""),
    ("Rprop", {}, 0.1, ""),
    ("Adafactor", {}, 0.2, ""),
    ("Muon", {}, 0.2, ""),
    ("SparseAdam", {}, 0.05, "int8"),
)


def _modes_of_c14c867():
    for rule, arguments, lr, offered in _CLASSES:
        modes = [
            _mode(rule, **arguments),
            _mode(rule, bfloat16, **arguments),
            _mode(rule, **arguments, state_dtype=bfloat16, max_grad_norm=0.5 if rule != "SGD" else 50.0),
            _mode(rule, bfloat16, **arguments, rounding="stochastic", state_dtype=bfloat16, seed=7),
            _mode(rule, bfloat16, **arguments, rounding="compensated"),
        ]
        if "int8" in offered:
            modes.append(_mode(rule, bfloat16, **arguments, rounding="compensated", state_dtype=int8))
        if "lazy" in offered:
            modes.append(_mode(rule, **arguments, lazy=True))
        for mode in modes:
            shapes = ((5, 9), (1, 3), (33, 128) if mode.quantised else (37, 2))  # int8 shards need whole blocks
            whole_only = mode.sparse or rule in ("Adafactor", "Muon") or "max_grad_norm" in mode.options
            yield replace(mode, hyperparameters={"lr": lr}, shapes=shapes, sharded=not whole_only)


MODES = {
    f"{commit}/{_name(mode)}": mode
    for commit, modes in (("49b4bbb", _modes_of_49b4bbb()), ("c14c867", _modes_of_c14c867()))
    for mode in modes
}
"""By the folder that holds each."""
