"""Makes other packages' optimizers step on our kernels, once a program imports them and a probe has agreed."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from torch.optim import Optimizer

from .._rules import lamb, lars, lion, rmsprop_tf
from .._rules.schedule_free import AdamWScheduleFree
from .._rules.transformers_adafactor import TransformersAdafactor
from .._runtime.torch_private import WRAPS_STEP, is_under_dynamo
from .._state.settings import Family, Group
from . import cells, guests, methods, probe
from .imports import after_import
from .originals import Code, module_of


class _Lion(lion.Lion):
    def hyperparameters(self, optimizer: Optimizer, group: Group) -> Group:
        held = vars(optimizer)
        return group | {"weight_decay": group["weight_decay"] / held["_init_lr"]} if held.get("decoupled_wd") else group


class _Class(NamedTuple):
    """The last three fields are those of a `guests.Host`."""

    module: str
    name: str
    family: Family
    stepping: Mapping[str, Any] = MappingProxyType({})
    state_like_weight: bool = True
    closure_has_grad: bool = True


CLASSES = (
    _Class("timm.optim.lamb", "Lamb", lamb.Lamb()),
    _Class("timm.optim.lars", "Lars", lars.Lars()),
    _Class("timm.optim.rmsprop_tf", "RMSpropTF", rmsprop_tf.RMSpropTF()),
    _Class(
        "transformers.optimization",
        "Adafactor",
        TransformersAdafactor(),
        state_like_weight=False,
        closure_has_grad=False,
    ),
    _Class("lion_pytorch.lion_pytorch", "Lion", _Lion()),
    _Class("schedulefree.adamw_schedulefree", "AdamWScheduleFree", AdamWScheduleFree(), stepping={"train_mode": True}),
)


def install() -> Callable[[], None]:
    """Returns a function that undoes it."""
    undo, waiting = contextlib.ExitStack(), {entry.module: entry for entry in CLASSES}

    def adopt_the_imported() -> bool:
        for entry in list(waiting.values()):
            cls = getattr(sys.modules.get(entry.module), entry.name, None)
            # A program may have put a stub there, and another thread may have come first.
            if isinstance(cls, type) and issubclass(cls, Optimizer) and waiting.pop(entry.module, None) is not None:
                _adopt(cls, entry, undo)
        return not waiting

    undo.callback(after_import({entry.module.partition(".")[0] for entry in CLASSES}, adopt_the_imported))
    _when_one_is_made(adopt_the_imported, undo)
    return undo.close


def _when_one_is_made(attempt: Callable[[], bool], undo: contextlib.ExitStack) -> None:
    """The module that brought torch in was half imported when `run` began, and no other import need follow."""
    original = getattr(Optimizer, WRAPS_STEP)

    @functools.wraps(original)
    def wrap_step(self: Optimizer) -> None:
        if not is_under_dynamo():
            attempt()
        original(self)

    undo.callback(setattr, Optimizer, WRAPS_STEP, original)
    setattr(Optimizer, WRAPS_STEP, wrap_step)


def _adopt(cls: type[Optimizer], entry: _Class, undo: contextlib.ExitStack) -> None:
    original = inspect.unwrap(cls.step)
    if module_of(original) != entry.module or list(inspect.signature(original).parameters) != ["self", "closure"]:
        return
    if cells.replace(cls.step, methods.innermost_step(original), undo):
        code = Code(entry.module.rpartition(".")[0], original, cls=cls)
        guests.PATCHED[cls] = guests.Host(entry.family, code, *entry[3:], doubt=probe.doubt)
        undo.callback(guests.PATCHED.pop, cls, None)
