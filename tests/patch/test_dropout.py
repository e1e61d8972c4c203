"""Under `patch`, `bernoulli_` draws torch's own bits with a vector kernel, and leaves the generator as torch would."""

import contextlib
import math
import struct
import subprocess
import sys
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import goptim
from goptim._patch import dropout, tally
from goptim._patch.dropout import FEWEST
from goptim._runtime import loader
from support import assert_same

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="torch draws every mask there")

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.bool, torch.uint8, torch.int64]
ORIGINAL = dropout._OVERRIDE.original


@contextlib.contextmanager
def patched(drawn, reason=None):
    """Fails unless the kernel drew so many masks inside it, and anything left to torch was for that reason."""
    tally.clear()
    with goptim.patch():
        yield
    counts = {entry: count for entry, count in tally.counts.items() if entry.what == tally.DROPOUT}
    assert counts.pop((tally.DROPOUT, goptim.info().isa, ""), 0) == drawn
    assert [reason in entry.reason for entry in counts] == [True] if reason else not counts


def assert_unchanged(work, drawn, reason=None):
    """The work's result, the default generator's state and its next draws are those without the patch."""

    def seeded():
        torch.manual_seed(3)
        return work(), torch.get_rng_state(), torch.randn(3)

    want = seeded()
    with patched(drawn, reason):
        assert_same(seeded(), want)


def mask(length=FEWEST, p=0.9, **options):
    return torch.empty(length).bernoulli_(p, **options)


@pytest.fixture
def unchecked():
    dropout._checked_layout.cache_clear()
    yield
    dropout._checked_layout.cache_clear()


@given(
    dtype=st.sampled_from(DTYPES),
    length=st.integers(FEWEST, 3 * FEWEST) | st.sampled_from([14 * 312, 300_000]),
    p=st.floats(0, 1) | st.sampled_from([0, 1, 0.9, 1 - 2**-53]),
    words_before=st.integers(0, 700) | st.just(624),
)
def test_any_mask_is_torchs(dtype, length, p, words_before):
    def work():
        torch.rand(words_before)
        fenced = torch.full((length + 2,), 7).to(dtype)
        fenced[1:-1].bernoulli_(p)
        return fenced

    assert_unchanged(work, drawn=1)


def test_a_generator_of_the_programs_own_moves_and_keeps_its_spare_normal_value():
    def work():
        generator = torch.Generator().manual_seed(2**63 + 5)
        torch.randn(1, generator=generator, dtype=torch.float64)
        return (
            mask(generator=generator),
            generator.get_state(),
            torch.randn(1, generator=generator, dtype=torch.float64),
        )

    assert_unchanged(work, drawn=1)


@pytest.mark.parametrize(
    ("view", "drawn"),
    [
        (lambda base: base.permute(2, 0, 1), 1),
        (lambda base: base.unsqueeze(0).permute(0, 3, 1, 2), 1),
        (lambda base: base[3:].transpose(0, 2), 1),
        (lambda base: base[:, :1].transpose(0, 1).clone().repeat(9, 1, 1).mT, 1),
        (lambda base: base[..., ::2], 0),
        (lambda base: base[:, 1:], 0),
        (lambda base: base.as_strided((2, 2, 2048), (1, 1, 4)), 0),
    ],
)
def test_any_layout_gets_torchs_mask(view, drawn):
    def work():
        base = torch.full((20, 30, 40), 7.0)
        return view(base).bernoulli_(0.5), base

    assert_unchanged(work, drawn, None if drawn else "gaps")


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: nn.functional.dropout(x, 0.1),
        lambda x: nn.functional.dropout(x.bfloat16(), 0.3, inplace=True),
        lambda x: nn.functional.dropout(x.contiguous(memory_format=torch.channels_last)),
        lambda x: nn.functional.alpha_dropout(x, 0.2, training=True),
        lambda x: nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1),
        lambda x: torch.native_dropout(x, 0.1, train=True),
        lambda x: torch.bernoulli(x, 0.3),
        lambda x: x.bernoulli_(),
        lambda x: torch.ops.aten.bernoulli_.float(x, 1),
        lambda x: torch.inference_mode()(nn.functional.dropout)(x),
        lambda x: torch.vmap(nn.functional.dropout, randomness="different")(x),
        lambda x: torch.compile(nn.functional.dropout, backend="eager")(x),
    ],
)
def test_each_way_to_a_mask_reaches_the_kernel(draw):
    assert_unchanged(lambda: draw(torch.randn(2, 4, 32, 32)), drawn=1)


def test_a_seeded_model_has_the_same_gradients_when_its_masks_are_drawn_again():
    def work():
        layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
        checkpoint(layer, torch.randn(4, 32, 64), use_reentrant=False).square().sum().backward()
        return [param.grad for param in layer.parameters()]

    assert_unchanged(work, drawn=8)


def test_small_masks_and_a_chance_for_each_element_stay_torchs():
    def work():
        chances = torch.rand(FEWEST)
        return mask(FEWEST - 1), chances.bernoulli()

    assert_unchanged(work, drawn=0)


def test_a_small_mask_passes_a_gate_that_needs_no_boxing():
    with goptim.patch():
        assert dropout._OVERRIDE._slot.unboxed not in (0, dropout._OVERRIDE._original.words.unboxed)


def test_the_boxed_gate_serves_where_there_is_no_other(monkeypatch):
    goptim.patch().remove()
    monkeypatch.setattr(dropout._OVERRIDE, "_unboxed_gate", 0)
    assert_unchanged(lambda: [mask(), mask(FEWEST - 1)], drawn=1)


def test_removing_the_patch_gives_the_masks_back():
    with patched(drawn=1):
        mask()
    mask()
    assert sum(tally.counts.values()) == 1


@pytest.mark.parametrize(
    ("draw", "reason"),
    [
        *((lambda p=p: mask(p=p), None) for p in (-0.1, 1.5, math.nan)),
        (lambda: torch.empty(1).expand(FEWEST).bernoulli_(), "overlap"),
        (lambda: torch.empty(FEWEST, dtype=torch.complex64).bernoulli_(), None),
        (lambda: torch.empty(FEWEST, requires_grad=True).bernoulli_(), None),
    ],
)
def test_a_bad_call_gets_torchs_error_and_draws_nothing(draw, reason):
    before = torch.get_rng_state()
    with pytest.raises(RuntimeError) as want:
        draw()
    with patched(0, reason), pytest.raises(RuntimeError) as got:
        draw()
    assert str(got.value) == str(want.value)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_state_whose_counters_were_edited_stays_torchs():
    def work():
        state = torch.get_rng_state()
        state[8:12] = torch.tensor(list(struct.pack("i", 100)))  # of the words that are left
        torch.set_rng_state(state)
        return mask()

    assert_unchanged(work, 0, "edited")


def test_no_draw_of_another_thread_is_lost_or_repeated():
    masks, others = 200, []
    torch.manual_seed(1)

    def draw():
        while not done.is_set():  # each holds the generator's mutex, and not the GIL
            others.append(torch.empty(20_000, dtype=torch.int64).random_())

    done, thread = threading.Event(), threading.Thread(target=draw)
    with patched(masks):
        thread.start()
        for _ in range(masks):
            mask(20_000)
        done.set()
        thread.join()
    # Either kind of draw takes two words for an element, so in any order they share out one sequence.
    serial = torch.Generator().manual_seed(1)
    sequence = torch.empty(masks + len(others), 20_000, dtype=torch.int64).random_(generator=serial)
    rows = {int(row[0]): row for row in sequence}
    assert others
    assert all(torch.equal(rows.pop(int(other[0])), other) for other in others)
    assert torch.equal(torch.get_rng_state(), serial.get_state())


@pytest.mark.parametrize(
    "other_way",
    [
        lambda mask, p, generator: mask.copy_(torch.rand(len(mask), generator=generator) < p),
        lambda mask, p, generator: (ORIGINAL(mask, p, generator=generator), torch.rand(1, generator=generator)),
    ],
    ids=["other bits", "another state"],
)
def test_a_build_that_draws_otherwise_keeps_its_masks(other_way, unchecked, monkeypatch):
    def torchs(*args, **kwargs):  # only the check passes a generator
        return (other_way if kwargs else ORIGINAL)(*args, **kwargs)

    monkeypatch.setattr(dropout._OVERRIDE, "original", torchs)
    assert_unchanged(lambda: [mask(), mask()], 0, "in another way")


@pytest.mark.parametrize("idle_mutex", [None, b"another library's mutex"])
def test_a_generator_whose_lock_is_not_found_stays_torchs(idle_mutex, unchecked, monkeypatch):
    monkeypatch.setattr(loader.loaded().native, "idle_mutex", lambda: idle_mutex)
    assert_unchanged(mask, 0, "cannot lock")


def test_the_check_on_first_use_leaves_no_trace(unchecked):
    def work():
        with torch.device("meta"):
            return torch.empty(FEWEST, device="cpu").bernoulli_()

    assert_unchanged(work, drawn=1)


def test_without_the_library_torch_draws(monkeypatch):
    monkeypatch.setattr(loader, "obstacle", lambda: "it is not built")
    assert_unchanged(mask, 0, "not built")


@pytest.mark.slow
def test_a_forked_child_draws_with_the_kernel():
    program = """
import os, torch, goptim
from goptim._patch import tally
def mask():
    return torch.empty(10_000).bernoulli_(0.5, generator=torch.Generator())
want = mask()
goptim.patch()
mask()
if not os.fork():
    print(mask().equal(want), [bool(entry.kernel) for entry in tally.counts], flush=True)
    os._exit(0)
os.wait()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300, check=True)
    assert result.stdout == "True [True]\n"
