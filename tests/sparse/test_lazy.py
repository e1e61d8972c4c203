"""`lazy=True` steps the rows that a sparse gradient names as a dense step would, and no others."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tables import LAZY, LAZY_EXAMPLES, as_tensors, lookups, sparse, table, train
from torch import nn

import goptim
from goptim._cli.optimizers import OPTIMIZERS
from support import NARROW, Subclass, assert_close, assert_same, counting, native, parameter, refused, snapshot

by_torch = pytest.mark.filterwarnings("ignore:goptim steps")


def assert_steps_as_dense(optimizer, grad):
    """The named rows get the bits of a dense step from the same state, and the others keep theirs."""
    (weight,) = optimizer.param_groups[0]["params"]
    dense = copy.deepcopy(optimizer)
    (twin,) = dense.param_groups[0]["params"]
    ((weight_before, state_before),) = snapshot(optimizer)
    weight.grad, twin.grad = grad, grad.to_dense()
    with native(rows=2):
        optimizer.step()
        dense.step()
    named = torch.zeros(len(weight), dtype=torch.bool)
    named[grad.coalesce().indices()[0]] = True
    state, wanted = optimizer.state.get(weight, {}), dense.state.get(twin, {})
    assert state.keys() == wanted.keys()
    before = state_before | {"weight": weight_before}
    for key, want in (wanted | {"weight": twin}).items():
        got = (state | {"weight": weight})[key]
        if got.dim() == 0:
            assert_same(got, want)
            continue
        got, want = got.view(len(weight), -1), want.view(len(weight), -1)
        assert_same(got[named], want[named])
        assert_same(got[~named], before.get(key, torch.zeros_like(got)).view(len(weight), -1)[~named])


def test_the_rules_that_offer_it():
    assert set(LAZY) == {"AdamW", "Adam", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "SGD", "Lion"}


@pytest.mark.parametrize(("name", "example"), LAZY_EXAMPLES)
def test_every_rule_steps_its_rows_with_weight_decay(name, example):
    optimizer = OPTIMIZERS[name]([table()], lr=0.1, lazy=True, **example | {"weight_decay": 0.25})
    for seed in range(7):
        assert_steps_as_dense(optimizer, lookups((40, 5), seed))


@pytest.mark.parametrize("state_dtype", [None, torch.bfloat16, torch.int8])
@pytest.mark.parametrize("rounding", ["nearest", "stochastic", "compensated"])
@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("name", ["AdamW", "Lion"])
def test_narrow_tables_and_state_round_as_dense_ones(name, dtype, rounding, state_dtype):
    if state_dtype == torch.int8 and not OPTIMIZERS[name]._family.rule({}).int8:
        state_dtype = torch.float16
    options = dict(lr=1e-3, lazy=True, rounding=rounding, state_dtype=state_dtype, seed=5)
    optimizer = OPTIMIZERS[name]([table((40, 256), dtype)], **options)
    for seed in range(2):
        assert_steps_as_dense(optimizer, lookups((40, 256), seed, dtype=dtype))


@settings(max_examples=25)
@given(st.sampled_from(LAZY), st.integers(2, 300), st.integers(1, 130), st.integers(0, 60), st.integers(0, 9))
def test_any_table_steps_its_rows(name, rows, width, count, seed):
    optimizer = OPTIMIZERS[name]([table((rows, width))], lr=0.1, lazy=True)
    assert_steps_as_dense(optimizer, lookups((rows, width), seed, count))


def test_a_complex_table_steps_its_rows():
    optimizer = goptim.AdamW([table(dtype=torch.complex64)], lazy=True)
    assert_steps_as_dense(optimizer, lookups((40, 5), 0, dtype=torch.complex64) * (1 + 2j))


def test_repeats_of_a_narrow_gradient_are_summed_in_float32(kernel):
    weight = parameter(torch.zeros(2, 1, dtype=torch.bfloat16))
    weight.grad = sparse([0] * 1024, torch.ones(1024, 1, dtype=torch.bfloat16), (2, 1))
    goptim.SGD([weight], lr=1).step()
    assert weight.flatten().tolist() == [-1024, 0]


def test_every_thread_count_gives_the_same_bits(set_threads, kernel):
    rows = (3000 ** torch.rand(40_000)).long() - 1
    grad, results = sparse(rows, torch.randn(40_000, 8), (3000, 8)), []
    before = grad.clone()
    for threads in (1, 2, 5):
        set_threads(threads)
        weight = table((3000, 8), torch.bfloat16)
        weight.grad_dtype, weight.grad = None, grad
        optimizer = goptim.AdamW([weight], lr=0.1, lazy=True, rounding="stochastic", max_grad_norm=1)
        optimizer.step()
        results.append((snapshot(optimizer), optimizer.grad_norm))
    assert_same(results[1:], [results[0]] * 2)
    assert_same([grad._indices(), grad._values()], [before._indices(), before._values()])


def model(sparse_gradients):
    torch.manual_seed(0)
    return nn.Sequential(nn.EmbeddingBag(6, 8, sparse=sparse_gradients), nn.Linear(8, 1))


def loss_of(network):
    """It looks every row up, so that lazy and dense steps agree."""
    return network(torch.tensor([[0, 1, 2, 2], [3, 4, 5, 0]])).square().sum()


def fit(network, optimizer, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(network).backward()
        optimizer.step()


def assert_same_weights(ours, theirs):
    for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(mine, other)


@pytest.mark.parametrize("max_grad_norm", [None, 0.01])
def test_one_optimizer_trains_a_whole_model(max_grad_norm):
    ours, theirs = model(True), model(False)
    optimizer = goptim.AdamW(ours.parameters(), lr=0.1, lazy=True, max_grad_norm=max_grad_norm)
    oracle = torch.optim.AdamW(theirs.parameters(), lr=0.1, foreach=False)
    norms = []
    if max_grad_norm:
        oracle.register_step_pre_hook(
            lambda *_: norms.append(nn.utils.clip_grad_norm_(theirs.parameters(), max_grad_norm))
        )
    with native(rows=9):
        fit(ours, optimizer)
    fit(theirs, oracle)
    assert_same_weights(ours, theirs)
    if max_grad_norm:
        assert_close(optimizer.grad_norm, norms[-1])


def test_stepping_in_backward_takes_sparse_gradients():
    ours, theirs = model(True), model(False)
    optimizer = goptim.AdamW(ours.parameters(), lr=0.1, lazy=True)
    goptim.step_in_backward(optimizer)
    with native(rows=9):
        fit(ours, optimizer)
    fit(theirs, torch.optim.AdamW(theirs.parameters(), lr=0.1))
    assert ours[0].weight.grad is None
    assert_same_weights(ours, theirs)


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_unscales_and_skips(fused):
    ours, theirs = model(True), model(False)
    optimizer = goptim.SGD(ours.parameters(), lr=0.1, momentum=0.9, lazy=True, fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    with native(rows=9):
        for overflows in (False, True, False, False):
            optimizer.zero_grad()
            scaler.scale(loss_of(ours)).backward()
            if overflows:
                ours[0].weight.grad._values()[0, 0] = torch.inf
            scaler.step(optimizer)
            scaler.update()
    fit(theirs, torch.optim.SGD(theirs.parameters(), lr=0.1, momentum=0.9))
    assert scaler.get_scale() == 512
    assert_same_weights(ours, theirs)
    assert_close(ours[0].weight.grad.to_dense(), theirs[0].weight.grad)


@by_torch
@pytest.mark.parametrize(("name", "options"), [("SparseAdam", {}), ("SGD", {}), ("SGD", {"momentum": 0.9})])
def test_the_norm_counts_a_row_after_its_repeats_are_summed(name, options):
    weight, other = parameter(torch.zeros(3, 1)), parameter(torch.zeros(3, 1))
    weight.grad = sparse([1, 1, 2, 2], torch.tensor([[1.0], [2.0], [9.0], [-9.0]]), (3, 1))
    other.grad = sparse([0], torch.tensor([[4.0]]), (3, 1))
    optimizer = OPTIMIZERS[name]([{"params": [weight]}, {"params": [other], "momentum": 0}], 1.0, **options)
    optimizer.max_grad_norm = 1
    optimizer.step()
    assert optimizer.grad_norm == 5
    assert float(weight.detach()[1]) == pytest.approx(-0.6 if name == "SGD" else -1, rel=1e-5)

    before = snapshot(optimizer)
    other.grad = sparse([0], torch.tensor([[torch.nan]]), (3, 1))
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


@by_torch
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize(("name", "example"), [*LAZY_EXAMPLES, ("SparseAdam", {"maximize": True})])
def test_torchs_path_steps_the_same_rows(name, example, dtype):
    """A subclass stands in for another device: neither takes a kernel."""
    options = example | {"lr": 0.1, "max_grad_norm": 2} | ({"lazy": True, "weight_decay": 0.25} if name in LAZY else {})
    options["rounding"] = "nearest"
    weight, other = table(dtype=dtype), table(dtype=dtype).detach().as_subclass(Subclass).requires_grad_()
    with native(rows=3):
        ours = train(OPTIMIZERS[name]([weight], **options), 3)
    with counting() as count:
        theirs = train(OPTIMIZERS[name]([other], **options), 3)
    assert (count.rows, count.by_torch) == (0, 3)
    assert_close(other.as_subclass(torch.Tensor), weight)
    state, wanted = as_tensors(theirs.state.get(other, {})), as_tensors(ours.state.get(weight, {}))
    assert state.keys() == wanted.keys()
    for key, value in state.items():
        assert_close(value.as_subclass(torch.Tensor), wanted[key], dtype)


@by_torch
@pytest.mark.parametrize("row", [40, -1, 2**40])
@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize(
    ("name", "options"), [("SparseAdam", {}), ("SGD", {}), ("SGD", {"momentum": 0.9}), ("AdamW", {"lazy": True})]
)
def test_a_row_outside_the_table_is_named_and_nothing_changes(name, options, steps_before, row):
    good, bad = table(), table()
    optimizer = train(OPTIMIZERS[name]([("good", good), ("bad", bad)], **options), steps_before)
    good.grad, bad.grad = lookups(good.shape, 0), sparse([0, row, 1], torch.ones(3, 5), bad.shape)
    with refused(optimizer, RuntimeError, f"^parameter bad: the gradient names row {row}.* the weight has 40 rows"):
        optimizer.step()


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("AdamW", {"lazy": True, "state_dtype": torch.int8}, "rows of a multiple of 128 elements .* not 64"),
        ("SGD", {"momentum": 0.9, "state_dtype": torch.bfloat16}, "state_dtype=torch.bfloat16 needs lazy=True"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(name, options, words):
    optimizer = OPTIMIZERS[name]([table((100, 64))], **options)
    with refused(optimizer, RuntimeError, words):
        train(optimizer, 1)
    assert goptim.explain(optimizer)[0].backend == "refused"


def test_a_group_may_choose_it_where_the_rule_has_it():
    lazy, plain = table(), table()
    optimizer = goptim.AdamW([{"params": [lazy], "lazy": True}, {"params": [plain]}])
    with refused(optimizer, RuntimeError, "does not support sparse gradients"):
        train(optimizer, 1)
    assert [route.backend for route in goptim.explain(optimizer)] == [goptim.info().isa, "refused"]
    with pytest.raises(ValueError, match="ASGD cannot be lazy"):
        goptim.ASGD([{"params": [lazy], "lazy": True}])
    with pytest.raises(ValueError, match="Invalid lazy: 'no'"):
        goptim.AdamW([lazy], lazy="no")


def test_it_survives_pickling_and_adds_no_key_to_the_groups():
    optimizer = train(goptim.AdamW([table()], lazy=True), 1)
    assert optimizer.param_groups[0].keys() == torch.optim.AdamW([table()]).param_groups[0].keys()
    copied = pickle.loads(pickle.dumps(optimizer))
    assert_same(snapshot(train(copied, 1)), snapshot(train(optimizer, 1)))

    older = goptim.AdamW.__new__(goptim.AdamW)
    older.__setstate__({key: value for key, value in optimizer.__getstate__().items() if key != "lazy"})
    assert older.lazy is False


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
@pytest.mark.parametrize(("name", "options"), [("SparseAdam", {}), ("SGD", {}), ("AdamW", {"lazy": True})])
def test_a_compressed_gradient_is_refused(name, options):
    good, bad = table(), torch.ones(3, 5).to_sparse_csr().requires_grad_()
    good.grad, bad.grad = lookups(good.shape, 0), torch.ones(3, 5).to_sparse_csr()
    optimizer, before = OPTIMIZERS[name]([good, bad], **options), good.detach().clone()
    with pytest.raises(RuntimeError, match=r"parameter 1: the gradient has layout torch\.sparse_csr"):
        optimizer.step()
    assert torch.equal(good, before)
    assert not optimizer.state
