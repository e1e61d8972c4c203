"""`goptim.explain` and `goptim.info`."""

import dataclasses
import types

import pytest
import torch

import goptim
from goptim._cli.optimizers import OPTIMIZERS, ready
from support import Subclass, counting, parameter, random_params, require_module


def test_info(set_threads):
    set_threads(3)
    info = goptim.info()
    assert (info.version, info.threads) == (goptim.__version__, 3)
    assert info.isa in ("avx512", "avx2", "avx", "sse2", "neon", "portable")
    assert info.metal == torch.backends.mps.is_available()
    with pytest.raises(dataclasses.FrozenInstanceError):
        info.threads = 1


@pytest.mark.filterwarnings("ignore:goptim steps")
def test_explain_foretells_the_step():
    tensors = {
        "plain": torch.ones(3),
        "strided": torch.ones(3, 4, dtype=torch.bfloat16).t()[::2],
        "complex": torch.ones(3, dtype=torch.complex64),
        "double": torch.ones(3, dtype=torch.float64),
        "subclass": torch.ones(3).as_subclass(Subclass),
        "meta": torch.ones(3, device="meta"),
    }
    optimizer = goptim.AdamW([(name, parameter(tensor, 1)) for name, tensor in tensors.items()])
    routes = goptim.explain(optimizer)
    assert not optimizer.state
    assert [route.name for route in routes] == list(tensors)
    assert [route.backend for route in routes] == [goptim.info().isa] * 4 + ["torch", "torch"]
    assert [route.reason for route in routes[:3]] == [""] * 3
    assert "Subclass" in routes[4].reason
    assert "meta" in routes[5].reason
    with counting() as count:
        optimizer.step()
    assert (count.rows, count.by_torch) == (4, 2)
    assert goptim.explain(optimizer) == routes


def test_explain_names_the_devices_back_end(device):
    (route,) = goptim.explain(goptim.AdamW([parameter(torch.ones(3, device=device))]))
    assert route == ("0", "metal" if device.type == "mps" else goptim.info().isa, "")


@pytest.mark.parametrize("option", ["differentiable", "capturable"])
def test_explain_names_the_option(option):
    first, second = random_params()[:2]
    routes = goptim.explain(goptim.Adamax([{"params": first}, {"params": second, option: True}]))
    assert routes[1] == ("1", "torch", f"{option}=True")


def test_explain_foretells_refusals():
    sparse = parameter(torch.ones(3), torch.ones(3).to_sparse())
    narrow = parameter(torch.ones(3, dtype=torch.bfloat16).as_subclass(Subclass))
    first, second = goptim.explain(goptim.AdamW([sparse, narrow], rounding="stochastic"))
    assert first.backend == second.backend == "refused"
    assert "sparse" in first.reason
    assert "stochastic" in second.reason


def test_explain_prints_a_table():
    named = [("a.long.name", parameter(torch.ones(1, device="meta")))]
    assert str(goptim.explain(goptim.Adam(named))).splitlines() == [
        "1 parameter with 12 B of state: 1 on torch's code",
        "name         state  backend  reason",
        "a.long.name   12 B  torch    the weight is on meta",
    ]


def test_explain_looks_inside_wrappers_and_refuses_what_holds_no_optimizer():
    optimizer = goptim.AdamW(random_params())
    assert goptim.explain(types.SimpleNamespace(optimizer=optimizer)) == goptim.explain(optimizer)
    with pytest.raises(TypeError, match=r"expected an optimizer, but got torch.nn.modules.linear.Linear"):
        goptim.explain(torch.nn.Linear(1, 1))


def test_explain_takes_any_optimizer():
    params = [parameter(torch.ones(1000), 1), parameter(torch.ones(10), 1)]
    optimizers = [torch.optim.AdamW(params), require_module("lion_pytorch").Lion(params)]
    for optimizer in optimizers:
        optimizer.step()
    routes = goptim.explain(types.SimpleNamespace(both=optimizers))
    assert routes[1:3] == [
        ("1", "torch", "goptim.patch() is not on"),
        ("0", "torch", "goptim does not patch lion_pytorch.Lion"),
    ]
    assert routes.state_bytes == [8004, 84, 4000, 40]
    assert "Its replacement is goptim.Lion(params, lr=0.0001, betas=(0.9, 0.99), weight_decay=0.0)" in str(routes)


@pytest.mark.parametrize("name", sorted(OPTIMIZERS.keys() - {"SparseAdam"}))
@pytest.mark.parametrize("options", [{}, dict(state_dtype=torch.int8), dict(rounding="compensated")], ids=str)
def test_explain_foretells_the_size_of_the_state(name, options):
    params = [parameter(torch.ones(shape, dtype=torch.bfloat16), 1) for shape in ((128, 64), (3, 5))]
    params.append(torch.ones(4, 4))  # frozen
    if "state_dtype" in options and name not in ("Adam", "AdamW", "Adamax", "Lion"):
        options = dict(state_dtype=torch.bfloat16)
    optimizer = OPTIMIZERS[name](params, **options)
    foretold = goptim.explain(optimizer).state_bytes
    ready(optimizer).step()
    states = [optimizer.state.get(param, {}).values() for param in params]
    measured = [sum(value.nbytes for value in state if torch.is_tensor(value)) for state in states]
    assert foretold == measured == goptim.explain(optimizer).state_bytes


def test_explain_folds_a_long_table_and_keeps_every_record():
    named = [(f"layer{index}", parameter(torch.ones(1))) for index in range(300)]
    named.insert(150, ("odd", parameter(torch.ones(1, device="meta"))))
    routes, isa = goptim.explain(goptim.Adam(named)), goptim.info().isa
    assert [route.name for route in routes] == [name for name, _ in named]
    summary, _, usual, odd = str(routes).splitlines()
    assert summary == f"301 parameters with 3.6 kB of state: 300 on the {isa} kernel, 1 on torch's code"
    assert usual.split() == ["layer0", "and", "299", "more", "3.6", "kB", isa]
    assert odd.split(maxsplit=4) == ["odd", "12", "B", "torch", "the weight is on meta"]


def test_explain_finds_optimizers_under_any_attribute():
    first, second = (goptim.AdamW([(name, parameter(torch.ones(1)))]) for name in "ab")
    inner = types.SimpleNamespace(_base=first, step=first.step)
    outer = types.SimpleNamespace(parts=[inner, second], again=first)
    inner.parent, outer.step = outer, inner.step
    assert [route.name for route in goptim.explain(outer)] == ["a", "b"]
    with pytest.raises(TypeError, match="goptim optimizer"):  # the wrapper's own step would be bypassed
        goptim.step_in_backward(inner)


@pytest.mark.parametrize(
    ("dtype", "options", "note"),
    [
        (torch.float32, {}, None),
        (torch.bfloat16, dict(rounding="stochastic", state_dtype=torch.int8), None),
        (torch.float32, dict(rounding="stochastic", state_dtype=torch.bfloat16), None),
        (torch.bfloat16, {}, None),
        (torch.bfloat16, dict(rounding="nearest"), "bfloat16 weights rounded to nearest"),
        (torch.float32, dict(state_dtype=torch.bfloat16, rounding="nearest"), "bfloat16 moments rounded to nearest"),
        (torch.float32, dict(state_dtype=torch.float16), "float16 moments underflow"),
        (torch.float32, dict(rounding="compensated"), 'rounding="compensated" does nothing'),
        (torch.float32, dict(state_dtype=torch.int8, amsgrad=True), "with amsgrad"),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*float16")
def test_explain_notes_what_the_manual_advises_against(dtype, options, note):
    optimizer = goptim.AdamW(random_params(dtype, shapes=[(64, 64)] * 3), **options)
    notes = [line for line in str(goptim.explain(optimizer)).splitlines() if line.startswith("Note")]
    assert len(notes) == (note is not None)
    assert all(line.startswith(f"Note on parameter 0 and 2 more: {note}") for line in notes)


@pytest.mark.parametrize("cls", [torch.optim.Adam, torch.optim.SGD, goptim.AdamW, goptim.Lamb, goptim.Adafactor])
def test_explain_takes_a_lazy_module(cls):
    module = torch.nn.LazyLinear(3)
    with goptim.patch():
        optimizer = cls(module.parameters())
        before = goptim.explain(optimizer)
        assert module.has_uninitialized_params()
        module(torch.ones(2))
        assert before == goptim.explain(optimizer) == [(name, goptim.info().isa, "") for name in "01"]
