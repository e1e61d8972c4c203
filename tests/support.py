"""What the tests share: proof that a kernel ran, tolerances, skips, and small builders."""

import contextlib
import copy
import functools
import gc
import importlib.util
import inspect
import io
import math
import os
import shutil
import signal
import types
from unittest import mock

import pytest
import torch

import goptim
from goptim._cli.optimizers import OPTIMIZERS, ready, rule_of
from goptim._runtime import library as _library
from goptim._step import torch_path as _fallback

# The table that drives the shared tests: each class that steps dense gradients element by element, with each of its
# examples. A new class joins it by itself.
_DENSE = {name: cls for name, cls in OPTIMIZERS.items() if not cls._family.dense_error}
ELEMENTWISE = [name for name, cls in _DENSE.items() if rule_of(cls, {}).element_wise]
VARIANTS = [(name, options) for name in ELEMENTWISE for options in OPTIMIZERS[name]._family.examples]
PACKAGES = {"Lion": "lion_pytorch", "AdamWScheduleFree": "schedulefree"}  # the references that torch lacks

RULES = ("AdamW", "Adam", "Adamax")  # those with Adam's options and state, for tests that name them
MOMENT_SETS = (("AdamW", {}), ("Adam", {"amsgrad": True}), ("Adamax", {}))  # a rule for each set of moments
NARROW = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, *NARROW)

# For a few steps on values near 1. The 16-bit ones allow one unit in the last place.
TOLERANCES = {
    torch.float64: dict(rtol=1e-12, atol=1e-13),
    torch.float32: dict(rtol=2e-6, atol=1e-6),
    torch.float16: dict(rtol=2**-10, atol=1e-6),
    torch.bfloat16: dict(rtol=2**-7, atol=1e-6),
}


def missing(what):
    """Skips the test for want of a tool, or fails it in CI, where every tool is installed."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")


def require_module(name):
    if importlib.util.find_spec(name.partition(".")[0]) is None:
        missing(f"the module {name}")
    return importlib.import_module(name)


def require_tool(name):
    return shutil.which(name) or missing(f"the program {name}")


@contextlib.contextmanager
def counting():
    """Counts the parameters that kernels stepped (`rows`), and those that torch's path stepped (`by_torch`)."""
    count = types.SimpleNamespace(rows=0, by_torch=0)
    kernel_step, torch_step = _library.step, _fallback.step

    def counted_kernel(sections, *arguments, **options):
        norm = kernel_step(sections, *arguments, **options)
        if norm is None or (isinstance(norm, _library.Norm) and math.isfinite(norm.value)):
            count.rows += sum(len(section.rows) for section in sections)
        return norm

    def counted_torch(works, *arguments):
        count.by_torch += len(works)
        torch_step(works, *arguments)

    with mock.patch.object(_library, "step", counted_kernel), mock.patch.object(_fallback, "step", counted_torch):
        yield count


@contextlib.contextmanager
def native(rows=None):
    """Fails unless kernels stepped some parameters (or exactly `rows`) inside it, and torch's path stepped none."""
    with counting() as count:
        yield count
    assert count.by_torch == 0, "torch's path ran"
    assert count.rows > 0 if rows is None else count.rows == rows, f"kernels stepped {count.rows} parameters"


def assert_close(got, want, dtype=None):
    """Equal within the tolerance of `dtype`, by default that of `got`."""
    wide = torch.complex128 if got.is_complex() else torch.float64
    tolerance = TOLERANCES[(dtype or got.dtype).to_real()]
    torch.testing.assert_close(got.detach().cpu().to(wide), want.detach().cpu().to(wide), **tolerance)


def assert_same(got, want):
    """Equal values and dtypes, through any nesting of lists and dicts."""
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True, check_device=False)


def parameter(values, grad=None):
    """A parameter on the memory of `values`. Its gradient, if a number, is that number throughout."""
    param = torch.nn.Parameter(values)
    if isinstance(grad, torch.Tensor):
        param.grad_dtype = grad.dtype
        param.grad = grad
    elif grad is not None:
        param.grad = torch.full_like(values, grad)
    return param


def clones(params):
    return [parameter(p.detach().clone(), None if p.grad is None else p.grad.clone()) for p in params]


def reference_class(rule):
    return getattr(require_module(PACKAGES[rule]) if rule in PACKAGES else torch.optim, rule)


def build(rule, params, **options):
    """Our optimizer, ready to step."""
    return ready(getattr(goptim, rule)(params, **options))


def reference(rule, params, **options):
    """The per-tensor loop of torch, or of the rule's own package: the oracle."""
    theirs = reference_class(rule)
    if "foreach" in inspect.signature(theirs).parameters:
        options |= {"foreach": False}
    return ready(theirs(params, **options))


def declaration(rule, options):
    """The Go rule that these options choose."""
    return rule_of(OPTIMIZERS[rule], options)


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def set_grads(params, seed, scale=1.0):
    """Normal gradients that depend on the seed and the shapes alone."""
    generator = torch.Generator().manual_seed(seed)
    for param in params:
        values = torch.randn(param.shape, generator=generator, dtype=torch.promote_types(param.dtype, torch.float32))
        param.grad = (values * scale).to(param.device, param.dtype)


def train(optimizer, steps, first=0, scale=1.0):
    for seed in range(first, first + steps):
        set_grads(params_of(optimizer), seed, scale)
        optimizer.step()


def snapshot(optimizer):
    """A copy of every weight and all state, for `assert_same`."""
    return [(p.detach().clone(), copy.deepcopy(optimizer.state.get(p, {}))) for p in params_of(optimizer)]


def assert_follows(ours, *theirs):
    """The same state keys, and weights and state within the tolerance of each dtype."""
    wanted = [entry for optimizer in theirs for entry in snapshot(optimizer)]
    for (weight, state), (want_weight, want_state) in zip(snapshot(ours), wanted, strict=True):
        assert_close(weight, want_weight)
        assert state.keys() == want_state.keys()
        for key, value in state.items():
            assert_close(value, want_state[key])


def through_disk(checkpoint):
    file = io.BytesIO()
    torch.save(checkpoint, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def random_params(dtype=torch.float32, device="cpu", shapes=((), (7,), (33, 65), (2, 3, 4, 5))):
    wide = torch.promote_types(dtype, torch.float32)
    return [parameter(torch.randn(shape, dtype=wide).to(device, dtype)) for shape in shapes]


def pair(rule, params, **options):
    """Our optimizer on the parameters, and the oracle on copies of them."""
    return build(rule, params, **options), reference(rule, clones(params), **options)


def assert_step_matches_torch(optimizer):
    """Steps, and compares with torch's step from the same values, widened as the arithmetic is."""
    oracles = []
    for group in optimizer.param_groups:
        for param in group["params"]:
            dtypes = [param.dtype, getattr(param.grad, "dtype", param.dtype), optimizer.state_dtype or torch.float32]
            wide = functools.reduce(torch.promote_types, dtypes, torch.float32)
            grad = None if param.grad is None else param.grad.to("cpu", wide).contiguous()
            twin = parameter(param.detach().to("cpu", wide, copy=True).contiguous(), grad)
            oracle = reference(type(optimizer).__name__, [group | {"params": [twin], "foreach": False}])
            for key, value in optimizer.state.get(param, {}).items():
                oracle.state[twin][key] = value.to("cpu", value.dtype if key == "step" else wide, copy=True)
            oracle.step()
            oracles.append(oracle)
    optimizer.step()
    assert_follows(optimizer, *oracles)


@contextlib.contextmanager
def refused(optimizer, error, match):
    """Fails unless the body raises, and leaves the weights and the state as they were."""
    before, keys = snapshot(optimizer), len(optimizer.state)
    with pytest.raises(error, match=match):
        yield
    assert_same(snapshot(optimizer), before)
    assert len(optimizer.state) == keys


@contextlib.contextmanager
def handling(number=signal.SIGINT, handler=signal.default_int_handler):
    """For a handler that raises. The collector is off, since Python drops an error in its callbacks and finalizers."""
    previous, was_collecting = signal.signal(number, handler), gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        signal.signal(number, previous)
        if was_collecting:
            gc.enable()


class Subclass(torch.Tensor):
    """One that goptim does not know, and so steps through torch's path."""

    def new_empty(self, *arguments, **options):  # deepcopy needs it
        return super().new_empty(*arguments, **options).as_subclass(Subclass)
