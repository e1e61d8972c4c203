"""The manual's recipes keep a loaded state off the device, where each framework would put it."""

import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from devices import REAL, assert_state_on_the_cpu, train_both, weights_on
from torch.utils._pytree import tree_leaves

import goptim
from support import assert_same, native, require_module

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore:.*does not have many workers")]
MANUAL = (Path(__file__).parents[2] / "docs/offload.md").read_text("utf-8")
STEPS = 4


def recipe(word, **names):
    """Runs the manual's code block that has this word, and returns its variables."""
    (code,) = [block for block in re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL) if word in block]
    names["torch"] = torch
    exec(code, names)
    return names


@pytest.fixture(autouse=True)
def accelerate(monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    return require_module("accelerate")


class Watched(goptim.AdamW):
    """Notes the devices of the state that it is asked to load, and of the state that each step finds."""

    def __init__(self, params, **options):
        super().__init__(params, offload=True, **options)
        self.seen = set()
        self.register_load_state_dict_pre_hook(lambda _, checkpoint: self.note(checkpoint["state"]))
        self.register_step_pre_hook(lambda *_: self.note(self.state))

    def note(self, states):
        self.seen |= {tensor.device.type for tensor in tree_leaves(list(states.values()))}


def trained(gpu):
    optimizer = Watched(weights_on(gpu.device))
    train_both(gpu, [optimizer], steps=1)
    return optimizer


def test_accelerate(gpu, accelerate, monkeypatch, tmp_path):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", str(gpu.device))
    accelerate.Accelerator().prepare(moved := trained(gpu))
    assert gpu.device.type in moved.seen

    saving, kept = accelerate.Accelerator(), trained(gpu)
    saving.prepare(kept, device_placement=[False])
    saving.save_state(tmp_path)
    torch.save({}, tmp_path / "pytorch_model.bin")
    recipe(
        "device_placement", accelerator=accelerate.Accelerator(), model=torch.nn.Tanh(), optimizer=kept, folder=tmp_path
    )
    train_both(gpu, [kept], steps=1)
    assert kept.seen == {"cpu"}


def test_lightnings_loader(gpu):
    lightning = require_module("lightning")
    ours = recipe("OffloadStrategy", lightning=lightning)["OffloadStrategy"]
    for strategy_class, seen in [(ours.__base__, {"cpu", gpu.device.type}), (ours, {"cpu"})]:
        strategy, optimizer = strategy_class(gpu.device), trained(gpu)
        strategy._optimizers = [optimizer]
        strategy.load_optimizer_state_dict({"optimizer_states": [optimizer.state_dict()]})
        train_both(gpu, [optimizer], steps=1)
        assert optimizer.seen == seen
        assert_state_on_the_cpu(optimizer)


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(8, 1)

    def forward(self, inputs):
        return {"loss": (self.layer(inputs) - inputs[:, :1]).square().mean()}


def rows():
    return torch.randn(4 * STEPS, 8, generator=torch.Generator().manual_seed(0))


def test_lightning_resumes_exactly(tmp_path):
    """On the GPU if there is one, and otherwise on the CPU."""
    lightning = require_module("lightning")
    strategy = recipe("OffloadStrategy", lightning=lightning)["OffloadStrategy"]
    device = torch.device(REAL.type, 0) if REAL else torch.device("cpu")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Regression()

        def training_step(self, inputs):
            return self.model(inputs)

        def configure_optimizers(self):
            return Watched(self.parameters())

    def fit(epochs, checkpoint=None):
        quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False, enable_checkpointing=False)
        alone = [require_module("lightning.pytorch.plugins.environments").LightningEnvironment()]
        trainer = lightning.Trainer(
            accelerator=device.type, strategy=strategy(device), max_epochs=epochs, plugins=alone, **quiet
        )
        with native():
            trainer.fit(Module(), torch.utils.data.DataLoader(rows(), 4), ckpt_path=checkpoint)
        assert trainer.optimizers[0].seen == {"cpu"}
        return trainer

    fit(1).save_checkpoint(tmp_path / "half.ckpt")
    assert_same(fit(2, tmp_path / "half.ckpt").model.state_dict(), fit(2).model.state_dict())


def test_trainer_resumes_exactly(tmp_path):
    """On the GPU if there is one. Trainer is told that it is one of two processes while it loads."""
    transformers = require_module("transformers")
    ours = recipe("OffloadTrainer", transformers=transformers)["OffloadTrainer"]

    def train(trainer_class, checkpoint=None):
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=STEPS, save_steps=2, per_device_train_batch_size=4, report_to="none", disable_tqdm=True
        )
        data = [{"inputs": row} for row in rows()]
        trainer = trainer_class(Regression(), arguments, train_dataset=data, optimizer_cls_and_kwargs=(Watched, {}))
        load = trainer._load_optimizer_and_scheduler

        def load_as_one_of_two(checkpoint):
            with mock.patch.object(type(arguments), "world_size", 2):
                load(checkpoint)

        with mock.patch.object(trainer, "_load_optimizer_and_scheduler", load_as_one_of_two), native():
            trainer.train(checkpoint)
        return trainer.model.state_dict(), trainer.optimizer.optimizer.seen

    want, _ = train(transformers.Trainer)
    for trainer_class, seen in [(ours, "cpu"), (transformers.Trainer, REAL.type if REAL else "cpu")]:
        got, devices = train(trainer_class, str(tmp_path / "checkpoint-2"))
        assert_same(got, want)
        assert devices == {"cpu", seen}
