"""The recipes of docs/switching.md, as they stand on the page."""

import re
from pathlib import Path

import pytest
import torch
from regression import HALFWAY, STEPS, batch, loss_of, network, weights

import goptim
from support import assert_close, clones, native, params_of, random_params, require_module, train

pytestmark = pytest.mark.integration

PAGE = (Path(__file__).parents[2] / "docs" / "switching.md").read_text("utf-8")


def recipe(word):
    (code,) = (block for block in re.findall(r"```(?:python|text)\n(.*?)```", PAGE, re.DOTALL) if word in block)
    return code


class WithLoss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = network()

    def forward(self, inputs):
        return {"loss": loss_of(self.network, inputs)}


def trainer_of(folder, line="", **arguments):
    transformers = require_module("transformers")
    numbers = dict(learning_rate=0.01, adam_beta1=0.8, adam_beta2=0.95, adam_epsilon=1e-4, weight_decay=0.1)
    quietly = dict(use_cpu=True, report_to="none", disable_tqdm=True)
    args = transformers.TrainingArguments(
        folder, max_steps=STEPS, save_steps=HALFWAY, **numbers, **quietly, **arguments
    )
    data = [{"inputs": row} for step in range(STEPS) for row in batch(step)]
    return transformers.Trainer(
        WithLoss(), args, train_dataset=data, **eval(f"dict({line})", {"goptim": goptim, "args": args})
    )


def test_one_line_replaces_adamw_8bit_in_trainer_and_resumes_its_run(tmp_path):
    require_module("bitsandbytes")
    theirs = trainer_of(tmp_path / "theirs", optim="adamw_8bit")
    theirs.train()
    assert type(theirs.optimizer.optimizer).__module__.startswith("bitsandbytes")
    want = weights(theirs.model) - weights(network())

    for checkpoint, steps in [(None, STEPS), (str(tmp_path / "theirs" / f"checkpoint-{HALFWAY}"), STEPS - HALFWAY)]:
        ours = trainer_of(tmp_path / "ours", recipe("optimizer_cls_and_kwargs"))
        with native(rows=4 * steps):
            ours.train(resume_from_checkpoint=checkpoint)
        for group, other in zip(ours.optimizer.param_groups, theirs.optimizer.param_groups, strict=True):
            assert all(group[key] == other[key] for key in ("initial_lr", "betas", "eps", "weight_decay"))
        assert ours.optimizer.state[ours.model.network[0].weight]["exp_avg"].dtype == torch.int8
        assert (weights(ours.model) - weights(theirs.model)).norm() < 0.1 * want.norm()


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_a_widened_checkpoint_of_torchao_goes_on(name, tmp_path, monkeypatch):
    theirs = getattr(require_module("torchao.optim"), name)(random_params(shapes=[(64, 128), (3,)]), lr=0.01)
    monkeypatch.chdir(tmp_path)
    with torch.compiler.set_stance("force_eager"):
        train(theirs, 2)
        torch.save(theirs.state_dict(), "optimizer.pt")
        ours = goptim.AdamW(clones(params_of(theirs)))
        train(theirs, 1, first=2)
    exec(recipe("dequantize"), {"torch": torch, "optimizer": ours})
    with native():
        train(ours, 1, first=2)
    for got, want in zip(params_of(ours), params_of(theirs), strict=True):
        assert_close(got, want)
