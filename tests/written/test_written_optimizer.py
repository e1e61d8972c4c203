"""`goptim.Optimizer`: its declarations, and the options that a rule gets without naming them."""

import copy
import doctest
import math
import pickle
import re
import sys
from pathlib import Path

import pytest
import torch
from written_rules import MyAdamW, Standardised, assert_step_follows_eager, written

import goptim
from goptim import Slot
from support import (
    assert_close,
    assert_follows,
    assert_same,
    clones,
    native,
    parameter,
    params_of,
    random_params,
    refused,
    require_module,
    set_grads,
    snapshot,
    through_disk,
    train,
)

both_kinds = pytest.mark.parametrize("rule", [MyAdamW, Standardised])
LARGE = ((70, 1001), (9,))


def beside_built_in(params, **options):
    return MyAdamW(params, **options), goptim.AdamW(clones(params), lr=1e-2, weight_decay=0.1, **options)


def descent(weight, grad, *_):
    return weight - grad


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64], ids=str)
def test_adamw_follows_torchs_under_a_scheduler(dtype, kernel):
    params = random_params(dtype)
    optimizers = MyAdamW(params), torch.optim.AdamW(clones(params), lr=1e-2, weight_decay=0.1)
    for optimizer in optimizers:
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6)
        for seed in range(5):
            train(optimizer, 1, seed)
            scheduler.step()
    assert_follows(*optimizers)


@both_kinds
@pytest.mark.parametrize("state_dtype", [None, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_every_dtype_and_layout(rule, dtype, state_dtype, kernel):
    strided = torch.randn(40, 66).to(dtype)[:, ::2].t(), torch.randn(2, 3, 4, 5).to(dtype).permute(0, 3, 1, 2)
    optimizer = rule([*random_params(dtype), *map(parameter, strided)], state_dtype=state_dtype, rounding="nearest")
    for seed in range(2):
        set_grads(params_of(optimizer), seed)
        assert_step_follows_eager(optimizer)


@both_kinds
@pytest.mark.parametrize("options", [{}, dict(state_dtype=torch.int8)], ids=str)
def test_the_same_bits_on_any_number_of_threads(rule, options, set_threads, kernel):
    params, results = random_params(torch.bfloat16, shapes=LARGE), []
    for threads in (1, 3):
        set_threads(threads)
        optimizer = rule(clones(params), **options)
        train(optimizer, 2)
        results.append(snapshot(optimizer))
    assert_same(*results)


def test_8_bit_state_stays_near_the_built_in_rules(kernel):
    start = random_params(shapes=LARGE[:1])
    ours, built_in = beside_built_in(clones(start), state_dtype=torch.int8)
    for optimizer in (ours, built_in):
        train(optimizer, 5)
    (weight,), (wanted,) = params_of(ours), params_of(built_in)
    assert ours.state[weight]["exp_avg_sq"].dtype == torch.int8
    assert (weight - wanted).norm() < 0.01 * (wanted - start[0]).norm()


@pytest.mark.parametrize("rounding", ["auto", "compensated"])
@pytest.mark.parametrize("counter", ["state", "group", None])
def test_16_bit_weights_keep_small_updates(rounding, counter, kernel):
    weight = parameter(torch.ones(2000, dtype=torch.bfloat16), 1e-3)
    optimizer = written(descent, counter=counter)([weight], {}, rounding=rounding)
    for _ in range(100):
        optimizer.step()
    assert weight.float().mean().item() == pytest.approx(0.9, abs=0.003)


@both_kinds
def test_clipping_and_loss_scaling_come_before_the_rule(rule, kernel):
    params = random_params()
    ours, plain = rule(params, max_grad_norm=0.5), rule(clones(params))
    set_grads(params, 0, scale=1024)
    set_grads(params_of(plain), 0)
    grads = [param.grad.clone() for param in params]
    norm = torch.nn.utils.clip_grad_norm_(params_of(plain), 0.5)
    ours.step(div_scale=1024)
    plain.step()
    assert_follows(ours, plain)
    assert_close(ours.grad_norm, norm)
    assert_same([param.grad for param in params], grads)


@pytest.mark.parametrize("counter", ["state", "group"])
def test_stepping_in_backward_counts_each_iteration_once(counter, kernel):
    rule = written(lambda weight, grad, state, group, step: weight - step * grad / grad.norm(), counter=counter)
    weights = [parameter(torch.zeros(4)) for _ in range(3)]
    optimizer = rule(weights, {})
    goptim.step_in_backward(optimizer)
    for _ in range(3):
        sum(weight.sum() for weight in weights).backward()
        optimizer.step()
    assert_same([weight.detach() for weight in weights], [torch.full((4,), -3.0)] * 3)


@both_kinds
@pytest.mark.parametrize("options", [{}, dict(state_dtype=torch.int8, rounding="compensated")], ids=str)
def test_a_checkpoint_a_pickle_and_a_copy_go_on_alike(rule, options, kernel):
    optimizer = rule(random_params(torch.bfloat16, shapes=LARGE), **options)
    train(optimizer, 2)
    loaded = rule(clones(params_of(optimizer)), **options)
    loaded.load_state_dict(through_disk(optimizer.state_dict()))
    others = loaded, pickle.loads(pickle.dumps(optimizer)), copy.deepcopy(optimizer)
    for each in (optimizer, *others):
        train(each, 2, first=2)
    for other in others:
        assert_same(snapshot(other), snapshot(optimizer))


def test_lazy_steps_the_named_rows_as_the_built_in_rule_does(kernel):
    optimizers = beside_built_in(random_params(shapes=[(20, 40)]), lazy=True)
    for optimizer in optimizers:
        for rows in ([3, 7, 3], [7, 19]):
            (table,) = params_of(optimizer)
            table.grad = None
            torch.nn.functional.embedding(torch.tensor(rows), table, sparse=True).square().sum().backward()
            optimizer.step()
    assert_follows(*optimizers)


@pytest.mark.parametrize("option", ["lazy", "offload"])
def test_a_rule_with_sums_cannot_step_in_parts(option):
    with pytest.raises(ValueError, match=f"{option}=True .* takes a sum"):
        Standardised(random_params(), **{option: True})
    optimizer = Standardised(random_params())
    with pytest.raises(ValueError, match="takes a sum"):
        optimizer.add_param_group({"params": random_params(), option: True})
    assert len(optimizer.param_groups) == 1
    setattr(optimizer, option, True)
    with refused(optimizer, ValueError, "takes a sum"):
        train(optimizer, 1)


def test_slots_start_as_declared_and_wide_ones_never_narrow(kernel):
    def update(weight, grad, state, *_):
        state["first"] = state.get("first", grad)
        return weight - grad

    slots = {"number": Slot(start=3), "copy": Slot(start="weight"), "wide": Slot(wide=True), "first": Slot(start=None)}
    weight = parameter(torch.full((5,), 8.0, dtype=torch.bfloat16))
    optimizer = written(update, slots)([weight], {}, state_dtype=torch.bfloat16)
    for grad in (2.0, 1.0):
        weight.grad = torch.full_like(weight, grad)
        optimizer.step()
    found = {key: (value.dtype, value.flatten()[0].item()) for key, value in optimizer.state[weight].items()}
    narrow, wide = torch.bfloat16, torch.float32
    assert found == dict(step=(wide, 2), number=(narrow, 3), copy=(wide, 8), wide=(wide, 0), first=(narrow, 2))


def test_slots_may_depend_on_the_group(kernel):
    rule = written(descent, lambda group: {"rate": Slot(start=group["lr"])} if group["keeps"] else {}, None)
    a, b = parameter(torch.ones(1), 1.0), parameter(torch.ones(1), 1.0)
    optimizer = rule([{"params": [a]}, {"params": [b], "keeps": False}], dict(lr=0.5, keeps=True))
    optimizer.step()
    assert_same(optimizer.state_dict()["state"], {0: {"rate": torch.tensor([0.5])}})


@pytest.mark.filterwarnings("ignore:.*duplicate parameters")
def test_update_is_called_once_for_each_step_number_and_for_each_shape_that_it_asks_for(kernel):
    calls = []

    def update(weight, grad, state, group, step):
        calls.append((step, weight.numel() if group["asks"] else None))
        return weight + step

    late, twice, *others = params = random_params(shapes=[(2,), (3,), (2,), (3,), (2,)])
    optimizer = written(update)([*params, twice], dict(asks=False))
    set_grads([twice, *others], 0)
    optimizer.step()
    assert calls == [(1, None), (2, None)]
    optimizer.param_groups[0]["asks"], before = True, snapshot(optimizer)
    train(optimizer, 1)
    assert calls[2:] == [(1, 2), (3, 3), (2, 2), (2, 3), (4, 3)]
    assert_close(late, before[0][0] + 1)
    assert_close(twice, before[1][0] + 3 + 4)


def test_a_groups_count_stands_still_in_a_skipped_step_and_goes_with_its_checkpoint():
    weight = parameter(torch.zeros(2), 1.0)
    optimizer = written(descent, counter="group")([weight], {}, max_grad_norm=10)
    unstepped = optimizer.state_dict()
    optimizer.step()
    weight.grad[0] = math.inf
    with pytest.warns(RuntimeWarning, match="skipped"):
        optimizer.step()
    assert optimizer.param_groups[0]["step"] == 1
    optimizer.load_state_dict(unstepped)
    assert "step" not in optimizer.param_groups[0]


def test_update_may_be_a_method_and_the_rate_a_tensor(kernel):
    class Scaled(goptim.Optimizer):
        factor = 1

        def update(self, weight, grad, state, group, step):
            return weight - group["lr"] * self.factor * grad

    weight = parameter(torch.zeros(2), 1.0)
    optimizer = Scaled([weight], dict(lr=torch.tensor(0.5)))
    optimizer.factor = 3
    optimizer.step()
    assert weight.tolist() == [-1.5, -1.5]


@both_kinds
def test_explain_names_the_kernel(rule):
    assert {route.backend for route in goptim.explain(rule(random_params()))} == {goptim.info().isa}


@pytest.mark.slow
def test_a_compiled_training_step_works(kernel):
    optimizers = beside_built_in(random_params())
    for optimizer in optimizers:
        compiled = torch.compile(lambda optimizer=optimizer: optimizer.step(), backend="eager")
        for seed in range(2):
            set_grads(params_of(optimizer), seed)
            compiled()
    assert_follows(*optimizers)


def endless(weight, *_):
    while True:
        weight = weight + 1


def endless_sums(weight, *_):
    while True:
        weight = weight - weight.mean()


@pytest.mark.parametrize(
    ("update", "error", "message"),
    [
        (endless, ValueError, "at most 4096 operations"),
        (endless_sums, ValueError, "at most 64 sums"),
        (lambda *_: None, TypeError, "must return the new weight"),
        (lambda weight, _, state, *__: state.setdefault("other", weight), ValueError, "but the slots are"),
        (lambda weight, _, state, *__: state.pop("slot"), ValueError, "but the slots are"),
        (lambda weight, _, state, *__: state.update(slot=None) or weight, TypeError, "no tensor"),
        (lambda weight, _, __, group, ___: weight * group["absent"], KeyError, "absent"),
    ],
)
def test_a_faulty_rule_changes_nothing_in_any_group(update, error, message):
    def second_fails(weight, grad, state, group, step):
        return update(weight, grad, state, group, step) if group["fails"] else weight - grad

    groups = [{"params": random_params(), "fails": fails} for fails in (False, True)]
    optimizer = written(second_fails, {"slot": Slot()})(groups, {})
    with refused(optimizer, error, message):
        train(optimizer, 1)


def test_bad_state_and_a_bad_rate_change_nothing():
    optimizer = MyAdamW(random_params())
    train(optimizer, 1)
    state = optimizer.state[params_of(optimizer)[2]]
    for key, bad in (("exp_avg", torch.zeros(3)), ("step", torch.tensor(math.nan)), ("step", torch.tensor(-1.0))):
        good, state[key] = state[key], bad
        with refused(optimizer, RuntimeError, f"parameter 2: {key}"):
            optimizer.step()
        state[key] = good
    optimizer.param_groups[0]["lr"] = math.nan
    with refused(optimizer, ValueError, "lr is nan"):
        optimizer.step()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: goptim.Optimizer, TypeError, "needs a method update"),
        (lambda: written(lambda weight, grad: weight), TypeError, "needs a method update"),
        (lambda: written(descent, counter=True), ValueError, "Invalid Rule.counter"),
        (lambda: written(descent, {"m": 0.0}), TypeError, "dict of goptim.Slot"),
        (lambda: written(descent, dict.fromkeys("abcde", Slot())), ValueError, "at most 4"),
        (lambda: written(descent, {"step": Slot()}), ValueError, "cannot call a slot 'step'"),
        (lambda: written(descent, {"m": Slot(), "m_scale": Slot()}), ValueError, "cannot call a slot 'm_scale'"),
        (lambda: Slot(start="grad"), ValueError, "Invalid start"),
        (lambda: Slot(start=-1, squared=True), ValueError, "never negative"),
    ],
)
def test_a_faulty_declaration_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()(random_params(), {})


@pytest.mark.parametrize("name", ["Optimizer", "Slot", "Lamb", "Lars", "RMSpropTF"])
def test_the_docstrings_examples(name):
    failed, attempted = doctest.testmod(sys.modules[getattr(goptim, name).__module__])
    assert attempted > 0
    assert failed == 0


def from_the_manual(name):
    page = (Path(__file__).parents[2] / "docs" / "writing.md").read_text("utf-8")
    (code,) = (block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if f"class {name}(" in block)
    with native():
        exec(code, names := {})
    return names[name]


def test_the_manuals_ademamix_follows_the_papers_equations(kernel):
    (weight,) = random_params(torch.float64, shapes=[(50,)])
    wanted, fast, slow, squares = weight.detach().clone(), 0, 0, 0
    optimizer = from_the_manual("AdEMAMix")([weight], lr=0.1, warmup=4, weight_decay=0.2)
    for step in range(1, 7):
        train(optimizer, 1, step)
        start, end, share = math.log(0.9), math.log(0.9999), step / 4
        beta3 = 0.9999 if share >= 1 else math.exp(start * end / ((1 - share) * end + share * start))
        fast, slow = 0.9 * fast + 0.1 * weight.grad, beta3 * slow + (1 - beta3) * weight.grad
        squares = 0.999 * squares + 0.001 * weight.grad**2
        mix = fast / (1 - 0.9**step) + min(5 * share, 5) * slow
        wanted -= 0.1 * (mix / ((squares / (1 - 0.999**step)).sqrt() + 1e-8) + 0.2 * wanted)
    assert_close(weight, wanted)


@pytest.mark.integration
def test_the_manuals_cautious_adamw_follows_timms(kernel):
    """They count the agreeing elements differently, by one."""
    start = random_params(shapes=[(100, 100)])
    ours = from_the_manual("CautiousAdamW")(clones(start), lr=0.01)
    theirs = require_module("timm.optim").AdamWLegacy(clones(start), lr=0.01, caution=True)
    for optimizer in (ours, theirs):
        train(optimizer, 5)
    torch.testing.assert_close(params_of(ours), params_of(theirs), rtol=0, atol=3e-5)
