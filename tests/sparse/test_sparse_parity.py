"""SparseAdam, SGD and Adagrad give torch's results and checkpoints on sparse gradients."""

import re

import pytest
import torch
from tables import as_tensors, lookups, sparse, table, train
from torch import nn

import goptim
from goptim._patch import worthwhile
from support import assert_close, assert_same, counting, native, params_of, refused, through_disk

ROW_WISE = [
    ("SparseAdam", {}),
    ("SparseAdam", {"maximize": True, "betas": (0.5, 0.9), "eps": 0.1}),
    ("SGD", {}),
    ("SGD", {"maximize": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.5, "initial_accumulator_value": 0.25, "maximize": True}),
]
MOMENTUM = [
    ("SGD", {"momentum": 0.9, "dampening": 0.25}),
    ("SGD", {"momentum": 0.5, "nesterov": True, "maximize": True}),
]
pytestmark = pytest.mark.filterwarnings("ignore:Validating sparse tensor invariants")
by_torch = pytest.mark.filterwarnings("ignore:goptim steps")


def both(name, make, **options):
    return [getattr(package, name)(make(), lr=0.1, **options) for package in (goptim, torch.optim)]


def assert_alike(ours, theirs):
    for mine, other in zip(params_of(ours), params_of(theirs), strict=True):
        assert_close(mine, other)
        state, wanted = ours.state.get(mine, {}), theirs.state.get(other, {})
        assert {key: kind(value) for key, value in state.items()} == {key: kind(value) for key, value in wanted.items()}
        torch.testing.assert_close(as_tensors(state), as_tensors(wanted), rtol=2e-6, atol=1e-6)


def kind(value):
    return (value.layout, value.dtype) if isinstance(value, torch.Tensor) else type(value)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("name", "options"), ROW_WISE)
def test_tables_of_any_width_follow_torch(name, options, dtype):
    shapes = [(30,), (30, 1), (30, 7), (30, 64), (30, 3, 5), (5, 1500)]
    ours, theirs = both(name, lambda: [table(shape, dtype) for shape in shapes], **options)
    with native(rows=4 * len(shapes)):
        train(ours, 4)
    assert_alike(ours, train(theirs, 4))


LAYERS = {
    "Embedding": lambda: nn.Embedding(20, 6, sparse=True),
    "Embedding with padding": lambda: nn.Embedding(20, 6, padding_idx=3, sparse=True),
    "EmbeddingBag": lambda: nn.EmbeddingBag(20, 6, mode="sum", sparse=True),
    "EmbeddingBag with padding": lambda: nn.EmbeddingBag(20, 6, padding_idx=3, sparse=True),
}
LOSSES = {"expanded": torch.sum, "cubed": lambda output: output.pow(3).mean()}


@pytest.mark.parametrize("passes", [1, 3])
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("name", ["SparseAdam", "SGD", "Adagrad"])
def test_autograds_gradients_follow_torch(name, layer, loss, passes):
    def run(package):
        torch.manual_seed(0)
        module = LAYERS[layer]()
        optimizer = getattr(package, name)(module.parameters(), lr=0.1)
        for step, dtype in enumerate([torch.int64, torch.int32, torch.int64]):
            optimizer.zero_grad(set_to_none=step != 1)
            for _ in range(passes):
                LOSSES[loss](module(torch.randint(8, (4, 5), dtype=dtype))).backward()
            optimizer.step()
        return optimizer

    with native(rows=3):
        ours = run(goptim)
    assert_alike(ours, run(torch.optim))


@pytest.mark.parametrize(("name", "options"), ROW_WISE)
def test_an_empty_gradient_counts_as_a_step_and_moves_nothing(name, options):
    ours, theirs = both(name, lambda: [table()], **options)
    for optimizer in (ours, theirs):
        (weight,) = params_of(optimizer)
        weight.grad = sparse([], torch.empty(0, 5), weight.shape)
        optimizer.step()
        assert_same(weight, table())
    with native():
        train(ours, 1)
    assert_alike(ours, train(theirs, 1))


@pytest.mark.parametrize("sparse_dims", [1, 2, 3])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", ["SparseAdam", "SGD", "Adagrad"])
def test_any_number_of_sparse_dimensions_follows_torch(name, sparse_dims, transposed):
    shape = (4, 3, 5)
    ours, theirs = both(name, lambda: [nn.Parameter(table((5, 3, 4)).detach().transpose(0, 2))])
    if not transposed:
        ours, theirs = both(name, lambda: [table(shape)])
    for _ in range(3):
        indices = torch.stack([torch.randint(size, (9,)) for size in shape[:sparse_dims]])
        values = torch.randn(9, *shape[sparse_dims:])
        for optimizer in (ours, theirs):
            params_of(optimizer)[0].grad = sparse(indices, values.clone(), shape)
        with native():
            ours.step()
        theirs.step()
    assert_alike(ours, theirs)


@by_torch
@pytest.mark.parametrize(("name", "options"), ROW_WISE + MOMENTUM)
def test_checkpoints_pass_both_ways(name, options):
    ours, theirs = (train(optimizer, 2) for optimizer in both(name, lambda: [table()], **options))
    saved = [through_disk(optimizer.state_dict()) for optimizer in (ours, theirs)]
    ours.load_state_dict(saved[1])
    theirs.load_state_dict(saved[0])
    assert_alike(ours, theirs)
    _, unbroken = both(name, lambda: [table()], **options)
    train(unbroken, 4)
    assert_alike(train(ours, 2, first=2), unbroken)
    assert_alike(train(theirs, 2, first=2), unbroken)


@pytest.mark.parametrize(("name", "options"), MOMENTUM)
def test_momentum_without_lazy_takes_torchs_path(name, options):
    ours, theirs = both(name, lambda: [table()], **options)
    with counting() as count, pytest.warns(UserWarning, match="moves every row seen so far, unless lazy=True"):
        train(ours, 4)
    assert (count.rows, count.by_torch) == (0, 4)
    assert goptim.explain(ours)[0].backend == "torch"
    assert_alike(ours, train(theirs, 4))


@by_torch
@pytest.mark.parametrize(("name", "options"), MOMENTUM)
def test_momentum_takes_sparse_and_dense_gradients_in_turn(name, options):
    ours, theirs = both(name, lambda: [table()], **options)
    for seed in range(4):
        grad = lookups((40, 5), seed)
        params_of(ours)[0].grad = grad.to_dense() if seed == 2 else grad
        params_of(theirs)[0].grad = grad.to_dense()
        ours.step()
        theirs.step()
    assert_alike(ours, theirs)


def test_lazy_momentum_resumes_from_torchs_sparse_checkpoint():
    theirs = train(torch.optim.SGD([table()], lr=0.1, momentum=0.9), 2)
    (weight,) = params_of(theirs)
    ours = goptim.SGD([nn.Parameter(weight.detach().clone())], lazy=True)
    ours.load_state_dict(through_disk(theirs.state_dict()))
    with native():
        train(ours, 1, first=2)
    train(theirs, 1, first=2)
    named = weight.grad.coalesce().indices()[0]
    assert_close(params_of(ours)[0][named], weight[named])


@by_torch
def test_sgd_steps_a_weight_that_is_itself_sparse():
    ours, theirs = both("SGD", lambda: [nn.Parameter(lookups((40, 5), seed=9))])
    assert_close(params_of(train(ours, 2))[0].to_dense(), params_of(train(theirs, 2))[0].to_dense())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"weight_decay": 0.1}),
        ("SGD", {"weight_decay": 0.1, "momentum": 0.9}),
        ("Adagrad", {"weight_decay": 0.1}),
        *((name, {}) for name in ("AdamW", "Adam", "Adamax", "NAdam", "RAdam", "RMSprop")),
    ],
)
def test_torchs_error_stays_and_its_cause_names_the_option(name, options):
    ours, theirs = both(name, lambda: [table()], **options)
    with pytest.raises(RuntimeError) as torchs:
        train(theirs, 1)
    with refused(ours, RuntimeError, f"^{re.escape(str(torchs.value))}$"):
        train(ours, 1)
    with pytest.raises(RuntimeError) as caught:
        ours.step()
    assert "lazy=True" in str(caught.value.__cause__)
    assert "lazy=True" in goptim.explain(ours)[0].reason


@pytest.mark.parametrize("steps_before", [0, 1])
def test_sparse_adam_refuses_a_dense_gradient_as_torch_does(steps_before):
    ours, theirs = both("SparseAdam", lambda: [table(), table()])
    assert goptim.explain(ours)[0].backend == goptim.info().isa
    for optimizer in (ours, theirs):
        first, second = params_of(train(optimizer, steps_before))
        first.grad, second.grad = lookups(first.shape, 0), torch.ones_like(second)
    with pytest.raises(RuntimeError) as torchs:
        theirs.step()
    with refused(ours, RuntimeError, f"^{torchs.value}$"):
        ours.step()


def test_sparse_adam_counts_once_when_its_state_needs_mending_on_the_way():
    weight = table(dtype=torch.bfloat16)
    optimizer = train(goptim.SparseAdam([weight]), 1)
    optimizer.rounding = "compensated"
    state = train(optimizer, 1).state[weight]
    assert state["step"] == 2
    assert state["compensation"].any()


def test_sparse_adam_counts_past_float32_and_counts_a_repeated_weight_twice():
    weight = table()
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = train(goptim.SparseAdam([weight, weight]), 1)
    assert optimizer.state[weight]["step"] == 2
    optimizer.state[weight]["step"] = 2**24 + 1
    optimizer.load_state_dict(optimizer.state_dict())
    assert train(optimizer, 1).state[weight]["step"] == 2**24 + 3


@pytest.mark.parametrize(("name", "options"), ROW_WISE + MOMENTUM)
def test_the_patch_steps_torchs_own_classes_and_leaves_their_state(name, options, monkeypatch):
    monkeypatch.setattr(worthwhile, "_JUDGES", {})  # or so few lookups would stay with SGD
    patched, plain = (getattr(torch.optim, name)([table()], lr=0.1, **options) for _ in range(2))
    with goptim.patch(), counting() as count:
        train(patched, 2)
    assert count.rows == (0 if "momentum" in options else 2)
    assert_alike(train(patched, 1, first=2), train(plain, 3))
