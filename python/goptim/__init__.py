"""PyTorch optimizers whose step runs in Go, on CPU vector units and Apple Metal."""

from ._cli.run import start_if_asked

start_if_asked()  # before the slow import of torch

# ruff: noqa: E402
from . import functional, random
from ._optim.adadelta import Adadelta
from ._optim.adafactor import Adafactor
from ._optim.adagrad import Adagrad
from ._optim.adam import Adam, AdamW, CPUAdam
from ._optim.adamax import Adamax
from ._optim.asgd import ASGD
from ._optim.backward import step_in_backward
from ._optim.explain import explain
from ._optim.lion import Lion
from ._optim.muon import Muon
from ._optim.nadam import NAdam
from ._optim.radam import RAdam
from ._optim.rmsprop import RMSprop
from ._optim.rprop import Rprop
from ._optim.schedule_free import AdamWScheduleFree
from ._optim.sgd import SGD
from ._optim.sparse_adam import SparseAdam
from ._patch.allocator import reuse_memory
from ._patch.clipping import clip_grad_norm_
from ._patch.handle import patch
from ._runtime.info import info
from ._version import __version__

__all__ = [
    "ASGD",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamWScheduleFree",
    "Adamax",
    "CPUAdam",
    "Lion",
    "Muon",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SparseAdam",
    "__version__",
    "clip_grad_norm_",
    "explain",
    "functional",
    "info",
    "patch",
    "random",
    "reuse_memory",
    "step_in_backward",
]
