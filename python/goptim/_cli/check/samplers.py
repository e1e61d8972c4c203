"""Checks the samplers, value by value, against Philox and the textbook transforms in float64."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ... import random
from .compare import FLOATS, Check, require_rounding, widened

_SEED = 0x0123456789ABCDEF
_COUNT = 5003
_RUN = 256  # consecutive elements that take the same value of consecutive counters
_WORD = 0xFFFFFFFF
_SLACK = 2e-5

Transform = Callable[..., list[Tensor]]
"""From the four words of each counter and the sampler's parameters, to the values that each counter yields."""


def _philox(counters: Tensor) -> list[Tensor]:
    """Philox4x32-10. A product wraps around in int64, which keeps its 64 bits."""
    zero = torch.zeros_like(counters)
    a, b, c, d = counters, zero, zero, zero
    key0, key1 = _SEED & _WORD, _SEED >> 32
    for _ in range(10):
        low, high = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = ((high >> 32) ^ b ^ key0) & _WORD, high & _WORD, ((low >> 32) ^ d ^ key1) & _WORD, low & _WORD
        key0, key1 = key0 + 0x9E3779B9, key1 + 0xBB67AE85
    return [a, b, c, d]


def _unit(word: Tensor) -> Tensor:
    return (word.double() + 0.5) / 2**32


def _uniform(words: list[Tensor]) -> list[Tensor]:
    return [((word >> 1) + 1).double() / 2**31 for word in words]


def _exponential(words: list[Tensor], rate: float) -> list[Tensor]:
    return [-_unit(word).log() / rate for word in words]


def _normal(words: list[Tensor], mean: float, std: float) -> list[Tensor]:
    """Box-Muller on a half circle, with the lowest bit of the angle as the sign of its cosine."""
    values = []
    for radius_word, angle_word in (words[:2], words[2:]):
        radius = std * (-2 * _unit(radius_word).log()).sqrt()
        angle = math.pi * (_unit(angle_word) - (angle_word >> 31))
        values += [mean + radius * angle.cos() * (1 - 2 * (angle_word & 1)), mean + radius * angle.sin()]
    return values


def _stable(words: list[Tensor], alpha: float, beta: float, parameterization: str = "S1") -> list[Tensor]:
    """Chambers-Mallows-Stuck."""
    values = []
    for angle_word, exponential_word in (words[:2], words[2:]):
        v, w = math.pi * (_unit(angle_word) - 0.5), -_unit(exponential_word).log()
        if alpha == 1:
            lever = 1 + 2 / math.pi * beta * v
            values.append(lever * v.tan() - 2 / math.pi * beta * (w * v.cos() / lever).log())
            continue
        zeta = beta * math.tan(math.pi * alpha / 2)
        turned = alpha * v + math.atan(zeta)
        s1 = turned.sin() * (math.hypot(1, zeta) / v.cos()) ** (1 / alpha) * ((v - turned).cos() / w) ** (1 / alpha - 1)
        values.append(s1 - zeta if parameterization == "S0" else s1)
    return values


_DRAWS: list[tuple[str, Transform, dict[str, Any]]] = [
    ("uniform", _uniform, {}),
    ("normal", _normal, {"mean": 1.0, "std": 2.0}),
    ("exponential", _exponential, {"rate": 0.5}),
    ("stable", _stable, {"alpha": 1.5, "beta": 0.5}),
    ("stable", _stable, {"alpha": 0.6, "beta": -1.0}),
    ("stable", _stable, {"alpha": 1.0, "beta": 0.7}),
    ("stable", _stable, {"alpha": 0.99, "beta": 0.5, "parameterization": "S0"}),
]


def checks(device: str) -> Iterator[tuple[str, Check]]:
    for name, transform, parameters in _DRAWS:
        for dtype in FLOATS:
            label = ", ".join([f"random.{name}", *(f"{key}={value}" for key, value in parameters.items()), str(dtype)])
            yield label, functools.partial(_check_draw, name, transform, parameters, dtype, device)


def _check_draw(
    name: str, transform: Transform, parameters: dict[str, Any], dtype: torch.dtype, device: str, compare: bool
) -> list[Tensor]:
    got = getattr(random, name)(_COUNT, **parameters, seed=_SEED, dtype=dtype, device=device)
    if not compare:
        return [got]
    runs = transform(_philox(torch.arange(_COUNT // _RUN * _RUN).view(-1, _RUN)), **parameters)
    largest = torch.finfo(dtype).max
    want = torch.stack(runs, dim=1).flatten()[:_COUNT].clamp(-largest, largest)
    require_rounding("the sample", widened(got), want, dtype, slack=_SLACK)
    return [got]
