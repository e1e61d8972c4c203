"""Steps each parameter during the backward pass, so that the gradients never exist all at once."""

import contextlib
import functools
import threading
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .._patch import bystanders, late_clipping, tally
from .._runtime.torch_private import forget_accumulate_hooks, mark_as_stepped, outside_graph, set_scales_itself
from .._state.settings import Group
from .._step import clip
from . import frameworks
from .base import NativeOptimizer
from .passes import Pass
from .wrappers import inside_framework

_TETHER = "_goptim_backward_steps"

_Places = dict[Tensor, tuple[Group, int]]  # each parameter's group, and its position in the optimizer


class _Round(NamedTuple):
    """What is decided once for each backward pass."""

    backward: Pass
    places: _Places
    accumulating: bool


class _Tether:
    """An attribute through which a parameter keeps its handle alive.

    The garbage collector cannot see through a hook, so a strong reference there would keep the model for good.
    """

    def __init__(self, steps: "BackwardSteps", param: Tensor) -> None:
        self._steps = steps
        self._param = param

    def __del__(self) -> None:
        # A load or a cast that swaps tensors gives the parameter's hooks and attributes to a temporary.
        self._steps._restore_hook(self._param)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Hooks stay behind when a parameter is copied or saved, and so does their owner."""
        return OrderedDict, ()


class BackwardSteps:
    """The handle that `step_in_backward` returns."""

    def __init__(self, optimizer: NativeOptimizer, *, prepared: bool, local: bool) -> None:
        self._optimizer = optimizer
        self._prepared = prepared  # by Accelerate
        self._local = local
        self._lock = threading.RLock()  # each GPU's hooks run on a thread of its own
        self._hooks: dict[Tensor, RemovableHandle] = {}
        self._pauses = 0
        self._rounds: list[_Round] = []
        self._iteration: set[Tensor] = set()  # what has stepped in it
        self._stepped: set[Tensor] = set()  # since the last step()
        self._stepped_twice = False
        self._warned_of_passes = False
        self._looked_for_clipping = False
        self._check_options()
        places = _places(optimizer)
        frameworks.refuse_averaging(optimizer, places, local=local)
        try:
            for param in places:
                self._hook(param)
        except BaseException:
            self.remove()
            raise
        optimizer._in_backward = self
        clip.early_steppers.add(self)
        # This makes GradScaler show itself to step(), which can then refuse it by name.
        self._scaled_itself = set_scales_itself(optimizer, True)
        optimizer._review_restored()

    def remove(self) -> None:
        """Goes back to stepping in `step()`."""
        while self._hooks:
            param, hook = self._hooks.popitem()
            hook.remove()
            param.__dict__.pop(_TETHER, None)
        if self._optimizer._in_backward is self:
            clip.early_steppers.discard(self)
            self._optimizer._in_backward = None
            self._optimizer._end_iteration()
            set_scales_itself(self._optimizer, self._scaled_itself)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Lets gradients accumulate. The next backward pass outside it steps with their sum."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    def attach(self) -> None:
        """Hooks the group that was just added."""
        for param in self._optimizer.param_groups[-1]["params"]:
            self._hook(param)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Hooks stay behind when a model that holds its handle is copied or saved."""
        return OrderedDict, ()

    def check_step(self, scaled: bool) -> None:
        """Runs in each `step()`, which is where a training loop shows what it expected."""
        if scaled:
            raise RuntimeError(
                "step_in_backward cannot work with GradScaler or div_scale: "
                "each parameter steps before the gradients can be unscaled and checked"
            )
        for param in list(self._hooks):
            self._restore_hook(param)  # for a swap whose other tensor is still alive
        self._stepped.clear()
        self._iteration.clear()
        if self._stepped_twice and not self._warned_of_passes:
            self._warned_of_passes = True
            warnings.warn(
                "step_in_backward stepped in each of several backward passes since the last step(), so their "
                "gradients were not accumulated: run all but the last inside the handle's paused()",
                stacklevel=2,
            )
        if not self._looked_for_clipping:
            self._looked_for_clipping = True
            if setting := frameworks.clipping_setting():
                warnings.warn(
                    f"step_in_backward frees each gradient as it steps, so {setting} clips nothing and any gradient "
                    "norm that is logged is wrong: set it to 0, or do without step_in_backward",
                    stacklevel=2,
                )

    def has_stepped(self, param: Tensor) -> bool:
        return param in self._stepped

    def _check_options(self) -> None:
        restored = self._optimizer._restored.keys() - vars(self._optimizer).keys()  # which are left out instead
        if "max_grad_norm" not in restored and self._optimizer._groups().call().max_norm:
            raise ValueError("step_in_backward cannot work with max_grad_norm, which needs every gradient at once")
        if self._optimizer.defaults.get("differentiable"):
            raise ValueError("step_in_backward cannot work with differentiable=True")

    def _hook(self, param: Tensor) -> None:
        if param in self._hooks or not (param.is_floating_point() or param.is_complex()):
            return
        if isinstance(param.__dict__.get(_TETHER), _Tether):
            _, position = _places(self._optimizer)[param]
            raise RuntimeError(
                f"parameter {position} already steps in backward, with another optimizer: remove() that handle first"
            )
        # A frozen parameter may thaw later, and takes a hook only while it requires a gradient.
        trainable = param.requires_grad
        param.requires_grad_()
        self._hooks[param] = param.register_post_accumulate_grad_hook(functools.partial(_call, weakref.ref(self)))
        param.requires_grad_(trainable)
        param.__dict__[_TETHER] = _Tether(self, param)

    def _restore_hook(self, param: Tensor) -> None:
        if _TETHER not in param.__dict__ and param in self._hooks:
            self._hooks.pop(param).remove()
            forget_accumulate_hooks(param)
            self._hook(param)

    def _round(self) -> _Round:
        for started in self._rounds:
            if started.backward.is_running():
                return started
        # Between passes a load replaces the groups, users move parameters between them, and models get wrapped.
        places = _places(self._optimizer)
        frameworks.refuse_averaging(self._optimizer, places, local=self._local)
        late_clipping.guard_accelerate()
        # A nested pass whose hooks run on another thread looks like a new one, but is of the same iteration.
        if not any(other.backward.is_open() or other.backward.may_be_nested for other in self._rounds):
            self._iteration.clear()
        started = _Round(Pass(), places, frameworks.is_accumulating(prepared=self._prepared))
        started.backward.follow_running_task()
        self._rounds = [started, *(other for other in self._rounds if other.backward.is_open())]
        return started

    @outside_graph
    def _step(self, param: Tensor) -> None:
        backward, places, accumulating = self._round()
        if self._pauses or accumulating:
            self._optimizer._end_iteration()  # a step() that takes these gradients is another iteration
            return
        if param not in places:
            return
        group, position = places[param]
        if not backward.stepped:
            self._check_options()
        if param in backward.stepped:
            # Reentrant checkpointing nests passes, each of which delivers a part of a shared weight's gradient.
            raise RuntimeError(
                f"step_in_backward got a second gradient for parameter {position} in one backward pass: "
                "checkpoint shared weights with use_reentrant=False"
            )
        if param in self._iteration or not self._iteration:
            self._iteration.clear()
            self._optimizer._end_iteration()
        started = tally.clock()
        self._optimizer._advance([(group, position, [param])])
        bystanders.record_part_of_step(self._optimizer, started)
        param.grad = None
        backward.stepped.add(param)
        self._iteration.add(param)
        self._stepped_twice |= param in self._stepped
        self._stepped.add(param)
        mark_as_stepped(self._optimizer)


def _call(owner: "weakref.ref[BackwardSteps]", param: Tensor) -> None:
    steps = owner()
    if steps is not None:
        with steps._lock:
            steps._step(param)


def _places(optimizer: NativeOptimizer) -> _Places:
    places: _Places = {}
    members = ((group, param) for group in optimizer.param_groups for param in group["params"])
    for position, (group, param) in enumerate(members):
        places.setdefault(param, (group, position))
    return places


def step_in_backward(opt: torch.optim.Optimizer, local: bool = False) -> BackwardSteps:
    """Steps each parameter as soon as its gradient is complete, and frees the gradient.

    A later `opt.step()` finds no gradients and does nothing. Returns a handle with `remove()`, and with
    `paused()`, a context manager for accumulating gradients. Trainer and Accelerate accumulate without it.
    It cannot work with global clipping, loss scaling, DDP, FSDP1 or DeepSpeed.

    Where a process group exists it takes only DTensors, unless `local` says that nothing averages these gradients.
    """
    optimizer = inside_framework(opt)
    if optimizer._in_backward:
        raise RuntimeError("this optimizer already steps in backward: remove() the earlier handle first")
    return BackwardSteps(optimizer, prepared=hasattr(opt, "gradient_state"), local=local)
