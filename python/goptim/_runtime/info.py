"""What goptim runs on in this process."""

from dataclasses import dataclass

import torch

from .._version import __version__
from . import library as _library
from . import metal as _metal


@dataclass(frozen=True)
class Info:
    version: str
    isa: str
    threads: int
    metal: bool


def info() -> Info:
    """The version, the CPU instruction set in use, the number of threads, and whether Metal is available."""
    return Info(__version__, _library.isa(), torch.get_num_threads(), _metal.available())
