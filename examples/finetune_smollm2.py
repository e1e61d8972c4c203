"""Fine-tunes SmolLM2 with Hugging Face's Trainer exactly as it loads, in bfloat16, and compares that with float32.

It needs `pip install transformers accelerate`, and downloads the model (270 MB) on its first run.
"""

import argparse
import functools
import itertools
import statistics
import tempfile
import time
from typing import Any, NamedTuple

import torch
from finetune_distilgpt2 import passages
from transformers import AutoModelForCausalLM, PrinterCallback, Trainer, TrainerCallback, TrainingArguments, set_seed

import goptim
from goptim._bench import memory
from goptim._cli.process import in_new_process

LEARNING_RATE = 1e-5
DEFAULT, NEAREST, FLOAT32, TORCH = "goptim's default", "nearest rounding", "float32", "plain torch"


class Outcome(NamedTuple):
    dtypes: str  # of what the linear layers gave in training
    seconds: float  # for an iteration
    peak: int | None  # bytes
    losses: list[float]  # held out, before and after


class Stopwatch(TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        self.times.append(time.perf_counter())

    def median_lap(self) -> float:
        return statistics.median(end - start for start, end in itertools.pairwise(self.times))


def finetune(way: str, options: argparse.Namespace) -> Outcome:
    set_seed(0)
    data = passages(options.model, options.length)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32 if way == FLOAT32 else "auto")
    optimizer = None  # Trainer's own
    if way != TORCH:
        goptim.patch()  # makes 16-bit products fast on a CPU that has no instructions for them
        goptim.reuse_memory()
        rounding: dict[str, Any] = {"rounding": "nearest"} if way == NEAREST else {}
        optimizer = goptim.AdamW(model.parameters(), lr=LEARNING_RATE, weight_decay=0, **rounding)

    dtypes, stopwatch = set(), Stopwatch()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda _, __, result: dtypes.add(str(result.dtype).removeprefix("torch.")))
    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            scratch,
            max_steps=options.torch_steps if way == TORCH else options.steps,
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            per_device_train_batch_size=1,
            per_device_eval_batch_size=1,
            save_strategy="no",
            report_to="none",
            use_cpu=True,
            disable_tqdm=True,
        )
        held_out, training = data[: options.held_out], data[options.held_out :]
        trainer = Trainer(model, arguments, None, training, held_out, optimizers=(optimizer, None))
        trainer.add_callback(stopwatch)
        trainer.remove_callback(PrinterCallback)

        def held_out_loss() -> list[float]:
            return [] if way == TORCH else [trainer.evaluate()["eval_loss"]]

        before, peak = held_out_loss(), None
        if memory.MEASURABLE:
            peak = memory.peak_bytes(trainer.train)
        else:
            trainer.train()
        return Outcome(" and ".join(sorted(dtypes)), stopwatch.median_lap(), peak, before + held_out_loss())


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=40, help="optimizer steps, each on one passage")
    parser.add_argument("--torch-steps", type=int, default=3, help="steps without goptim, which are only timed")
    parser.add_argument("--length", type=int, default=128, help="tokens in a passage")
    parser.add_argument("--held-out", type=int, default=16, help="passages to hold out")
    options = parser.parse_args()
    if min(options.steps, options.torch_steps, options.length) < 2 or options.held_out < 1:
        parser.error("--steps, --torch-steps and --length must be at least 2, and --held-out at least 1")
    return options


def main() -> None:
    options, gains = parse(), {}
    for way in (DEFAULT, NEAREST, FLOAT32, TORCH):
        outcome = in_new_process(functools.partial(finetune, way, options))  # so that each has a peak of its own
        line = f"{way}: passes in {outcome.dtypes}, {outcome.seconds:.2f} s an iteration"
        if outcome.peak:
            line += f", peak {outcome.peak / 1e6:,.0f} MB"
        if outcome.losses:
            before, after = outcome.losses
            gains[way] = before - after
            line += f", held-out loss from {before:.4f} to {after:.4f}"
        print(line, flush=True)
    if gains[FLOAT32] > 0:
        for way in (DEFAULT, NEAREST):
            print(f"{way} gains {gains[way] / gains[FLOAT32]:.0%} of what float32 gains")


if __name__ == "__main__":
    main()
