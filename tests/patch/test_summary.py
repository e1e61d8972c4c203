"""The table of `goptim.summary()`, on a clock that moves only when a test moves it."""

import dataclasses
import doctest

import pytest
import torch
from summarised import fit, foreign, row, rows, weights

import goptim
from goptim._patch import handle, summary, tally
from goptim._runtime import library, sizes
from support import native

pytestmark = pytest.mark.usefixtures("clock")


def test_the_docstrings_example():
    assert doctest.testmod(summary)[:2] == (0, 5)


def test_before_anything_ran():
    text = goptim.summary()
    assert text.startswith("goptim: No optimizer stepped")
    assert repr(text) == text


def test_a_patched_class_and_both_kinds_of_clipping():
    small, large = weights(10), weights(200_000)
    with native(rows=3):
        fit(torch.optim.AdamW(large), 3)
    for params in (small, small, large):
        torch.nn.utils.clip_grad_norm_(params, 1)
    isa = goptim.info().isa
    assert row("torch.optim.AdamW") == dict(calls="3", time="0.0 ms", share="", state="1.6 MB", where=isa)
    assert [(one["calls"], one["where"]) for one in rows("clipping")] == [("2", "small-gradient loop"), ("1", isa)]


@pytest.mark.parametrize("by_keyword", [False, True])
def test_time_and_share_leave_out_the_closure(clock, by_keyword):
    def closure():
        clock.seconds += 4
        return "loss"

    optimizer = foreign(clock=clock)(weights())
    for _ in range(5):
        assert (optimizer.step(closure=closure) if by_keyword else optimizer.step(closure)) == "loss"
    where = "left alone: goptim does not patch this class"
    assert row("other.Plain") == dict(calls="5", time="5.0 s", share="24%", state="8.0 kB", where=where)
    assert "Shares are of the 21.0 s from" in goptim.summary()


def test_a_step_that_was_decorated_before_the_patch_is_timed(clock):
    for active in list(handle._handles):
        active.remove()
    optimizer = foreign(clock=clock)(weights())
    type(optimizer).step = torch.no_grad()(type(optimizer).step)
    with goptim.patch():
        fit(optimizer, 2)
    assert row("other.Plain")["time"] == "2.0 s"


def test_classes_that_share_a_name_stay_apart():
    fit(torch.optim.AdamW(weights()), 2)
    fit(foreign("AdamW")(weights()), 3)
    fit(goptim.AdamW(weights(), state_dtype=torch.bfloat16), 4)
    found = [row(f"{package}.AdamW") for package in ("torch.optim", "other", "goptim")]
    assert [(one["calls"], one["state"]) for one in found] == [("2", "8.0 kB"), ("3", "8.0 kB"), ("4", "4.0 kB")]
    assert found[2]["where"] == goptim.info().isa


def test_state_is_the_most_that_lived_at_once():
    together = [fit(torch.optim.Adagrad(weights())) for _ in range(2)]
    together.clear()
    for _ in range(3):
        fit(torch.optim.Adagrad(weights()))
    assert (row("torch.optim.Adagrad")["calls"], row("torch.optim.Adagrad")["state"]) == ("20", "8.0 kB")


@pytest.mark.parametrize("hooked", [False, True])
def test_each_step_is_counted_once(hooked):
    class Calling(torch.optim.SGD):
        def step(self):
            super().step()

    class Ignoring(torch.optim.SGD):
        def step(self):
            pass

    @dataclasses.dataclass(init=False)
    class Unhashable(torch.optim.SGD):
        pass

    class Wrapping(torch.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {})
            self.inner = torch.optim.Rprop(params)

        def step(self):
            self.inner.step()

    for kind in (Calling, Ignoring, Unhashable, Wrapping, torch.optim.SGD, goptim.SGD):
        optimizer = kind(weights())
        if hooked:
            optimizer.register_step_post_hook(lambda *_: None)
        fit(optimizer, 3)
    places = {entry.what.rpartition(".")[2]: entry.kernel or entry.reason for entry in tally.counts}
    isa = goptim.info().isa
    assert list(tally.counts.values()) == [3] * 6
    assert places == dict(
        Calling=isa, Ignoring="its own step does not call that of its parent class", Unhashable=isa, Rprop=isa, SGD=isa
    )
    assert "Wrapping" not in goptim.summary()


@pytest.mark.parametrize(("calls_step", "calls"), [(True, "3"), (False, "")])
def test_steps_in_the_backward_pass_are_timed(clock, monkeypatch, calls_step, calls):
    def slowly(*arguments, **options):
        clock.seconds += 1
        return kernel_step(*arguments, **options)

    params, kernel_step = weights() + weights(), library.step
    optimizer = goptim.Lion(params)
    goptim.step_in_backward(optimizer)
    monkeypatch.setattr(library, "step", slowly)
    for _ in range(3):
        sum(param.sum() for param in params).backward()
        if calls_step:
            optimizer.step()
    assert [row("goptim.Lion")[column] for column in ("calls", "time", "where")] == [calls, "6.0 s", goptim.info().isa]


def test_an_optimizer_that_never_stepped():
    torch.optim.NAdam(weights())
    assert row("torch.optim.NAdam")["calls"] == "0"


def test_counting_follows_the_patch():
    for one in list(handle._handles):
        one.remove()
    optimizer = fit(foreign()(weights()))
    with goptim.patch():
        fit(optimizer, 2)
    fit(optimizer)
    assert row("other.Plain")["calls"] == "2"


def test_a_closure_is_timed_through_an_optimizer_that_passes_it_on(clock):
    def closure():
        clock.seconds += 4

    inner = foreign(clock=clock)(weights())
    outer = type("Outer", (torch.optim.Optimizer,), {"step": lambda self, closure: inner.step(closure)})
    outer(weights(), {}).step(closure)
    assert row("other.Plain")["time"] == "1.0 s"


def test_sizes():
    shared, loop = torch.zeros(10), []
    loop.append(loop)
    assert sizes.bytes_of({"a": [shared, shared], "b": torch.eye(3).to_sparse(), "c": loop, "d": 5}) == 40 + 60
    assert [sizes.in_words(n) for n in (0, 999, 1000, 999_999, 655_360_000)] == [
        "0 B",
        "999 B",
        "1.0 kB",
        "1.0 MB",
        "655 MB",
    ]
