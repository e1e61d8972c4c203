"""PyTorch optimizers whose step runs in Go, on CPU vector units and Apple Metal."""

from . import functional, random
from ._optim.adam import Adam, AdamW, CPUAdam
from ._optim.adamax import Adamax
from ._optim.backward import step_in_backward
from ._optim.explain import explain
from ._optim.lion import Lion
from ._optim.sgd import SGD
from ._runtime.info import info
from ._version import __version__

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Adamax",
    "CPUAdam",
    "Lion",
    "__version__",
    "explain",
    "functional",
    "info",
    "random",
    "step_in_backward",
]
