"""Under `patch` a program keeps its numbers, its state and its own code, and cannot see goptim."""

import contextlib
import functools
import os
import pickle
import subprocess
import sys
import textwrap
from unittest import mock

import pytest
import torch
from patched import CLASSES, class_named, examples, made, steps_taken
from torch.nn.utils import clip_grad
from torch.nn.utils import clip_grad_norm_ as imported_early
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import goptim
from goptim._patch import tally
from goptim._runtime import loader
from support import assert_same, clones, native, parameter, random_params, require_module, set_grads, snapshot, train

SETTINGS = {"lr": 1e-3, "eps": 1e-4}


def distance_moved(name, dtype, options):
    weight = parameter(torch.zeros(2, 2, dtype=dtype))
    optimizer = made(class_named(name), [weight], **options)
    for group in optimizer.param_groups:
        group.update({key: value for key, value in SETTINGS.items() if isinstance(group.get(key), float)})
    for _ in range(50):
        grad = torch.full_like(weight, 1e-4)
        weight.grad = grad.to_sparse() if name == "torch.SparseAdam" else grad
        optimizer.step()
    return abs(weight[0, 0].item())


@pytest.mark.parametrize("name", CLASSES)
def test_float16_weights_move_between_torchs_distance_and_float32s(name):
    for options in examples(name):
        torchs, wide = (distance_moved(name, dtype, options) for dtype in (torch.float16, torch.float32))
        with goptim.patch(), steps_taken() as taken:
            patched = distance_moved(name, torch.float16, options)
        if taken.on_kernels:  # 50 roundings to 11 bits may add up to 2.5%, and so may torch's
            least, most = sorted([torchs if torchs == torchs else wide, wide])
            assert 0.95 * least - 1e-7 <= patched <= 1.05 * most + 1e-7, options
        else:
            assert patched == pytest.approx(torchs, abs=0, nan_ok=True)


def test_adams_float16_moment_underflows_as_in_torch():
    with goptim.patch(), native(rows=50):
        assert 0.025 <= distance_moved("torch.Adam", torch.float16, {}) <= 0.0505


@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("momentum", [0, 0.9])
def test_the_programs_own_keys_in_the_state_are_kept(momentum, dtype, rounding):
    class Counting(torch.optim.SGD):
        def step(self):
            super().step()
            state = self.state[weight]
            state.setdefault("step", torch.zeros(())).add_(1)
            state.setdefault("compensation", torch.ones_like(weight))
            state.setdefault("momentum_buffer_scale", "mine")

    weight = parameter(torch.ones(3, dtype=dtype))
    optimizer = Counting([weight], momentum=momentum)
    with goptim.patch(rounding), native(rows=4):
        train(optimizer, 4)
    state = optimizer.state[weight]
    assert (state["step"], state["compensation"].tolist(), state["momentum_buffer_scale"]) == (4, [1] * 3, "mine")


def spy(owner, name, calls, wraps):
    original = getattr(owner, name)

    def replacement(*arguments, **keywords):
        calls.append(name)
        return original(*arguments, **keywords)

    return mock.patch.object(owner, name, functools.wraps(original)(replacement) if wraps else replacement)


def module(name):
    return sys.modules[f"torch.optim.{name}"]


HELPERS = [
    *((name, module(name.lower()), name.lower()) for name in ("Adam", "Adamax", "SGD", "RMSprop", "ASGD", "Rprop")),
    *((name, module(name.lower()), name.lower()) for name in ("NAdam", "RAdam", "Adagrad", "Adadelta")),
    ("AdamW", module("adam"), "adam"),
    ("AdamW", module("adam"), "_single_tensor_adam"),
    ("AdamW", module("adam"), "_get_value"),
    ("Adam", torch.optim.Adam, "_init_group"),  # once torch.compile has run, AdamW has a copy of its own
    ("AdamW", torch.optim.Optimizer, "_optimizer_step_code"),
    ("AdamW", torch.Tensor, "addcdiv_"),
    ("AdamW", torch, "is_complex"),
    ("Adafactor", module("_adafactor"), "_single_tensor_adafactor"),
    ("Muon", module("_muon"), "_zeropower_via_newtonschulz"),
    ("Muon", module("_muon"), "_adjust_lr"),
    ("SparseAdam", module("_functional"), "sparse_adam"),
]


@pytest.mark.parametrize("before_the_patch", [True, False])
@pytest.mark.parametrize(("name", "owner", "helper"), HELPERS, ids=[f"{one[0]}-{one[2]}" for one in HELPERS])
def test_a_helper_that_the_program_has_replaced_runs(name, owner, helper, before_the_patch):
    grad, calls = torch.ones(2, 3), []
    weight = parameter(torch.ones(2, 3), grad.to_sparse() if name == "SparseAdam" else grad)
    optimizer = getattr(torch.optim, name)([weight])
    with contextlib.ExitStack() as replaced, steps_taken() as taken:
        if before_the_patch:
            replaced.enter_context(spy(owner, helper, calls, wraps=True))
        with goptim.patch():
            if not before_the_patch:
                optimizer.step()
                replaced.enter_context(spy(owner, helper, calls, wraps=False))
            optimizer.step()
            assert helper in goptim.explain(optimizer)[0].reason
            replaced.close()
            optimizer.step()
    assert calls
    assert taken.on_kernels == 2 - before_the_patch
    assert [reason.endswith(f".{helper}") for reason in taken.reasons] == [True]


def test_a_method_on_the_instance_and_a_borrowed_step():
    params = random_params()
    optimizer, borrower, plain = torch.optim.Adam(params), torch.optim.Adam(clones(params)), torch.optim.SGD(params)
    optimizer._init_group = mock.Mock(return_value=False)
    borrower.param_groups[0].update(plain.defaults)
    borrower.step = functools.partial(torch.optim.SGD.step, borrower)
    borrower._init_group = functools.partial(torch.optim.SGD._init_group, borrower)
    with goptim.patch(), native(rows=0):
        train(optimizer, 1)
        train(borrower, 1)
    train(plain, 1)
    assert optimizer._init_group.called
    assert_same(snapshot(borrower), snapshot(plain))


class Listening(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.heard = set()

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        self.heard.add(function.__name__)
        return function(*arguments, **keywords or {})


def test_a_mode_sees_the_operators_but_a_default_device_is_no_such_mode():
    params = random_params()
    optimizer = torch.optim.Adam(params)
    with goptim.patch(), steps_taken() as taken:
        train(optimizer, 1)
        with Listening() as mode:
            torch.nn.utils.clip_grad_norm_(params, 1e6)
            optimizer.step()
        with FlopCounterMode(display=False):
            optimizer.step()
        with torch.device("cpu"):
            optimizer.step()
    assert {"addcdiv_", "clamp"} <= mode.heard
    assert (taken.on_kernels, len(taken.reasons)) == (2, 2)


@pytest.mark.parametrize(
    ("owner", "helper"), [(clip_grad, "_get_total_norm"), (clip_grad, "_clip_grads_with_norm_"), (torch, "clamp")]
)
def test_a_helper_of_clipping_that_the_program_has_replaced_runs(owner, helper):
    params, calls = random_params(), []
    set_grads(params, 0)
    with goptim.patch(), spy(owner, helper, calls, wraps=True):
        imported_early(params, 1e6)
    assert calls == [helper]


def test_a_wrapper_for_hooks_that_the_program_has_replaced_runs():
    calls = []

    def profile_hook_step(step):
        return functools.wraps(step)(lambda *arguments: (calls.append(1), step(*arguments)))

    replaced = mock.patch.object(torch.optim.Optimizer, "profile_hook_step", staticmethod(profile_hook_step))
    unhooked = (
        torch.optim.Rprop.step.__wrapped__ if hasattr(torch.optim.Rprop.step, "hooked") else torch.optim.Rprop.step
    )
    with mock.patch.object(torch.optim.Rprop, "step", unhooked), goptim.patch(), replaced, native():
        train(torch.optim.Rprop(random_params()), 3)
    assert len(calls) == 3


@pytest.mark.parametrize("function", ["clip_grad_norm_", "get_total_norm", "clip_grads_with_norm_"])
def test_torchs_clipping_functions_stay_the_same_objects(function):
    before = getattr(torch.nn.utils, function)
    with goptim.patch():
        assert getattr(torch.nn.utils, function) is before
        assert pickle.loads(saved := pickle.dumps(before)) is before
    assert b"goptim" not in saved


PROGRAM = """
    import pickle, sys
    import cloudpickle, torch
    from lightning.pytorch.cli import LightningCLI
    from lightning.pytorch.demos.boring_classes import BoringModel
    from torch.nn.utils import clip_grad_norm_

    def stepped(cls):
        optimizer = cls([torch.ones(2, requires_grad=True)])
        for _ in range(2):
            optimizer.param_groups[0]["params"][0].sum().backward()
            optimizer.step()
        return optimizer

    class WithStep(torch.optim.RMSprop):
        def step(self):
            return super().step()

    class Inheriting(torch.optim.Adamax):
        pass

    class FromScratch(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {})

        def step(self):
            pass

    optimizers = [stepped(cls) for cls in (WithStep, Inheriting, FromScratch, torch.optim.Adamax, torch.optim.AdamW)]
    held = torch.optim.AdamW.step
    things = [optimizers, clip_grad_norm_, torch.nn.utils.clip_grad_norm_, lambda optimizer: held(optimizer)]
    open(sys.argv.pop(), "wb").write(cloudpickle.dumps(things))

    quiet = ["--trainer.logger=false", "--trainer.enable_checkpointing=false", "--trainer.accelerator=cpu"]
    LightningCLI(BoringModel, args=["fit", "--optimizer=AdamW", "--trainer.max_steps=3", *quiet])

    def below(cls):
        return [cls, *(one for subclass in cls.__subclasses__() for one in below(subclass))]

    assert not [cls for cls in below(torch.optim.Optimizer) if cls.__module__.startswith("goptim")]
"""


@pytest.mark.integration
def test_run_defines_no_optimizer_and_nothing_saved_under_it_names_goptim(tmp_path):
    for name in ("cloudpickle", "jsonargparse", "lightning"):
        require_module(name)
    (tmp_path / "program.py").write_text(textwrap.dedent(PROGRAM))
    line = [sys.executable, "-m", "goptim", "run", "program.py", "saved"]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert any("torch.optim.AdamW" in row and goptim.info().isa in row for row in done.stderr.splitlines())
    saved = (tmp_path / "saved").read_bytes()
    for folder in (sys.prefix, *torch.__path__, tmp_path):  # a path may hold any word
        saved = saved.replace(os.fsencode(folder), b"")
    assert b"goptim" not in saved
    optimizers, *_ = pickle.loads((tmp_path / "saved").read_bytes())
    for optimizer in optimizers:
        optimizer.step()


class OnMps(torch.nn.Parameter):
    """A stand-in that only says that it is there."""

    is_cpu, is_mps = False, True
    device = torch.device("mps")


@pytest.mark.parametrize("place", [0, 1])
def test_a_step_on_mps_is_torchs_with_its_counters_where_torch_put_them(place):
    params = [parameter(torch.ones(3), 1.0)]
    params.insert(place, OnMps(torch.ones(3)))
    params[place].grad = torch.ones(3)
    optimizer = torch.optim.AdamW(params, fused=True)
    for param in params:
        moments = {key: torch.zeros(3) for key in ("exp_avg", "exp_avg_sq")}
        optimizer.state[param] = {"step": torch.zeros((), device="meta"), **moments}
    counters = [state["step"] for state in optimizer.state.values()]
    tally.clear()
    # Torch's function is replaced only so that it does not look for the device. The reason shows that we left before.
    with (
        goptim.patch(),
        mock.patch.object(module("adam"), "adam") as torchs,
        mock.patch.object(loader, "obstacle") as go,
    ):
        optimizer.step()
    assert (torchs.call_count, go.call_count) == (1, 0)
    assert [entry.reason for entry in tally.counts] == ["the weight is on mps"]
    assert all(state["step"] is counter for state, counter in zip(optimizer.state.values(), counters, strict=True))


@pytest.mark.parametrize("options", [{}, dict(weight_decay=0.1), dict(maximize=True), dict(foreach=False)], ids=str)
def test_a_nesterov_step_leaves_the_gradients_as_torch_does(options):
    params = random_params()
    set_grads(params, 0)
    twins, settings = clones(params), dict(lr=0.1, momentum=0.9, nesterov=True, foreach=True) | options
    torch.optim.SGD(twins, **settings).step()
    with goptim.patch(), steps_taken() as taken:
        torch.optim.SGD(params, **settings).step()
    assert taken.on_kernels == bool(options)
    assert_same([param.grad for param in params], [twin.grad for twin in twins])
