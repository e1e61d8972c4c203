"""Steps each parameter during the backward pass, so that the gradients never exist all at once."""

import contextlib
import functools
import gc
import inspect
import sys
import traceback
import weakref
from collections import OrderedDict
from collections.abc import Iterator

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.utils.hooks import RemovableHandle

from .._runtime.tensors import is_fsdp1_shard
from .base import Group, NativeOptimizer
from .explain import unwrapped

# The attribute through which a parameter keeps its handle alive. The garbage collector cannot see through a
# hook, so a strong reference there would keep the model and the optimizer for good.
_OWNER = "_goptim_backward_steps"


class BackwardSteps:
    """The handle that `step_in_backward` returns."""

    def __init__(self, optimizer: NativeOptimizer) -> None:
        self._optimizer = optimizer
        self._hooks: dict[Tensor, RemovableHandle] = {}
        self._pauses = 0
        self._looked_for_wrappers = False
        self._scales_itself = getattr(optimizer, "_step_supports_amp_scaling", False)
        self._check_options()
        _refuse_wrappers(optimizer)
        try:
            self.attach()
        except BaseException:
            self.remove()
            raise
        optimizer._in_backward = self
        # This makes GradScaler show itself to step(), which can then refuse it by name.
        optimizer._step_supports_amp_scaling = True

    def remove(self) -> None:
        """Goes back to stepping in `step()`."""
        for param, hook in self._hooks.items():
            hook.remove()
            param.__dict__.pop(_OWNER, None)
        self._hooks.clear()
        if self._optimizer._in_backward is self:
            self._optimizer._in_backward = None
            self._optimizer._step_supports_amp_scaling = self._scales_itself

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Lets gradients accumulate. The next backward pass outside it steps with their sum."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    def attach(self) -> None:
        """Hooks the parameters that are not hooked yet."""
        for _, first, params in self._optimizer._everything():
            for position, param in enumerate(params, first):
                if param in self._hooks or not (param.is_floating_point() or param.is_complex()):
                    continue
                if isinstance(param.__dict__.get(_OWNER), BackwardSteps):
                    raise RuntimeError(
                        f"parameter {position} already steps in backward, with another optimizer: "
                        "remove() that handle first"
                    )
                # A frozen parameter may thaw later, and takes a hook only while it requires a gradient.
                trainable = param.requires_grad
                hook = functools.partial(_hook, weakref.ref(self), position)
                self._hooks[param] = param.requires_grad_().register_post_accumulate_grad_hook(hook)
                param.requires_grad_(trainable).__dict__[_OWNER] = self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Hooks stay behind when a parameter is copied or saved, and so does their owner."""
        return OrderedDict, ()

    def check_step(self, scaled: bool) -> None:
        if scaled:
            raise RuntimeError(
                "step_in_backward cannot work with GradScaler or div_scale: "
                "each parameter steps before the gradients can be unscaled and checked"
            )

    def _check_options(self) -> None:
        if self._optimizer.max_grad_norm is not None:
            raise ValueError("step_in_backward cannot work with max_grad_norm, which needs every gradient at once")
        if self._optimizer.defaults.get("differentiable"):
            raise ValueError("step_in_backward cannot work with differentiable=True")

    @_disable_dynamo
    def _step(self, position: int, param: Tensor) -> None:
        optimizer = self._optimizer
        if not self._looked_for_wrappers:  # the model may have been wrapped since
            _refuse_wrappers(optimizer)
            self._looked_for_wrappers = True
        if self._pauses or not (place := _place(optimizer, param, position)):
            return
        group, position = place
        self._check_options()
        _refuse_second_step(param, position)
        optimizer._advance([(group, position, [param])], 1.0)
        param.grad = None
        optimizer.__dict__["_opt_called"] = True  # or schedulers warn that they run before the optimizer


def _hook(owner: "weakref.ref[BackwardSteps]", position: int, param: Tensor) -> None:
    if steps := owner():
        steps._step(position, param)


def _place(optimizer: NativeOptimizer, param: Tensor, likely: int) -> tuple[Group, int] | None:
    """The parameter's group and position now: a load replaces the groups, and users move parameters between them."""
    runs = optimizer._everything()
    for group, first, params in runs:
        if 0 <= likely - first < len(params) and params[likely - first] is param:
            return group, likely
    places = ((group, at) for group, first, params in runs for at, other in enumerate(params, first) if other is param)
    return next(places, None)


def _refuse_second_step(param: Tensor, position: int) -> None:
    """Reentrant checkpointing nests backward passes, each of which delivers a part of a shared weight's gradient."""
    run_backward = torch.autograd.graph._engine_run_backward.__code__
    passes = [frame for frame, _ in traceback.walk_stack(inspect.currentframe()) if frame.f_code is run_backward]
    # The outermost pass keeps the record, which then ends with it.
    stepped = passes[-1].f_locals.setdefault("goptim_stepped", set()) if passes else set()
    if param in stepped:
        raise RuntimeError(
            f"step_in_backward got a second gradient for parameter {position} in one backward pass: "
            "checkpoint shared weights with use_reentrant=False"
        )
    stepped.add(param)


def _refuse_wrappers(optimizer: NativeOptimizer) -> None:
    if torch.distributed.is_available() and torch.distributed.is_initialized() and (name := _wrapper(optimizer)):
        raise RuntimeError(
            f"step_in_backward cannot work with {name}: "
            "each parameter would step before its gradient is averaged across ranks"
        )


def _wrapper(optimizer: NativeOptimizer) -> str | None:
    params = {param for group in optimizer.param_groups for param in group["params"]}
    if any(map(is_fsdp1_shard, params)):
        return "FullyShardedDataParallel (FSDP1)"
    # The others leave no mark on their parameters, so this looks for the wrappers themselves.
    engine = getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", ())
    gc.collect()
    for candidate in gc.get_objects():
        is_ddp = issubclass(type(candidate), torch.nn.parallel.DistributedDataParallel)
        if is_ddp and hasattr(candidate, "reducer") and not params.isdisjoint(candidate.parameters()):
            return "DistributedDataParallel (DDP)"
        if issubclass(type(candidate), engine) and vars(candidate).get("basic_optimizer") is optimizer:
            return "DeepSpeed"
    return None


def step_in_backward(opt: torch.optim.Optimizer) -> BackwardSteps:
    """Steps each parameter as soon as its gradient is complete, and frees the gradient.

    A later `opt.step()` finds no gradients and does nothing. Returns a handle with `remove()`, and with
    `paused()`, a context manager for accumulating gradients. It cannot work with global clipping, loss scaling,
    DDP, FSDP1 or DeepSpeed.
    """
    optimizer = unwrapped(opt)
    if optimizer._in_backward:
        raise RuntimeError("this optimizer already steps in backward: remove() the earlier handle first")
    return BackwardSteps(optimizer)
