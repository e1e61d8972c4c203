"""torch.optim under `patch`."""

import copy
import inspect
import pickle
import signal
import warnings
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from twinned import MATRICES, twins

import goptim
from goptim._cli.optimizers import OPTIMIZERS
from goptim._runtime import library
from support import (
    Subclass,
    assert_follows,
    assert_same,
    counting,
    handling,
    native,
    parameter,
    params_of,
    random_params,
    require_module,
    set_grads,
    snapshot,
    through_disk,
    train,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning:goptim")
NAMES = [name for name in OPTIMIZERS if hasattr(torch.optim, name)]
DENSE = [name for name in NAMES if name != "SparseAdam"]


def form_of(optimizer):
    """All about the state but its values."""
    states = [
        [(key, type(value), value.dtype, value.shape) for key, value in state.items()]
        for state in optimizer.state.values()
    ]
    return [sorted(state, key=str) for state in states], optimizer.state_dict()["param_groups"], vars(optimizer).keys()


def assert_close_to_torch(patched, plain):
    if isinstance(plain, torch.optim.Muon):  # it orthogonalises in bfloat16
        torch.testing.assert_close(snapshot(patched), snapshot(plain), rtol=0, atol=2e-3)
    else:
        assert_follows(patched, plain)


@pytest.mark.parametrize("name", DENSE)
def test_each_of_torchs_configurations(name):
    require_module("expecttest")
    with torch.backends.__allow_nonbracketed_mutation():
        database = require_module("torch.testing._internal.common_optimizers").optim_db
    entry = next(entry for entry in database if entry.optim_cls.__name__ == name)
    cases = [case.kwargs for case in entry.optim_inputs_func(device="cpu", dtype=torch.float32)]
    assert len(cases) >= 2
    for options in (options for options in cases if not options.get("capturable")):
        patched, plain = twins(lambda params, options=options: entry.optim_cls(params, **copy.deepcopy(options)))
        with goptim.patch(), native():
            train(patched, 3)
            assert {route.backend for route in goptim.explain(patched)} == {goptim.info().isa}
        train(plain, 3)
        assert_close_to_torch(patched, plain)
        assert form_of(patched) == form_of(plain)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, dtype) for name in DENSE for dtype in (torch.bfloat16, torch.float16, torch.float64)]
    + [(name, torch.complex64) for name in DENSE if name not in ("Adafactor", "Muon")],
    ids=str,
)
def test_state_has_torchs_keys_and_dtypes(name, dtype):
    options = {"SGD": {"momentum": 0.9}, "RMSprop": {"momentum": 0.9, "centered": True}}.get(name, {})
    params = [parameter(param.detach().t()) for param in random_params(dtype, shapes=MATRICES)]
    patched, plain = twins(lambda params: getattr(torch.optim, name)(params, **options), params)
    with goptim.patch():
        train(patched, 2)
    train(plain, 2)
    assert form_of(patched) == form_of(plain)


@settings(max_examples=20)
@given(name=st.sampled_from(DENSE), patched_steps=st.lists(st.booleans(), min_size=2, max_size=5))
def test_a_run_may_change_hands_at_any_step(name, patched_steps):
    mixed, plain = twins(getattr(torch.optim, name))
    for number, is_patched in enumerate(patched_steps):
        handle = goptim.patch() if is_patched else mock.Mock()
        with counting() as count:
            train(mixed, 1, number)
        mixed.load_state_dict(through_disk(mixed.state_dict()))
        handle.remove()
        assert (count.rows > 0) == is_patched
    train(plain, len(patched_steps))
    assert_close_to_torch(mixed, plain)


def test_classes_and_pickles_stay_torchs():
    classes, signature = dict(vars(torch.optim)), inspect.signature(torch.optim.AdamW.step)
    with goptim.patch(), native():
        optimizer = torch.optim.AdamW(random_params())
        train(optimizer, 1)
        assert dict(vars(torch.optim)) == classes
        assert inspect.signature(torch.optim.AdamW.step) == signature
        saved = pickle.dumps(optimizer)
        train(pickle.loads(saved), 1)
    assert b"goptim" not in saved


def test_it_reaches_steps_that_were_bound_before_and_lets_go_of_those_bound_during():
    class Early(torch.optim.Adam):
        pass

    def scheduled():
        optimizer = Early(random_params())
        return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1)

    before, scheduler = scheduled()
    with goptim.patch(), native(rows=8), warnings.catch_warnings():
        warnings.simplefilter("error")  # a scheduler warns if it missed the step
        during, _ = scheduled()
        train(before, 1)
        train(during, 1)
        scheduler.step()
    with native(rows=0):
        train(before, 1)
        train(during, 1)


def test_remove_restores_torch_once_every_handle_is_removed():
    optimizer = torch.optim.Adamax(random_params())
    members = dict(vars(torch.optim.Adamax))
    outer, inner = goptim.patch(), goptim.patch()
    inner.remove()
    inner.remove()
    with native(rows=4):
        train(optimizer, 1)
    outer.remove()
    with native(rows=0):
        train(optimizer, 1)
    assert dict(vars(torch.optim.Adamax)) == members
    assert goptim.explain(optimizer)[0] == ("0", "torch", "goptim.patch() is not on")


@pytest.mark.parametrize("takes_kernel", [True, False])
def test_hooks_and_the_closure_run_once(takes_kernel):
    class Unhooked(torch.optim.Adam):
        step = torch.optim.Adam.step.__wrapped__ if hasattr(torch.optim.Adam.step, "hooked") else torch.optim.Adam.step

    weight, calls = torch.ones(3), []
    param = (weight if takes_kernel else weight.as_subclass(Subclass)).requires_grad_()

    def closure():
        calls.append("closure")
        param.sum().backward()
        return 7

    with goptim.patch(), native(rows=int(takes_kernel)):
        optimizer = Unhooked([param])
        optimizer.register_step_pre_hook(lambda *_: calls.append("pre"))
        optimizer.register_step_post_hook(lambda *_: calls.append("post"))
        assert optimizer.step(closure=closure) == 7
    Unhooked([param])  # which must not wrap the step again
    optimizer.step(closure)
    assert calls == ["pre", "closure", "post"] * 2


def test_the_profiler_sees_the_optimizer():
    optimizer = torch.optim.AdamW(random_params())
    with goptim.patch(), native(), torch.profiler.profile() as profile:
        train(optimizer, 1)
        optimizer.zero_grad()
    names = [event.name for event in profile.events() if event.name.startswith("Optimizer")]
    assert names == ["Optimizer.step#AdamW.step", "Optimizer.zero_grad#AdamW.zero_grad"]


def test_zero_grad_drops_or_clears_the_gradients():
    param = parameter(torch.ones(2), 1.0)
    optimizer = torch.optim.AdamW([param])
    with goptim.patch():
        optimizer.zero_grad(set_to_none=False)
        assert param.grad.tolist() == [0, 0]
        optimizer.zero_grad()
    assert param.grad is None


def test_a_subclass_with_its_own_step_and_attributes():
    class Halving(torch.optim.AdamW):
        def step(self):
            self.max_grad_norm, self.rounding, self.state_dtype = 1e-9, "down", torch.int8
            super().step()
            self.param_groups[0]["lr"] /= 2

    patched, plain = twins(Halving)
    with goptim.patch(), native():
        train(patched, 3)
        assert "has a step of its own" in repr(goptim.explain(patched))
    train(plain, 3)
    assert_follows(patched, plain)


def test_a_key_that_names_an_option_of_ours_means_nothing():
    keys = {"bias_correction": False, "state_dtype": torch.int8, "max_grad_norm": 1e-3, "rounding": "up"}
    patched, plain = twins(lambda params: torch.optim.Adam([{"params": params, **keys}]))
    with goptim.patch(), native():
        train(patched, 2)
    train(plain, 2)
    assert_follows(patched, plain)


@pytest.mark.parametrize(
    ("name", "options"),
    [("SparseAdam", {}), ("Adagrad", {}), ("SGD", {}), ("SGD", {"momentum": 0.9, "nesterov": True})],
)
def test_sparse_gradients(name, options):
    def fit():
        torch.manual_seed(0)
        table = torch.nn.Embedding(20, 5, sparse=True)
        optimizer = getattr(torch.optim, name)(table.parameters(), lr=0.1, **options)
        for _ in range(3):
            optimizer.zero_grad()
            table(torch.randint(20, (12,))).square().sum().backward()
            optimizer.step()
        return optimizer

    with goptim.patch(), counting() as count:
        patched = fit()
    plain = fit()
    assert count.rows == (0 if options else 3)  # torch's momentum is a sparse tensor
    torch.testing.assert_close(params_of(patched), params_of(plain))
    torch.testing.assert_close(patched.state_dict()["state"], plain.state_dict()["state"])


def test_a_failure_after_the_write_is_not_followed_by_a_second_step():
    optimizer = torch.optim.AdamW([parameter(torch.ones(3), 1.0)], lr=0.1, weight_decay=0)
    kernel_step = library.step

    def step_and_fail(*arguments, **options):
        kernel_step(*arguments, **options)
        raise RuntimeError("late")

    with goptim.patch(), mock.patch.object(library, "step", step_and_fail), pytest.raises(RuntimeError, match="late"):
        optimizer.step()
    torch.testing.assert_close(optimizer.param_groups[0]["params"][0].detach(), torch.full((3,), 0.9))


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_with_an_overflow_in_the_first_step(fused):
    def fit(optimizer):
        scaler, params = torch.amp.GradScaler("cpu", init_scale=64), optimizer.param_groups[0]["params"]
        scaler.scale(torch.ones(()))
        for number in range(3):
            set_grads(params, number, scale=64 if number else float("inf"))
            scaler.step(optimizer)
            scaler.update()
        return [param.grad for param in params], scaler.get_scale()

    patched, plain = twins(lambda params: torch.optim.AdamW(params, fused=fused))
    with goptim.patch(), native(rows=4):
        got = fit(patched)
    assert_same(got, fit(plain))
    assert_follows(patched, plain)


def test_goptims_own_classes_keep_their_options():
    with goptim.patch(), native():
        optimizer = goptim.AdamW(random_params(torch.bfloat16))
        train(optimizer, 1)
    assert {state["exp_avg"].dtype for state in optimizer.state.values()} == {torch.float32}


def give_up(number, frame):
    raise RuntimeError("out of time")


@pytest.mark.parametrize("handler", [give_up, lambda *_: give_up(0, None)])
def test_an_error_from_a_signal_handler_reaches_the_program(handler):
    optimizer = torch.optim.AdamW([parameter(torch.ones(3), 1.0)])
    interrupted = mock.patch.object(library, "collect", lambda *_: signal.raise_signal(signal.SIGINT))
    with handling(handler=handler), goptim.patch(), interrupted, pytest.raises(RuntimeError, match="out of time"):
        optimizer.step()
    assert not optimizer.state


def test_an_unhashable_subclass_still_steps():
    class Unhashable(torch.optim.SGD):
        __hash__ = None

    weight = parameter(torch.ones(3), 1.0)
    with goptim.patch():
        Unhashable([weight], lr=0.5).step()
    assert weight.tolist() == [0.5] * 3
