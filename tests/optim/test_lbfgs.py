"""goptim's LBFGS, and torch's under `patch`, against torch's own."""

import contextlib
import copy
import doctest
import functools
import inspect
import itertools
import pickle
import sys
import warnings

import pytest
import torch

import goptim
from goptim._patch import tally
from goptim._runtime import recursion
from support import assert_same, through_disk

WOLFE = dict(line_search_fn="strong_wolfe")
SHAPES = ((), (0,), (7,), (33, 65), (2, 3, 4, 5))
TOLERANCES = {torch.float32: 2e-4, torch.float64: 1e-11}
needs_maximize = pytest.mark.skipif(
    "maximize" not in inspect.signature(torch.optim.LBFGS).parameters, reason="this torch's LBFGS cannot maximize"
)


class Fit:
    """A smooth convex problem, and an optimizer on it."""

    def __init__(self, cls, dtype=torch.float64, shapes=SHAPES, around=contextlib.nullcontext, **options):
        generator = torch.Generator().manual_seed(0)
        self.params = [torch.randn(shape, dtype=dtype, generator=generator).requires_grad_() for shape in shapes]
        self.scales = [0.1 + torch.rand(shape, generator=generator) for shape in shapes]
        self.optimizer = cls(self.params, **dict(max_iter=3, max_eval=9, history_size=4) | options)
        self.around, self.sign, self.evaluations = around, -1 if options.get("maximize") else 1, 0

    def closure(self):
        self.evaluations += 1
        self.optimizer.zero_grad()
        squares = (scale * param.abs().square() for scale, param in zip(self.scales, self.params, strict=True))
        loss = self.sign * sum((square + (1 + square).sqrt() - 1).sum() for square in squares)
        loss.backward()
        return loss.detach()

    def run(self, steps=3):
        with self.around():
            self.losses = [self.optimizer.step(self.closure) for _ in range(steps)]
        return self

    @property
    def state(self):
        return self.optimizer.state[self.params[0]]

    def outcome(self):
        return self.params, self.state, self.losses, self.evaluations


def ours(*arguments, **options):
    return Fit(goptim.LBFGS, *arguments, **options)


def patched(*arguments, **options):
    return Fit(torch.optim.LBFGS, *arguments, around=goptim.patch, **options)


def torchs(*arguments, **options):
    return Fit(torch.optim.LBFGS, *arguments, **options)


both = pytest.mark.parametrize("make", [ours, patched])


@pytest.fixture
def verdicts(monkeypatch):
    """What the library answered to each recursion: "" if it ran it."""
    answers, by_kernel = [], recursion.by_kernel
    monkeypatch.setattr(recursion, "by_kernel", lambda *call: answers.append(by_kernel(*call)) or answers[-1])
    return answers


@pytest.fixture
def on_the_kernel(verdicts):
    yield verdicts
    assert set(verdicts) == {""}


def assert_alike(got, want):
    tolerance = TOLERANCES[want.params[0].dtype.to_real()]
    torch.testing.assert_close(got.outcome(), want.outcome(), rtol=10 * tolerance, atol=tolerance)


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64, torch.complex128], ids=str)
@pytest.mark.parametrize("options", [dict(lr=0.5), WOLFE], ids=["fixed", "wolfe"])
def test_follows_torch_with_one_native_call_for_each_direction(make, dtype, options, on_the_kernel):
    got = make(dtype, **options).run(2)
    assert_alike(got, torchs(dtype, **options).run(2))
    assert (got.state["n_iter"], len(on_the_kernel), len(got.state["ro"])) == (6, 5, 4)


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)
@pytest.mark.parametrize("search", [{}, WOLFE], ids=["fixed", "wolfe"])
@pytest.mark.parametrize(
    "options",
    [
        dict(max_iter=20, max_eval=None, history_size=100),
        dict(max_iter=1, max_eval=25),
        dict(max_iter=9.0, max_eval=4, history_size=1),
        dict(lr=torch.tensor([0.25])),
        dict(lr=1e-30),
        dict(lr=30, max_eval=20),
        dict(max_iter=20, max_eval=99, tolerance_grad=0.1),
        dict(max_iter=20, max_eval=99, tolerance_change=0.05),
        dict(tolerance_grad=1e9),
        dict(shapes=[(5,)]),
        pytest.param(dict(maximize=True), marks=needs_maximize),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:goptim steps")
def test_everything_but_the_recursion_has_torchs_bits(make, dtype, search, options, monkeypatch):
    monkeypatch.setattr(recursion, "by_kernel", lambda *_: "this test forbids it")
    assert_same(make(dtype, **search, **options).run().outcome(), torchs(dtype, **search, **options).run().outcome())


@both
def test_a_closure_may_change_the_weights(make, on_the_kernel):
    def clamping(fit):
        def closure(plain=fit.closure):
            fit.params[3].detach().clamp_(-1, 1)
            return plain()

        fit.closure = closure
        return fit.run()

    assert_alike(clamping(make(**WOLFE)), clamping(torchs(**WOLFE)))


@both
def test_missing_and_sparse_gradients(make, on_the_kernel):
    def with_odd_gradients(fit):
        def closure(plain=fit.closure):
            loss = plain()
            fit.params[2].grad, fit.params[3].grad = None, fit.params[3].grad.to_sparse()
            return loss

        fit.closure = closure
        return fit.run()

    assert_alike(with_odd_gradients(make(lr=0.5)), with_odd_gradients(torchs(lr=0.5)))


def test_channels_last_on_several_threads(on_the_kernel, set_threads):
    set_threads(3)
    got, want = (make(shapes=[(4, 9, 16, 17)], lr=0.5) for make in (ours, torchs))
    got.params[0].data = got.params[0].data.contiguous(memory_format=torch.channels_last)
    assert_alike(got.run(), want.run())
    assert not got.params[0].grad.is_contiguous()


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations([ours, patched, torchs], 2)))
def test_checkpoints_swap(first, second, on_the_kernel):
    before, after, whole = first(**WOLFE).run(2), second(), torchs(**WOLFE).run(2)
    assert b"goptim" not in pickle.dumps(before.optimizer.state_dict())
    after.optimizer.load_state_dict(through_disk(before.optimizer.state_dict()))
    for param, saved in zip(after.params, before.params, strict=True):
        param.detach().copy_(saved)
    after.evaluations = before.evaluations
    assert_alike(after.run(1), whole.run(1))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda fit: pickle.loads(pickle.dumps(fit))])
def test_a_copy_goes_on_with_the_same_bits(duplicate, on_the_kernel):
    fit = ours(**WOLFE).run(1)
    assert_same(duplicate(fit).run().outcome(), fit.run().outcome())


def test_a_pickle_made_under_patch_is_torchs():
    fit = patched().run()
    with goptim.patch():
        assert b"goptim" not in pickle.dumps(fit.optimizer)
    assert vars(fit.optimizer).keys() == vars(torchs().run().optimizer).keys()


def test_it_has_torchs_arguments_and_none_of_ours():
    assert inspect.signature(goptim.LBFGS) == inspect.signature(torch.optim.LBFGS)
    for option in ("state_dtype", "rounding", "max_grad_norm", "offload", "lazy", "seed"):
        with pytest.raises(TypeError, match=option):
            ours(**{option: None})


@both
def test_hooks_fire_once_for_a_step(make, on_the_kernel):
    fit, fired = make(), []
    fit.optimizer.register_step_pre_hook(lambda *_: fired.append("before"))
    fit.optimizer.register_step_post_hook(lambda *_: fired.append("after"))
    fit.run(1)
    assert fired == ["before", "after"]


@pytest.mark.parametrize(
    ("base", "around"), [(goptim.LBFGS, contextlib.nullcontext), (torch.optim.LBFGS, goptim.patch)]
)
def test_a_subclass_keeps_its_view_of_the_gradient(base, around, on_the_kernel):
    def halving(base):
        buffer = torch.empty(0, dtype=torch.float64)

        def gather(self):
            return torch.div(base._gather_flat_grad(self), 2, out=buffer)

        return type("Halving", (base,), {"_gather_flat_grad": gather})

    assert_alike(Fit(halving(base), around=around).run(), Fit(halving(torch.optim.LBFGS)).run())


@both
def test_a_program_may_replace_torchs_line_search(make, on_the_kernel, monkeypatch):
    module, usual = sys.modules["torch.optim.lbfgs"], torchs(**WOLFE).run()
    monkeypatch.setattr(module, "_strong_wolfe", functools.partial(module._strong_wolfe, c2=0.01))
    got = make(**WOLFE).run()
    assert_alike(got, torchs(**WOLFE).run())
    assert got.evaluations > usual.evaluations


def test_16_bit_weights_take_torchs_operators_with_one_warning():
    with pytest.warns(UserWarning, match="torch's code: the gradient is bfloat16") as caught:
        got = ours(torch.bfloat16, lr=0.5).run()
    assert len(caught) == 1
    assert_same(got.outcome(), torchs(torch.bfloat16, lr=0.5).run().outcome())


def test_patch_leaves_a_history_that_no_kernel_takes_to_torch_quietly(verdicts):
    def strided(fit):
        changes = fit.run(1).state["old_dirs"]
        changes[-1] = changes[-1].repeat_interleave(2)[::2]
        return fit.run(1)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_alike(strided(patched()), strided(torchs()))
    assert verdicts == ["", "", "an entry of old_dirs is not contiguous on the CPU"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda fit: fit.optimizer.param_groups[0].update(line_search_fn="armijo"), "line_search_fn: 'armijo'"),
        (lambda fit: fit.optimizer.param_groups[0].update(history_size=0), "history_size: 0"),
        (lambda fit: fit.optimizer.add_param_group({"params": torch.zeros(1)}), "one parameter group, but has 2"),
        (lambda fit: fit.state.update(ours(shapes=[(5,)]).run().state), "for 5 weights, but the parameters have 2273"),
        (lambda fit: fit.state.pop("d"), "no direction"),
    ],
)
def test_a_bad_group_or_state_is_refused_before_the_closure_runs(spoil, message):
    fit = ours().run(1)
    spoil(fit)
    before = copy.deepcopy(fit.outcome())
    with pytest.raises(RuntimeError, match=message):
        fit.run(1)
    assert_same(fit.outcome(), before)


def test_a_step_needs_a_closure():
    with pytest.raises(TypeError, match="needs a closure"):
        ours().optimizer.step(None)


def test_a_closure_that_raises_leaves_a_state_that_can_go_on(on_the_kernel):
    fit = ours(**WOLFE)

    def stopping():
        if fit.evaluations == 1:
            raise KeyboardInterrupt
        return fit.closure()

    with pytest.raises(KeyboardInterrupt):
        fit.optimizer.step(stopping)
    assert fit.run(8).losses[-1] < 1e-3


def test_the_history_follows_a_new_size(on_the_kernel):
    fit = ours(lr=0.1).run(2)
    for size in (7, 2):
        fit.optimizer.param_groups[0]["history_size"] = size
        assert [len(fit.run(2).state[key]) for key in ("ro", "old_dirs", "old_stps")] == [size] * 3


@pytest.mark.parametrize(
    ("dtype", "kernel", "reason"),
    [
        (torch.float32, goptim.info().isa, ""),
        (torch.float64, goptim.info().isa, ""),
        (torch.float16, "", "a weight is torch.float16"),
    ],
)
def test_the_tally_counts_each_step_without_its_closure(dtype, kernel, reason, monkeypatch):
    fit = patched(dtype, lr=0.1)
    monkeypatch.setattr(tally, "clock", lambda: float(fit.evaluations))
    tally.clear()
    fit.run(2)
    entry = tally.Entry("torch.optim.LBFGS", kernel, reason)
    assert (dict(tally.counts), tally.seconds[entry]) == ({entry: 2}, 0)


def test_explain():
    def explained(fit):
        with fit.around():
            (backend,) = {route[1:] for route in goptim.explain(fit.optimizer)}
        return backend

    for make in (ours, patched):
        assert explained(make(torch.float32)) == (goptim.info().isa, "")
        assert explained(make(torch.bfloat16)) == ("torch", "a weight is torch.bfloat16")
    assert explained(ours(history_size=0))[0] == "refused"
    assert explained(torchs()) == ("torch", "goptim.patch() is not on")


def test_it_cannot_step_in_the_backward_pass():
    with pytest.raises(TypeError, match="LBFGS needs all"):
        goptim.step_in_backward(ours().optimizer)


def test_removing_the_patch_restores_torchs_step(verdicts):
    goptim.patch().remove()
    torchs().run()
    assert verdicts == []


def test_the_docstring_runs(on_the_kernel):
    assert doctest.testmod(sys.modules[goptim.LBFGS.__module__]) == (0, 6)
