"""Recipes that name other packages' optimizers run and resume unedited, and our kernels make their updates."""

import pytest
import torch
import unedited
from unedited import HALFWAY, STEPS, weights

import goptim
from goptim._patch import tally
from support import assert_same, counting, require_module

pytestmark = pytest.mark.integration


def timm_with_lamb(folder):
    """As timm's train.py has it, with a warm-up and a cosine."""
    timm = require_module("timm")
    optim, scheduler, utils = (require_module(f"timm.{name}") for name in ("optim", "scheduler", "utils"))

    def fit(steps):
        torch.manual_seed(0)
        model = timm.create_model("test_vit", img_size=32, depth=1, num_classes=10)
        optimizer = optim.create_optimizer_v2(model, "lamb", lr=5e-3, weight_decay=0.02)
        schedule = scheduler.CosineLRScheduler(optimizer, STEPS, warmup_t=2, warmup_lr_init=1e-6)
        for step in unedited.resumable(folder, model, optimizer, steps):
            schedule.step(step)
            images = torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(step))
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), torch.arange(4)).backward()
            utils.dispatch_clip_grad(model.parameters(), 5.0)
            optimizer.step()
        return model

    return fit(range(STEPS)), fit(range(HALFWAY, STEPS))


def t5_with_adafactor(folder):
    """t5-small's architecture, shrunk. Trainer clips through Accelerate."""
    transformers = require_module("transformers")
    sizes = dict(vocab_size=50, d_model=16, d_kv=4, d_ff=32, num_layers=1, num_heads=2)

    def fit(checkpoint):
        torch.manual_seed(0)
        model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
        rows = [{"input_ids": row, "labels": row.flip(0)} for row in torch.randint(1, 50, (8 * STEPS, 6))]
        quiet = dict(use_cpu=True, report_to="none", disable_tqdm=True)
        arguments = transformers.TrainingArguments(
            folder, optim="adafactor", max_steps=STEPS, save_steps=HALFWAY, learning_rate=1e-3, **quiet
        )
        transformers.Trainer(model, arguments, train_dataset=rows).train(checkpoint)
        return model

    return fit(None), fit(str(folder / f"checkpoint-{HALFWAY}"))


def places_of(what):
    return [(bool(entry.kernel), count) for entry, count in tally.counts.items() if what in entry.what]


@pytest.mark.parametrize(("recipe", "name"), [(timm_with_lamb, "Lamb"), (t5_with_adafactor, "Adafactor")])
def test_a_recipe_runs_and_resumes_on_the_kernels(recipe, name, tmp_path):
    tally.clear()
    with goptim.patch(), counting() as count:
        whole, resumed = recipe(tmp_path)
    assert places_of(name) == places_of(tally.CLIPPING) == [(True, STEPS + HALFWAY)]
    assert count.rows >= (STEPS + HALFWAY) * len(list(whole.parameters()))  # the probes add a few
    assert_same(weights(resumed), weights(whole))
    torch.testing.assert_close(weights(whole), weights(recipe(tmp_path)[0]), rtol=0, atol=1e-4)


def test_accelerate_clips_on_the_kernels():
    accelerator = require_module("accelerate").Accelerator(cpu=True)
    model = accelerator.prepare(unedited.network())
    accelerator.backward(unedited.loss_of(model, unedited.batch(0)))
    want = torch.nn.utils.get_total_norm([param.grad for param in model.parameters()])
    tally.clear()
    with goptim.patch():
        torch.testing.assert_close(accelerator.clip_grad_norm_(model.parameters(), 0.01), want)
        norm = torch.nn.utils.get_total_norm([param.grad for param in model.parameters()])
    assert norm.item() == pytest.approx(0.01, rel=1e-4)
    assert sum(count for on_kernel, count in places_of(tally.CLIPPING) if on_kernel) == 2
