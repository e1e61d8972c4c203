"""Lightning's Trainer, which steps with a closure."""

import pytest
import torch
from regression import HALFWAY, OPTIONS, STEPS, assert_trained_alike, batch, loss_of, network, weights

import goptim
from support import assert_same, native, require_module

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore:.*does not have many workers")]


def fit(rule, folder, epochs=2, resume=None, options=(), **settings):
    """An epoch is half the steps. Leaves a checkpoint in the folder, and returns the weights."""
    lightning = require_module("lightning")

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network(seed=1 if resume else 0)

        def training_step(self, inputs):
            return loss_of(self.network, inputs)

        def configure_optimizers(self):
            optimizer = rule(self.parameters(), **OPTIONS, **dict(options))
            return [optimizer], [{"scheduler": torch.optim.lr_scheduler.LinearLR(optimizer), "interval": "step"}]

    quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False, enable_checkpointing=False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, default_root_dir=folder, **quiet, **settings)
    model, data = Regression(), torch.utils.data.DataLoader([batch(step) for step in range(HALFWAY)], None)
    trainer.fit(model, data, ckpt_path=resume)
    trainer.save_checkpoint(folder / "last.ckpt")
    return weights(model)


def test_follows_torch(tmp_path):
    want = fit(torch.optim.AdamW, tmp_path, gradient_clip_val=0.5)
    with native(rows=4 * STEPS):
        assert_trained_alike(fit(goptim.AdamW, tmp_path, gradient_clip_val=0.5), want)


def test_max_grad_norm_replaces_gradient_clip_val(tmp_path):
    want = fit(torch.optim.AdamW, tmp_path, gradient_clip_val=0.5)
    with native(rows=4 * STEPS):
        assert_trained_alike(fit(goptim.AdamW, tmp_path, options=dict(max_grad_norm=0.5)), want)


def test_clips_under_a_grad_scaler(tmp_path):
    """Lightning refuses this for an optimizer that claims to unscale gradients itself."""
    plugins = require_module("lightning.pytorch.plugins")

    def scaled(rule, **options):
        precision = plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))
        return fit(rule, tmp_path, gradient_clip_val=0.5, plugins=precision, options=options)

    want = scaled(torch.optim.AdamW)
    with native(rows=4 * STEPS):
        got = scaled(goptim.AdamW)
    # A weight that differs in its last bit may round to another float16 in the forward pass.
    assert (got - want).abs().mean() < OPTIONS["lr"] / 100
    with pytest.raises(RuntimeError, match="does not allow for gradient clipping"):
        scaled(goptim.AdamW, fused=True)


@pytest.mark.parametrize(
    "mode",
    [
        {},
        dict(precision="bf16-mixed"),
        dict(precision="bf16-true", options=dict(rounding="compensated")),
        dict(options=dict(state_dtype=torch.int8)),
    ],
    ids=["float32", "bf16-mixed", "compensated", "int8"],
)
def test_resumes_exactly_with_the_saved_options(mode, tmp_path):
    want = fit(goptim.AdamW, tmp_path, **mode)
    fit(goptim.AdamW, tmp_path, epochs=1, **mode)
    with native(rows=4 * HALFWAY):
        assert_same(fit(goptim.AdamW, tmp_path, resume=tmp_path / "last.ckpt", **mode | {"options": {}}), want)


def test_resumes_a_run_of_torchs_optimizer(tmp_path):
    want = fit(torch.optim.AdamW, tmp_path)
    fit(torch.optim.AdamW, tmp_path, epochs=1)
    with native(rows=4 * HALFWAY):
        assert_trained_alike(fit(goptim.AdamW, tmp_path, resume=tmp_path / "last.ckpt"), want)
