"""PyTorch optimizers whose step runs in Go, on CPU vector units and Apple Metal."""

import importlib
from typing import TYPE_CHECKING, Any

from . import _runtime as _runtime  # it notes this process, to know a fork by
from ._version import __version__ as __version__

# Each name's module is imported when the name is first used. So `run` defines no optimizer that a program could see.
_MODULES = {
    "ASGD": "_optim.asgd",
    "LBFGS": "_optim.lbfgs",
    "SGD": "_optim.sgd",
    "Adadelta": "_optim.adadelta",
    "Adafactor": "_optim.adafactor",
    "Adagrad": "_optim.adagrad",
    "Adam": "_optim.adam",
    "AdamW": "_optim.adam",
    "AdamWScheduleFree": "_optim.schedule_free",
    "Adamax": "_optim.adamax",
    "CPUAdam": "_optim.adam",
    "Lamb": "_optim.lamb",
    "Lars": "_optim.lars",
    "Lion": "_optim.lion",
    "Muon": "_optim.muon",
    "MuonAdamW": "_optim.muon_adamw",
    "NAdam": "_optim.nadam",
    "Optimizer": "_optim.written",
    "RAdam": "_optim.radam",
    "RMSprop": "_optim.rmsprop",
    "RMSpropTF": "_optim.rmsprop_tf",
    "Rprop": "_optim.rprop",
    "Slot": "_program.slots",
    "SparseAdam": "_optim.sparse_adam",
    "TransformersAdafactor": "_optim.transformers_adafactor",
    "clip_grad_norm_": "_patch.clipping",
    "explain": "_optim.explain",
    "functional": "functional",
    "info": "_runtime.info",
    "load_ipython_extension": "_patch.program",
    "patch": "_patch.handle",
    "random": "random",
    "reuse_memory": "_patch.allocator",
    "step_in_backward": "_optim.backward",
    "summary": "_patch.summary",
    "unload_ipython_extension": "_patch.program",
}

if TYPE_CHECKING:
    from . import functional as functional
    from . import random as random
    from ._optim.adadelta import Adadelta as Adadelta
    from ._optim.adafactor import Adafactor as Adafactor
    from ._optim.adagrad import Adagrad as Adagrad
    from ._optim.adam import Adam as Adam
    from ._optim.adam import AdamW as AdamW
    from ._optim.adam import CPUAdam as CPUAdam
    from ._optim.adamax import Adamax as Adamax
    from ._optim.asgd import ASGD as ASGD
    from ._optim.backward import step_in_backward as step_in_backward
    from ._optim.explain import explain as explain
    from ._optim.lamb import Lamb as Lamb
    from ._optim.lars import Lars as Lars
    from ._optim.lbfgs import LBFGS as LBFGS
    from ._optim.lion import Lion as Lion
    from ._optim.muon import Muon as Muon
    from ._optim.muon_adamw import MuonAdamW as MuonAdamW
    from ._optim.nadam import NAdam as NAdam
    from ._optim.radam import RAdam as RAdam
    from ._optim.rmsprop import RMSprop as RMSprop
    from ._optim.rmsprop_tf import RMSpropTF as RMSpropTF
    from ._optim.rprop import Rprop as Rprop
    from ._optim.schedule_free import AdamWScheduleFree as AdamWScheduleFree
    from ._optim.sgd import SGD as SGD
    from ._optim.sparse_adam import SparseAdam as SparseAdam
    from ._optim.transformers_adafactor import TransformersAdafactor as TransformersAdafactor
    from ._optim.written import Optimizer as Optimizer
    from ._patch.allocator import reuse_memory as reuse_memory
    from ._patch.clipping import clip_grad_norm_ as clip_grad_norm_
    from ._patch.handle import patch as patch
    from ._patch.summary import summary as summary
    from ._program.slots import Slot as Slot
    from ._runtime.info import info as info
else:
    __all__ = [*(name for name in _MODULES if "ipython" not in name), "__version__"]

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{_MODULES[name]}")
        globals()[name] = module if _MODULES[name] == name else getattr(module, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
