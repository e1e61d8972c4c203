"""Dropout's masks under `patch`, against torch's own, with all else the same."""

import functools
from collections.abc import Callable

import torch

from ... import patch, reuse_memory
from ..._patch import dropout
from .. import timing
from ..case import Bar, Case, Effort
from ..contestants import OURS, Step
from ..race import judge, timings
from ..results import Result
from ..shapes import Shape

_TORCHS = "torch's masks"
_ACTIVATIONS = (16, 128, 384)  # of MiniLM
_SMALL, _SMALL_DRAWS = (4, 64), 100
_MOST_ROUNDS = 301


def _masks(shape: Shape, draws: int, shrink: int) -> Step:
    mask = torch.empty(-(-shape[0] // shrink), *shape[1:])

    def draw() -> None:
        for _ in range(draws):
            mask.bernoulli_(0.9)

    return draw


def _minilm(shrink: int) -> Step:
    """Its shapes, with random weights."""
    import transformers

    reuse_memory()
    sequences, length, width = _ACTIVATIONS
    config = transformers.BertConfig(
        hidden_size=width, intermediate_size=4 * width, num_attention_heads=12, num_hidden_layers=-(-6 // shrink)
    )
    model = transformers.BertForSequenceClassification(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
    tokens = torch.randint(config.vocab_size, (-(-sequences // shrink), length))

    def iterate() -> None:
        model(tokens, labels=tokens[:, 0] % 2).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return iterate


def _measure(prepare: Callable[[int], Step], bar: float, result: Result, effort: Effort) -> None:
    step, clock = prepare(effort.shrink), timing.Clock("cpu")

    def timed(*, ours: bool) -> float:
        remove = dropout.install()
        if not ours:
            remove()
        return clock(step)

    timers = {OURS: functools.partial(timed, ours=True), _TORCHS: functools.partial(timed, ours=False)}
    with patch():
        rounds = effort.rounds or min(timing.usual_rounds(clock.warm_up(step)), _MOST_ROUNDS)
        result.timings = timings(timing.interleave(timers, dict.fromkeys(timers, rounds)), {})
    result.verdicts.append(judge(Bar(bar, (_TORCHS,)), {row.contestant: row.ratio for row in result.timings}))


CASES = [
    Case(
        "dropout",
        "bernoulli_ on 16 x 128 x 384",
        (_ACTIVATIONS,),
        measure=functools.partial(_measure, functools.partial(_masks, _ACTIVATIONS, 1), 6),
        seconds=10,
    ),
    Case(
        "dropout-small",
        f"bernoulli_ on 4 x 64, {_SMALL_DRAWS} times",
        (_SMALL,),
        measure=functools.partial(_measure, functools.partial(_masks, _SMALL, _SMALL_DRAWS), 1),
        seconds=3,
    ),
    Case(
        "dropout-minilm",
        "MiniLM-L6's iteration under patch, 16 x 128 tokens, memory reused",
        ((22_700_000,),),
        measure=functools.partial(_measure, _minilm, 1.12),
        requires=("transformers",),
        own_process=True,
        footprint=70,
        seconds=45,
    ),
]
