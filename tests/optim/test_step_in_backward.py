"""`goptim.step_in_backward`."""

import copy
import gc
import warnings
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import goptim
from support import RULES, assert_same, native, parameter, random_params, refused, snapshot, through_disk


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(70, 64)
        self.hidden = torch.nn.Linear(64, 64)
        self.head = torch.nn.Linear(64, 70)
        self.head.weight = self.embedding.weight

    def forward(self, seed):
        tokens = torch.randint(70, (9,), generator=torch.Generator().manual_seed(seed)).to(self.head.bias.device)
        logits = self.head(self.hidden(self.embedding(tokens[:-1])).tanh())
        return torch.nn.functional.cross_entropy(logits, tokens[1:])


def two_runs(rule="AdamW", dtype=torch.float32, device="cpu", **options):
    """Equal models and optimizers, each with two groups."""
    model = Tied().to(device, dtype)
    runs = []
    for each in (model, copy.deepcopy(model)):
        first, *rest = each.parameters()
        runs.append((each, getattr(goptim, rule)([{"params": first, "lr": 0.1}, {"params": rest}], **options)))
    return runs


def usual_step(model, optimizer, *seeds):
    for seed in seeds:
        model(seed).backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.bfloat16, {"rounding": "stochastic", "state_dtype": torch.bfloat16}),
        (torch.bfloat16, {"rounding": "compensated", "state_dtype": torch.int8}),
    ],
    ids=str,
)
@pytest.mark.parametrize("rule", RULES)
def test_it_gives_the_usual_bits_with_tied_weights_and_a_scheduler(rule, dtype, options):
    (model, optimizer), (twin, usual) = two_runs(rule, dtype, **options)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (optimizer, usual)]
    goptim.step_in_backward(optimizer)
    for seed in range(3):
        with native(rows=4):
            model(seed).backward()
        assert all(param.grad is None for param in model.parameters())
        usual_step(twin, usual, seed)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            for scheduler in schedulers:
                scheduler.step()
    assert_same(snapshot(optimizer), snapshot(usual))


def test_a_later_step_is_harmless_and_remove_undoes_it(device, kernel):
    (model, optimizer), (twin, usual) = two_runs(device=device)
    handle = goptim.step_in_backward(optimizer)
    usual_step(model, optimizer, 0)
    usual_step(twin, usual, 0)
    handle.remove()
    handle.remove()
    model(1).backward()
    assert_same(snapshot(optimizer), snapshot(usual))
    optimizer.step(div_scale=2)
    twin(1).backward()
    usual.step(div_scale=2)
    assert_same(snapshot(optimizer), snapshot(usual))
    assert not getattr(optimizer, "_step_supports_amp_scaling", False)


def test_gradients_never_exist_all_at_once(kernel):
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(6)))
    alive = []
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(
            lambda _: alive.append(sum(p.grad is not None for p in model.parameters()))
        )
    goptim.step_in_backward(goptim.AdamW(model.parameters()))
    model(torch.ones(4)).sum().backward()
    assert alive == [1] * 6


def test_pausing_accumulates(kernel):
    (model, optimizer), (twin, usual) = two_runs()
    handle = goptim.step_in_backward(optimizer)
    with pytest.raises(KeyError), handle.paused():
        with handle.paused():
            model(0).backward()
        model(1).backward()
        raise KeyError
    assert not optimizer.state
    model(2).backward()
    usual_step(twin, usual, 0, 1, 2)
    assert_same(snapshot(optimizer), snapshot(usual))


def test_it_follows_a_loaded_checkpoint(kernel):
    (model, optimizer), (twin, usual) = two_runs()
    goptim.step_in_backward(optimizer)
    usual_step(twin, usual, 0)
    usual.param_groups[1]["lr"] = 0.05
    model.load_state_dict(twin.state_dict())
    optimizer.load_state_dict(through_disk(usual.state_dict()))
    model(1).backward()
    usual_step(twin, usual, 1)
    assert_same(snapshot(optimizer), snapshot(usual))


def test_parameters_that_thaw_or_join_later_step_too():
    thawed, joined = parameter(torch.ones(())).requires_grad_(False), parameter(torch.ones(()))
    optimizer = goptim.Adam([thawed], lr=0.25)
    goptim.step_in_backward(optimizer)
    assert not thawed.requires_grad
    optimizer.add_param_group({"params": joined, "lr": 0.5})
    with native(rows=2):
        (thawed.requires_grad_() + joined).backward()
    assert [thawed.item(), joined.item()] == pytest.approx([0.75, 0.5])


@pytest.mark.parametrize(("name", "value"), [("max_grad_norm", 1), ("differentiable", True)])
def test_options_that_cannot_work_are_refused(name, value):
    with pytest.raises(ValueError, match=name):
        goptim.step_in_backward(goptim.AdamW(random_params(), **{name: value}))


def test_clipping_turned_on_later_is_refused():
    (model, optimizer), _ = two_runs()
    goptim.step_in_backward(optimizer)
    optimizer.max_grad_norm = 1
    with refused(optimizer, ValueError, "max_grad_norm"):
        model(0).backward()


def test_loss_scaling_is_refused():
    (model, optimizer), _ = two_runs()
    goptim.step_in_backward(optimizer)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(0)).backward()
    with pytest.raises(RuntimeError, match="GradScaler"):
        scaler.step(optimizer)
    with pytest.raises(RuntimeError, match="div_scale"):
        optimizer.step(div_scale=2)


def test_a_second_handle_and_other_optimizers_are_refused():
    optimizer = goptim.AdamW(random_params())
    handle = goptim.step_in_backward(optimizer)
    with pytest.raises(RuntimeError, match="already"):
        goptim.step_in_backward(optimizer)
    handle.remove()
    goptim.step_in_backward(optimizer)
    with pytest.raises(TypeError, match="goptim optimizer"):
        goptim.step_in_backward(torch.optim.AdamW(random_params()))


def test_a_shared_weight_under_checkpointing_steps_once_or_is_refused(kernel):
    def backward(use_reentrant):
        layer = torch.nn.Linear(4, 4)
        optimizer = goptim.AdamW(layer.parameters())
        goptim.step_in_backward(optimizer)
        hidden = torch.ones(4, requires_grad=True)
        for _ in range(2):
            hidden = checkpoint(layer, hidden, use_reentrant=use_reentrant)
        hidden.sum().backward()
        return optimizer.state[layer.weight]["step"]

    assert backward(use_reentrant=False) == 1
    with pytest.raises(RuntimeError, match="reentrant"):
        backward(use_reentrant=True)


def test_the_weights_keep_their_optimizer_alive_and_no_longer():
    model = Tied()
    before = model.hidden.weight.detach().clone()
    optimizer = weakref.ref(goptim.step_in_backward(goptim.AdamW(model.parameters()))._optimizer)
    gc.collect()
    with native():
        model(0).backward()
    assert not torch.equal(model.hidden.weight, before)
    del model
    gc.collect()
    assert optimizer() is None


def test_a_second_optimizer_on_the_same_weights_is_refused_and_hooks_nothing():
    free, taken = random_params(shapes=[(3,), (3,)])
    handle = goptim.step_in_backward(goptim.AdamW([taken]))
    second = goptim.AdamW([free, taken])
    with pytest.raises(RuntimeError, match="parameter 1 already steps in backward"):
        goptim.step_in_backward(second)
    free.sum().backward()
    assert free.grad is not None
    handle.remove()
    goptim.step_in_backward(second)


def test_a_saved_parameter_leaves_its_hook_behind():
    (param,) = random_params(shapes=[(3,)])
    goptim.step_in_backward(goptim.AdamW([param]))
    loaded = through_disk(param)
    loaded.sum().backward()
    assert loaded.grad is not None
    goptim.step_in_backward(goptim.AdamW([loaded]))


def test_a_parameter_follows_its_group_when_it_is_moved_or_removed():
    moved, removed, other = (parameter(torch.ones(2)) for _ in range(3))
    optimizer = goptim.Adam([{"params": [moved, removed]}, {"params": [other], "lr": 0.5}], lr=0.1)
    goptim.step_in_backward(optimizer)
    optimizer.param_groups[0]["params"].clear()
    optimizer.param_groups[1]["params"].append(moved)
    with native(rows=1):
        (moved + removed).sum().backward()
    torch.testing.assert_close(moved.detach(), torch.full((2,), 0.5))
    assert removed.tolist() == removed.grad.tolist() == [1, 1]
