"""Trainer and Accelerate, and the example that fine-tunes distilgpt2."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from regression import HALFWAY, OPTIONS, STEPS, assert_trained_alike, batch, loss_of, network, weights

import goptim
from support import assert_same, counting, native, require_module

pytestmark = pytest.mark.integration


@pytest.fixture(autouse=True)
def accelerate(quiet_cpu_stack):
    return require_module("accelerate")


class WithLoss(torch.nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.network = network(dtype)

    def forward(self, inputs):
        return {"loss": loss_of(self.network, inputs)}


def trainer_of(folder, rule=None, dtype=torch.float32, instance=False, **options):
    """With no rule, Trainer builds torch's AdamW from its arguments."""
    transformers = require_module("transformers")
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        save_steps=HALFWAY,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        adam_beta1=0.8,
        adam_beta2=0.95,
        weight_decay=0.0 if instance else 0.1,
        warmup_steps=1,
        optim="adamw_torch",
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    options |= dict(
        lr=arguments.learning_rate, betas=(arguments.adam_beta1, arguments.adam_beta2), eps=arguments.adam_epsilon
    )
    model, given = WithLoss(dtype), {}
    if rule and instance:
        given = dict(optimizers=(rule(model.parameters(), weight_decay=0.0, **options), None))
    elif rule:
        given = dict(optimizer_cls_and_kwargs=(rule, options))
    data = [{"inputs": row} for step in range(STEPS) for row in batch(step)]
    return transformers.Trainer(model, arguments, train_dataset=data, **given)


def trained(trainer, checkpoint=None):
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint / f"checkpoint-{HALFWAY}"))
    return weights(trainer.model)


@pytest.mark.parametrize("instance", [False, True], ids=["class", "instance"])
def test_trainer_follows_its_own_optimizer(instance, tmp_path):
    want = trained(trainer_of(tmp_path / "torch", instance=instance))
    trainer = trainer_of(tmp_path / "goptim", goptim.AdamW, instance=instance)
    with native(rows=4 * STEPS):
        assert_trained_alike(trained(trainer), want)
    assert {route.backend for route in goptim.explain(trainer.optimizer)} == {goptim.info().isa}


def test_trainer_ignores_its_arguments_rate_and_betas_for_a_class(tmp_path):
    """Which is why the recipe passes them."""
    trainer = trainer_of(tmp_path, goptim.AdamW)
    trainer.optimizer_cls_and_kwargs = goptim.AdamW, {}
    trainer.create_optimizer()
    assert {(group["lr"], group["betas"]) for group in trainer.optimizer.param_groups} == {(1e-3, (0.9, 0.999))}


MODES = pytest.mark.parametrize(
    "options",
    [
        {},
        dict(dtype=torch.bfloat16),
        dict(dtype=torch.bfloat16, rounding="compensated"),
        dict(dtype=torch.bfloat16, rounding="stochastic", state_dtype=torch.int8),
    ],
    ids=["float32", "bfloat16", "compensated", "stochastic int8"],
)


@MODES
def test_trainer_resumes_exactly_with_the_saved_options(options, tmp_path):
    want = trained(trainer_of(tmp_path / "first", goptim.AdamW, **options))
    plain = trainer_of(tmp_path / "resumed", goptim.AdamW, options.get("dtype", torch.float32))
    with native(rows=4 * (STEPS - HALFWAY)):
        assert_same(trained(plain, tmp_path / "first"), want)


@pytest.mark.parametrize(("source", "target"), [(None, goptim.AdamW), (goptim.AdamW, None)], ids=["from", "to"])
def test_trainer_checkpoint_moves_from_and_to_torch(source, target, tmp_path, kernel):
    want = trained(trainer_of(tmp_path / "first", source))
    assert_trained_alike(trained(trainer_of(tmp_path / "resumed", target), tmp_path / "first"), want)


def prepared(accelerate, rule, dtype=torch.float32, seed=0, **options):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = network(dtype, seed)
    optimizer = rule(model.parameters(), **OPTIONS, **options)
    return accelerator, *accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.LinearLR(optimizer))


def fit(accelerator, model, optimizer, scheduler, steps=range(STEPS)):
    for inputs in (half for step in steps for half in batch(step).chunk(2)):
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, inputs))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    return weights(model)


def test_accelerate_follows_torch(accelerate):
    want = fit(*prepared(accelerate, torch.optim.AdamW))
    with native(rows=4 * STEPS):
        assert_trained_alike(fit(*prepared(accelerate, goptim.AdamW)), want)


@MODES
def test_accelerate_resumes_exactly(accelerate, options, tmp_path, kernel):
    first, resumed = (prepared(accelerate, goptim.AdamW, seed=seed, **options) for seed in range(2))
    fit(*first, range(HALFWAY))
    first[0].save_state(tmp_path)
    resumed[0].load_state(tmp_path)
    assert_same(fit(*resumed, range(HALFWAY, STEPS)), fit(*first, range(HALFWAY, STEPS)))


def test_prepare_keeps_the_moments_of_float16_weights(accelerate, kernel):
    model = network(torch.float16)
    optimizer = goptim.AdamW(model.parameters())
    for param in model.parameters():
        param.grad = torch.full_like(param, 1e-4)
    optimizer.step()
    before = [state["exp_avg_sq"].clone() for state in optimizer.state.values()]
    _, wrapped = accelerate.Accelerator(cpu=True).prepare(model, optimizer)
    assert_same([state["exp_avg_sq"] for state in wrapped.state.values()], before)
    assert 0 < before[0].max() < 1e-9  # which float16 cannot hold


@pytest.mark.parametrize("rule", [goptim.AdamW, goptim.Lion])
def test_prepare_keeps_what_a_load_restored(accelerate, rule, kernel):
    def step(model, optimizer):
        loss_of(model, batch(0)).backward()
        optimizer.step()
        optimizer.zero_grad()

    first, model = network(torch.bfloat16), network(torch.bfloat16)
    saved, optimizer = rule(first.parameters(), lr=0.01, seed=3, max_grad_norm=0.5), rule(model.parameters())
    step(first, saved)
    model.load_state_dict(first.state_dict())
    optimizer.load_state_dict(saved.state_dict())
    step(*accelerate.Accelerator(cpu=True).prepare(model, optimizer))
    step(first, saved)
    assert_same(weights(model), weights(first))


def test_distilgpt2_example_follows_torch(tmp_path, monkeypatch, capsys):
    require_module("transformers")
    example = Path(__file__).parents[2] / "examples" / "finetune_distilgpt2.py"
    source = example.read_text()
    assert source.count("goptim.AdamW(") == 1
    with_torch = tmp_path / "with_torch.py"
    with_torch.write_text(source.replace("goptim.AdamW(", "torch.optim.AdamW("))

    def losses(script, rows):
        monkeypatch.setattr(sys, "argv", [str(script), "--steps=3"])
        with counting() as count:
            runpy.run_path(str(script), run_name="__main__")
        assert (count.rows, count.by_torch) == (rows, 0)
        return [float(loss) for loss in re.findall(r"held-out loss \w+: (\S+)", capsys.readouterr().out)]

    before, after = losses(example, rows=3 * 76)
    assert [before, after] == pytest.approx(losses(with_torch, rows=0), abs=2e-4)
    assert after < before - 0.01
