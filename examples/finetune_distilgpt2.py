"""Fine-tunes distilgpt2 on Python's own documentation with Hugging Face's Trainer.

One line differs from the same script for torch's AdamW. It needs `pip install transformers accelerate`,
and downloads the model (350 MB) on its first run.
"""

import argparse
import tempfile
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import goptim

MODEL = "distilbert/distilgpt2"
CONTEXT = 64
HELD_OUT = 4


def passages(model: str = MODEL, length: int = CONTEXT) -> list[dict[str, torch.Tensor]]:
    """The text of `help()`'s topics, in shuffled pieces of equal length."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    # Some topics repeat others, and a repeated paragraph could be both trained on and held out.
    paragraphs = dict.fromkeys(" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    tokens = torch.tensor(tokenizer("\n".join(paragraphs), verbose=False).input_ids)
    pieces = tokens.unfold(0, length, length)
    return [{"input_ids": piece, "labels": piece} for piece in pieces[torch.randperm(len(pieces))]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50, help="optimizer steps (default: %(default)s)")
    parser.add_argument("--batch-size", type=int, default=4, help="passages per step (default: %(default)s)")
    parser.add_argument("--save", metavar="FOLDER", help="where to save the fine-tuned model")
    options = parser.parse_args()

    set_seed(0)
    data = passages()
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    optimizer = goptim.AdamW(model.parameters(), lr=1e-4)  # was torch.optim.AdamW

    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            scratch,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch_size,
            logging_steps=10,
            save_strategy="no",
            report_to="none",
            use_cpu=True,
        )
        trainer = Trainer(
            model, arguments, train_dataset=data[HELD_OUT:], eval_dataset=data[:HELD_OUT], optimizers=(optimizer, None)
        )
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        after = trainer.evaluate()["eval_loss"]
        if options.save:
            trainer.save_model(options.save)
    print(f"held-out loss before: {before:.4f}\nheld-out loss after: {after:.4f}")


if __name__ == "__main__":
    main()
