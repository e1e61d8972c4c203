"""Other packages' classes step on our kernels under `patch`, once a probe has agreed, and stay theirs."""

import inspect
import pickle
import random
import subprocess
import sys
from unittest import mock

import pytest
import torch
from patched import ADOPTED, class_named, examples, made, steps_taken
from torch.optim.optimizer import register_optimizer_step_pre_hook

import goptim
from goptim._patch import probe
from support import assert_same, clones, counting, random_params, snapshot, train

LION = "lion_pytorch.Lion"


@pytest.fixture
def probes():
    with mock.patch.object(probe, "_verdict", wraps=probe._verdict) as verdict:
        yield verdict


def twins(cls, **options):
    params = random_params()
    return made(cls, params, **options), made(cls, clones(params), **options)


@pytest.mark.parametrize("name", ADOPTED)
def test_it_steps_on_the_kernels_and_stays_its_own(name):
    cls = class_named(name)
    for options in examples(name):
        patched, plain = twins(cls, **options)
        members = dict(vars(cls))
        with goptim.patch(), steps_taken() as taken:
            assert {route.backend for route in goptim.explain(patched)} == {goptim.info().isa}, goptim.explain(patched)
            with counting() as count:
                train(patched, 3)
            assert dict(vars(cls)) == members
            assert b"goptim" not in pickle.dumps(patched)
        train(plain, 3)
        assert (taken.on_kernels, count.rows) == (3, 3 * 4)
        torch.testing.assert_close(snapshot(patched), snapshot(plain))
        assert vars(patched).keys() == vars(plain).keys()
        assert patched.param_groups[0].keys() == plain.param_groups[0].keys()


def test_a_probe_fires_no_hook_and_draws_nothing(probes):
    optimizer, calls = made(class_named(LION), random_params()), []
    optimizer.register_step_post_hook(lambda *_: calls.append("own"))
    states = torch.get_rng_state(), random.getstate()
    with goptim.patch(), register_optimizer_step_pre_hook(lambda *_: calls.append("global")):
        train(optimizer, 1)
    assert (probes.call_count, calls) == (1, ["global", "own"])
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]


def test_each_optimizer_is_probed_and_again_when_an_option_changes_but_not_for_a_schedule(probes):
    groups = [{"params": [param], "lr": 0.1 / (1 + number)} for number, param in enumerate(random_params())]
    optimizer = made(class_named("schedulefree.AdamWScheduleFree"), groups)
    with goptim.patch(), steps_taken() as taken:
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
        for _ in range(4):
            train(optimizer, 1)
            schedule.step()
        assert probes.call_count == 1
        optimizer.param_groups[2]["eps"] = 1e-3
        train(optimizer, 2)
        assert probes.call_count == 2
        train(made(type(optimizer), random_params()), 1)
        assert probes.call_count == 3
    assert taken.on_kernels == 7


def test_an_option_that_keeps_changing_is_not_probed_for_ever(probes, monkeypatch):
    monkeypatch.setattr(probe, "_MOST_ROUNDS", 2)
    optimizer = made(class_named("schedulefree.AdamWScheduleFree"), random_params())
    with goptim.patch(), steps_taken() as taken:
        for _ in range(4):
            optimizer.param_groups[0]["eps"] *= 2
            train(optimizer, 1)
    assert (probes.call_count, taken.on_kernels) == (2, 2)
    assert taken.reasons == ["its options keep changing, and each change needs a probe"] * 2


@pytest.fixture
def release(tmp_path, monkeypatch):
    """Puts in a package's place one whose source has one change, and which is yet to be imported."""

    def install(name, old, new):
        entry = ADOPTED[name]
        source, package = inspect.getsource(inspect.getmodule(class_named(name))), entry.module.partition(".")[0]
        assert old in source
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").touch()
        (tmp_path / f"{entry.module.replace('.', '/')}.py").write_text(source.replace(old, new))
        monkeypatch.syspath_prepend(tmp_path)
        for module in (package, entry.module):
            monkeypatch.delitem(sys.modules, module)

    return install


SCHEDULE_FREE = "schedulefree.AdamWScheduleFree"
CHANGES = {
    "the decay": (LION, "lr * wd", "lr * wd * 1.01", "differ in the weights"),
    "a late step": (SCHEDULE_FREE, "sched = 1.0", "sched = 1.0 if k < 50_000 else 0.5", "differ in the weights"),
    "the first step": (SCHEDULE_FREE, "sched = 1.0", "sched = 1.0 if k else 0.5", "differ in the weights"),
    "the place of eps": (SCHEDULE_FREE, "_foreach_add_(denom, eps)", "_foreach_clamp_min_(denom, eps)", "the weights"),
    "a new key": (LION, "exp_avg = state[", "state['seen'] = True; exp_avg = state[", "the state's 'seen'"),
    "a group's key": (SCHEDULE_FREE, "group['k'] = k+1", "group['k'] = k+1; group['n'] = k", "the group's 'n'"),
    "the state's dtype": (LION, "zeros_like(p)", "zeros_like(p, dtype=torch.float64)", "the state's 'exp_avg'"),
    "noise": (LION, "lr * wd", "lr * wd + 0 * torch.rand(())", "it draws random numbers"),
    "Python's noise": (LION, "lr * wd", "lr * wd + 0 * __import__('random').random()", "draws random numbers"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_release_with_another_formula_is_left_alone(release, change):
    name, old, new, reason = CHANGES[change]
    release(name, old, new)
    with goptim.patch(), steps_taken() as taken:
        patched, plain = twins(class_named(name), lr=1e-5, weight_decay=0.01)
        torch.manual_seed(1)
        train(patched, 2)
        next_draw = torch.rand(())
        assert reason in goptim.explain(patched)[0].reason
        assert reason in " ".join(goptim.summary().split())
    torch.manual_seed(1)
    train(plain, 2)
    assert taken.on_kernels == 0
    assert_same([snapshot(patched), next_draw], [snapshot(plain), torch.rand(())])


def test_a_rate_of_0_proves_nothing_of_later_steps(release):
    release(LION, "lr * wd", "2 * lr * wd")
    with goptim.patch(), steps_taken() as taken:
        optimizer = class_named(LION)(random_params(), weight_decay=0.1)
        for rate in (0.0, 0.1):
            optimizer.param_groups[0]["lr"] = rate
            train(optimizer, 1)
    assert (taken.on_kernels, len(taken.reasons)) == (1, 1)


def test_the_programs_own_update_runs():
    optimizer = made(class_named(LION), random_params())
    with goptim.patch(), steps_taken() as taken:
        train(optimizer, 1)
        optimizer.update_fn = mock.Mock()
        train(optimizer, 1)
    assert (optimizer.update_fn.call_count, taken.reasons) == (4, ["it has its own update_fn"])


def test_schedule_free_keeps_its_modes_and_its_error():
    patched, plain = twins(class_named(SCHEDULE_FREE), warmup_steps=2)

    def fit(optimizer):
        for _ in range(2):
            optimizer.train()
            train(optimizer, 2)
            optimizer.eval()
        with pytest.raises(Exception, match="not in train mode"):
            optimizer.step(lambda: pytest.fail("the closure ran"))

    with goptim.patch(), steps_taken() as taken:
        fit(patched)
        assert goptim.explain(patched)[0].backend == goptim.info().isa
    fit(plain)
    assert taken.on_kernels == 4
    torch.testing.assert_close(snapshot(patched), snapshot(plain))


@pytest.mark.parametrize("stub", [None, mock.MagicMock()])
def test_a_stub_of_a_package_is_passed_over(stub):
    stubs = {entry.module: stub for entry in ADOPTED.values()}
    with mock.patch.dict(sys.modules, stubs), goptim.patch(), steps_taken() as taken:
        train(torch.optim.SGD(random_params()), 1)
    assert taken.on_kernels == 1


@pytest.mark.slow
def test_no_package_is_imported_for_a_program_that_does_not():
    packages = {entry.module.partition(".")[0] for entry in ADOPTED.values()}
    program = f"import goptim, sys; goptim.patch(); print(sys.modules.keys() & {packages})"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "set()\n"
