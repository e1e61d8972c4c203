"""`step_in_backward` under frameworks that accumulate, clip or average gradients."""

import contextlib
import warnings

import pytest
import test_lightning
import torch
from regression import OPTIONS, batch, loss_of, network, weights
from test_hugging_face import accelerate, trained, trainer_of  # noqa: F401

import goptim
from support import assert_close, assert_same, native, parameter, require_module

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("error:step_in_backward")]
LATE_CLIPPING = "clipping cannot work with step_in_backward"


def in_backward(*arguments, **options):
    optimizer = goptim.AdamW(*arguments, **options)
    goptim.step_in_backward(optimizer)
    return optimizer


def accumulating_trainer(folder, rule, max_grad_norm):
    trainer = trainer_of(folder, rule, instance=True)
    trainer.args.max_steps, trainer.args.gradient_accumulation_steps = 5, 4
    trainer.args.max_grad_norm = max_grad_norm
    return trainer


def test_trainer_accumulates(tmp_path):
    want = trained(accumulating_trainer(tmp_path, goptim.AdamW, 0))
    trainer, left = accumulating_trainer(tmp_path, in_backward, 0), []
    trainer.optimizer.register_step_pre_hook(lambda *_: left.extend(param.grad for param in trainer.model.parameters()))
    with native(rows=4 * 5):
        assert_same(trained(trainer), want)
    assert left == [None] * 4 * 5


def test_trainers_clipping_warns(tmp_path):
    with pytest.warns(UserWarning, match="Trainer's max_grad_norm=1.0 clips nothing"), native(rows=4 * 5):
        trained(accumulating_trainer(tmp_path, in_backward, 1.0))


@pytest.mark.parametrize("patch", [contextlib.nullcontext, goptim.patch], ids=["alone", "under patch"])
def test_accelerates_clipping_raises(accelerate, patch):  # noqa: F811
    accelerator, model, other = accelerate.Accelerator(cpu=True), network(), parameter(torch.zeros(4), 1)
    model, _ = accelerator.prepare(model, in_backward(model.parameters()))
    with patch():
        accelerator.backward(loss_of(model, batch(0)))
        with pytest.raises(RuntimeError, match=LATE_CLIPPING):
            accelerator.clip_grad_norm_(max_norm=1, parameters=model.parameters())
        assert accelerator.clip_grad_norm_(iter([other]), 1, norm_type=1) == 4
    assert_close(other.grad, torch.full((4,), 0.25))


@pytest.mark.parametrize("attached", ["before prepare", "after prepare"])
def test_accelerate_accumulates(accelerate, attached):  # noqa: F811
    def fit(rule, attach=lambda _: None):
        accelerator, model = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=4), network()
        model, optimizer = accelerator.prepare(model, rule(model.parameters(), **OPTIONS))
        attach(optimizer)
        for index in range(21):  # the last leaves Accelerate in the middle of accumulating
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, batch(index)))
                optimizer.step()
                optimizer.zero_grad()
        return weights(model)

    want = fit(goptim.AdamW)
    with native(rows=4 * 5):
        got = fit(in_backward) if attached == "before prepare" else fit(goptim.AdamW, goptim.step_in_backward)
    assert_same(got, want)
    unrelated = network()
    in_backward(unrelated.parameters())
    with native(rows=4):
        loss_of(unrelated, batch(0)).backward()


@pytest.mark.parametrize(
    ("settings", "message"),
    [(dict(accumulate_grad_batches=3), "several backward passes"), (dict(gradient_clip_val=0.5), "gradient_clip_val")],
)
def test_lightning_warns(settings, message, tmp_path):
    with pytest.warns(UserWarning, match=message):
        test_lightning.fit(in_backward, tmp_path, **settings)


def test_lightning_is_quiet_otherwise(tmp_path, kernel):
    assert_same(test_lightning.fit(in_backward, tmp_path), test_lightning.fit(goptim.AdamW, tmp_path))


@pytest.mark.parametrize("package", ["timm", "opacus"])
def test_explain_sees_through_wrappers_that_step_in_backward_must_not(package):
    optimizer = goptim.AdamW(network().parameters())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if package == "timm":
            wrapper = require_module("timm.optim").Lookahead(optimizer)
        else:
            private = require_module("opacus.optimizers").DPOptimizer
            wrapper = private(optimizer, noise_multiplier=1.0, max_grad_norm=1.0, expected_batch_size=4)
    assert goptim.explain(wrapper) == goptim.explain(optimizer)
    with pytest.raises(TypeError, match=package):
        goptim.step_in_backward(wrapper)
