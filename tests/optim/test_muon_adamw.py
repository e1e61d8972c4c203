"""MuonAdamW is torch's Muon beside torch's AdamW."""

import copy
import doctest

import pytest
import torch
from torch import nn

import goptim
from goptim._optim import muon_adamw
from support import (
    Subclass,
    assert_close,
    assert_same,
    clones,
    counting,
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

MATRICES, OTHERS = [(24, 40), (40, 24)], [(7,), (9, 5)]


def marked(matrices, others):
    return [{"params": matrices, "use_muon": True}, {"params": others, "use_muon": False}]


def muons_names(model):
    groups = goptim.MuonAdamW(model).param_groups
    assert sorted(name for group in groups for name in group["param_names"]) == sorted(dict(model.named_parameters()))
    return [name for group in groups if group["use_muon"] for name in group["param_names"]]


@pytest.mark.parametrize("max_norm", [None, 0.5])
@pytest.mark.parametrize("shared", [{}, {"lr": 0.02, "weight_decay": 0.25, "eps": 1e-3}], ids=str)
def test_it_follows_torchs_two(shared, max_norm):
    start = random_params(shapes=MATRICES + OTHERS)
    ours, theirs = clones(start), clones(start)
    optimizer = goptim.MuonAdamW(marked(ours[:2], ours[2:]), max_grad_norm=max_norm, **shared)
    halves = torch.optim.Muon(theirs[:2], **shared), torch.optim.AdamW(theirs[2:], **shared)
    for seed in range(3):
        with native(rows=2 * 2 + 2):
            train(optimizer, 1, seed)
        set_grads(theirs, seed)
        if max_norm:
            assert_close(optimizer.grad_norm, nn.utils.clip_grad_norm_(theirs, max_norm))
        for half in halves:
            half.step()
    for group, half in zip(optimizer.param_groups, halves, strict=True):
        for key in ("lr", "weight_decay", "eps"):
            assert group[key] == half.defaults[key]
        for got, want in zip(group["params"], params_of(half), strict=True):
            assert optimizer.state[got].keys() == half.state[want].keys()
            for key, value in half.state[want].items():
                assert_close(optimizer.state[got][key], value)
    for got, want, first in zip(ours[:2], theirs[:2], start, strict=False):
        assert (got - want).norm() < 0.05 * (want - first).norm()  # torch's products have 8 bits
    for got, want in zip(ours[2:], theirs[2:], strict=True):
        assert_close(got, want)


@pytest.mark.filterwarnings("ignore:goptim steps")
@pytest.mark.parametrize("kind", [torch.Tensor, Subclass])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_convolutions_weight_steps_as_a_matrix(layout, kind):
    values = torch.randn(6, 4, 3, 3)
    weight = values.clone(memory_format=layout).as_subclass(kind).requires_grad_()
    matrix = values.flatten(1).clone().as_subclass(kind).requires_grad_()
    optimizers = goptim.MuonAdamW([{"params": [weight], "use_muon": True}], lr=0.1), goptim.Muon([matrix], lr=0.1)
    with counting() as count:
        for _ in range(2):
            grad = torch.randn(6, 4, 3, 3)
            weight.grad, matrix.grad = grad.contiguous(memory_format=layout), grad.flatten(1)
            for optimizer in optimizers:
                optimizer.step()
    assert (count.rows, count.by_torch) == ((0, 4) if kind is Subclass else (8, 0))
    assert_same(weight.detach().flatten(1), matrix.detach())


def test_a_module_keeps_its_embeddings_head_and_vectors_for_adamw():
    model = nn.ModuleDict(
        {
            "tokens": nn.Embedding(9, 4),
            "conv": nn.Conv2d(4, 4, 3),
            "attention": nn.MultiheadAttention(4, 2),
            "norm": nn.LayerNorm((4, 4)),
            "tied": nn.Linear(4, 9),
            "last": nn.Linear(4, 2),
        }
    )
    model.tied.weight = model.tokens.weight
    model.pos_embed, model.cls_token = parameter(torch.ones(5, 4)), parameter(torch.ones(1, 1, 4))
    assert muons_names(model) == ["conv.weight", "attention.in_proj_weight", "attention.out_proj.weight"]
    assert muons_names(nn.ModuleDict({"head": nn.Linear(4, 2), "body": nn.Linear(4, 4)})) == ["body.weight"]
    blocks = nn.ModuleList([nn.ModuleDict({"output": nn.Linear(4, 4)})])
    assert muons_names(nn.ModuleDict({"output": nn.Linear(4, 9), "blocks": blocks})) == ["blocks.0.output.weight"]


@pytest.mark.integration
def test_trainer_holds_it_and_resumes(tmp_path):
    transformers = require_module("transformers")

    def fit(**resume):
        torch.manual_seed(0)
        sizes = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))
        assert {name.split(".")[-2].rpartition("_")[2] for name in muons_names(model)} == {"proj"}
        data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (32, 8))]
        arguments = transformers.TrainingArguments(tmp_path, max_steps=4, save_steps=2, use_cpu=True, report_to=[])
        with native():
            transformers.Trainer(
                model, arguments, train_dataset=data, optimizers=(goptim.MuonAdamW(model), None)
            ).train(**resume)
        return model.state_dict()

    assert_same(fit(), fit(resume_from_checkpoint=tmp_path / "checkpoint-2"))


def test_a_checkpoint_and_a_copy_resume(kernel):
    params = random_params(shapes=MATRICES + OTHERS)
    optimizer = goptim.MuonAdamW(marked(params[:2], params[2:]), lr=0.02, adamw_lr=1e-3)
    assert [group["lr"] for group in optimizer.param_groups] == [0.02, 1e-3]
    train(optimizer, 2)
    others = clones(params)
    loaded, copied = goptim.MuonAdamW(marked(others[:2], others[2:])), copy.deepcopy(optimizer)
    loaded.load_state_dict(through_disk(optimizer.state_dict()))
    for one in (optimizer, loaded, copied):
        train(one, 2, first=2)
    assert_same([snapshot(loaded), snapshot(copied)], [snapshot(optimizer)] * 2)


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ({}, "use_muon"),
        ({"use_muon": True, "params": [torch.ones(3)]}, r"two or more dimensions, not shape \[3\]"),
        ({"use_muon": True, "adjust_lr_fn": "other"}, "adjust_lr_fn"),
        ({"use_muon": True, "state_dtype": torch.int8}, "does not offer"),
        ({"use_muon": False, "betas": (0.9, 1.0)}, "beta2"),
        ({"use_muon": False, "lr": -1}, "learning rate"),
    ],
)
def test_a_bad_group_is_refused(group, message):
    optimizer = goptim.MuonAdamW([{"params": [torch.ones(2, 2)], "use_muon": True}])
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": [torch.ones(2, 2)]} | group)
    assert len(optimizer.param_groups) == 1


def test_the_docstrings_example(kernel):
    assert tuple(doctest.testmod(muon_adamw)) == (0, 6)
