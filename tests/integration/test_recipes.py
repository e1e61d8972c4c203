"""The recipes of docs/frameworks.md, each beside the trap that it avoids."""

import pytest
import test_lightning
import torch
from regression import STEPS, assert_trained_alike, fit, network, weights
from test_hugging_face import accelerate, trained, trainer_of  # noqa: F401

import goptim
from support import assert_same, native, params_of, require_module

pytestmark = pytest.mark.integration


def test_trainer_with_bfloat16_and_int8(tmp_path):
    want = trained(trainer_of(tmp_path, goptim.AdamW))
    options = dict(rounding="stochastic", state_dtype=torch.int8, weight_decay=0.5)
    trainer = trainer_of(tmp_path, goptim.AdamW, torch.bfloat16, **options)
    with native(rows=4 * STEPS):
        got = trained(trainer).float()
    assert (got - want).abs().mean() < (want - weights(network())).abs().mean() / 5
    assert trainer.optimizer.state[trainer.model.network[0].weight]["exp_avg"].dtype == torch.int8
    assert [group["weight_decay"] for group in trainer.optimizer.param_groups] == [trainer.args.weight_decay, 0]


def test_peft_adapters_are_float32_unless_told_otherwise():
    peft = require_module("peft")

    def tuned(rounding, **options):
        model = peft.get_peft_model(network(torch.bfloat16), peft.LoraConfig(target_modules=["0"]), **options)
        optimizer = goptim.AdamW([param for param in model.parameters() if param.requires_grad], rounding=rounding)
        with native(rows=2 * STEPS):
            fit(model, optimizer)
        return params_of(optimizer), str(goptim.explain(optimizer))

    adapters, explanation = tuned("stochastic")
    assert {adapter.dtype for adapter in adapters} == {torch.float32}
    assert_same(adapters, tuned("nearest")[0])
    assert 'rounding="stochastic" does nothing' in explanation
    adapters, explanation = tuned("stochastic", autocast_adapter_dtype=False)
    assert {adapter.dtype for adapter in adapters} == {torch.bfloat16}
    assert "Note" not in explanation


def test_timms_registry(monkeypatch):
    timm_optim = require_module("timm.optim")
    registry = require_module("timm.optim._optim_factory").default_registry
    monkeypatch.setattr(registry, "_optimizers", dict(registry._optimizers))

    def built(name):
        model = network()
        return model, timm_optim.create_optimizer_v2(model, name, lr=0.01, weight_decay=0.05)

    for name in ("goptimadamw", "goptim_adamw"):
        registry.register(timm_optim.OptimInfo(name, goptim.AdamW, has_betas=True))
    ours, theirs = built("goptimadamw"), built("adamw")
    fit(*theirs)
    with native(rows=4 * STEPS):
        fit(*ours)
    assert_trained_alike(weights(ours[0]), weights(theirs[0]))
    assert type(built("goptim_adamw")[1]) is torch.optim.AdamW


def test_stable_baselines():
    baselines = require_module("stable_baselines3")

    def agent(**policy_kwargs):
        sizes = dict(n_steps=32, batch_size=16, n_epochs=2)
        return baselines.PPO("MlpPolicy", "CartPole-v1", policy_kwargs=policy_kwargs, seed=0, device="cpu", **sizes)

    want = agent().learn(32).policy
    with native(rows=4 * len(list(want.parameters()))):
        got = agent(optimizer_class=goptim.Adam, optimizer_kwargs=dict(eps=1e-5)).learn(32).policy
    assert_trained_alike(weights(got), weights(want))
    assert got.optimizer.defaults["eps"] == want.optimizer.defaults["eps"]
    assert agent(optimizer_class=goptim.Adam).policy.optimizer.defaults["eps"] == 1e-8


def test_lightning_refuses_to_clip_a_fused_optimizer_under_any_mixed_precision(tmp_path, kernel):
    settings = dict(precision="bf16-mixed", epochs=1)
    with pytest.raises(RuntimeError, match="does not allow for gradient clipping"):
        test_lightning.fit(goptim.AdamW, tmp_path, options=dict(fused=True), gradient_clip_val=0.5, **settings)
    want = test_lightning.fit(goptim.AdamW, tmp_path, gradient_clip_val=0.5, **settings)
    got = test_lightning.fit(goptim.AdamW, tmp_path, options=dict(fused=True, max_grad_norm=0.5), **settings)
    assert_trained_alike(got, want)
