"""A case for each class in the table of optimizers, against its reference and against AdamW's rate of bytes."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from ..._cli.optimizers import OPTIMIZERS, ready, rule_of
from ..._optim.base import NativeOptimizer
from .. import contestants as who
from ..case import Bar, Case
from ..contestants import FLOAT32, Contestant, Step
from ..shapes import GPT2_BLOCK, Shapes
from ..workload import Workload

_ELSEWHERE = ("AdamW", "SparseAdam")  # have cases of their own
# Where bf16 matmuls are slow, torch's Muon takes half a minute a step on a single block of the full width.
_MATRICES = tuple((shape[0] // 2, shape[1] // 2) for shape in GPT2_BLOCK if len(shape) == 2)
_AS_TRAINER = {"scale_parameter": False, "relative_step": False}
_ADAMW = "goptim AdamW"
_BYTE_RATE = Bar(0.85, (_ADAMW,), per_byte=True)


class Terms(NamedTuple):
    """How a rule races."""

    ratio: float = 1
    keywords: Mapping[str, Any] = {}
    fused: bool = False  # whether torch has a fused CPU kernel for it
    package: str = "torch.optim"  # which has its reference, under the same name
    name: str = ""  # or under this one
    element_wise: bool = True
    work: str = "Four GPT-2 blocks"
    shapes: Shapes = GPT2_BLOCK * 4
    rounds: int | None = None
    seconds: float | None = None


_TERMS = {
    "SGD": Terms(1, {"momentum": 0.9}, fused=True),
    "Adagrad": Terms(1, fused=True),
    "Adam": Terms(1, fused=True),
    "ASGD": Terms(1.5),
    "RMSprop": Terms(3),
    "Adadelta": Terms(4),
    "NAdam": Terms(4),
    "RAdam": Terms(4),
    "Rprop": Terms(4),
    "Adafactor": Terms(2.5, element_wise=False),
    "TransformersAdafactor": Terms(
        2.5, _AS_TRAINER, package="transformers", name="Adafactor", element_wise=False, seconds=15
    ),
    "Muon": Terms(
        2.5, element_wise=False, work="A GPT-2 block of half the width", shapes=_MATRICES, rounds=3, seconds=25
    ),
    "Lion": Terms(4, package="lion_pytorch"),
    "AdamWScheduleFree": Terms(4, package="schedulefree"),
}


def _contestant(name: str, load: Callable[[], Any], keywords: Mapping[str, Any], traffic: int) -> Contestant:
    """Each makes its own state, in the steps that warm it up."""

    def prepare(workload: Workload) -> Step:
        optimizer: torch.optim.Optimizer = ready(load()(workload.params(FLOAT32), lr=1e-4, **keywords))
        if isinstance(optimizer, NativeOptimizer):
            who.require_kernel(optimizer)
        return optimizer.step

    return Contestant(name, prepare, traffic)


def _reference(name: str, terms: Terms, traffic: int) -> Contestant:
    def load() -> Any:
        return getattr(importlib.import_module(terms.package), terms.name or name)

    label = {"torch.optim": who.FUSED if terms.fused else who.DEFAULT}.get(terms.package, terms.package)
    keywords = {**terms.keywords, "fused": True} if terms.fused else terms.keywords
    return _contestant(label, load, keywords, traffic)._replace(optional=True)


def _case(name: str, optimizer_class: type[NativeOptimizer]) -> Case:
    terms = _TERMS.get(name, Terms())
    slots = len(rule_of(optimizer_class, terms.keywords).slots)
    traffic = torch.float32.itemsize * (3 + 2 * slots)
    reference = _reference(name, terms, traffic)
    contestants = [_contestant(who.OURS, lambda: optimizer_class, terms.keywords, traffic), reference]
    bars = [Bar(terms.ratio, (reference.name,))]
    if terms.element_wise:
        contestants.append(who.ours()._replace(name=_ADAMW))
        bars.append(_BYTE_RATE)
    title = ", ".join([terms.work, name, *(f"{key}={value}" for key, value in terms.keywords.items())])
    return Case(
        f"rule-{name.lower()}",
        title,
        terms.shapes,
        contestants,
        bars,
        footprint=60,
        rounds=terms.rounds,
        seconds=terms.seconds,
    )


CASES = [_case(name, optimizer_class) for name, optimizer_class in OPTIMIZERS.items() if name not in _ELSEWHERE]
