"""The random samplers."""

from .. import contestants as who
from ..case import Bar, Case

_VALUES = ((20_000_000,),)


def _sampler(name: str, numpy_method: str) -> Case:
    bars = [Bar(4, (who.TORCH, who.NUMPY))]
    return Case(name, f"20M {name} values", _VALUES, who.samplers(name, numpy_method), bars)


CASES = [
    _sampler("uniform", "random"),
    _sampler("normal", "standard_normal"),
    _sampler("exponential", "standard_exponential"),
    Case(
        "stable",
        "20M stable values",
        _VALUES,
        who.stable_samplers(),
        [Bar(20, (who.SCIPY,))],
        footprint=250,
        seconds=30,
    ),
]
