"""Trains the demo's model with each rule that offers 8-bit state, and compares its loss with that of float32 state.

It fails if any rule ends more than 1% away.
"""

import argparse
import statistics
import sys
from typing import Any, NamedTuple

import torch
from char_model import Transformer, batches, load_text, schedule

import goptim

LARGEST_GAP = 0.01


class Recipe(NamedTuple):
    rule: str
    options: dict[str, Any]


RECIPES = {
    "adamw": Recipe("AdamW", {"lr": 3e-3}),
    "amsgrad": Recipe("AdamW", {"lr": 3e-3, "amsgrad": True}),
    "adamax": Recipe("Adamax", {"lr": 6e-3}),
    "sgd-momentum": Recipe("SGD", {"lr": 0.1, "momentum": 0.9}),
    "lion": Recipe("Lion", {"lr": 5e-4}),
    "adagrad": Recipe("Adagrad", {"lr": 2e-2}),
    "rmsprop": Recipe("RMSprop", {"lr": 2e-3}),
    "rmsprop-momentum": Recipe("RMSprop", {"lr": 3e-4, "momentum": 0.9}),
    "nadam": Recipe("NAdam", {"lr": 3e-3}),
    "radam": Recipe("RAdam", {"lr": 6e-3}),
    "schedule-free": Recipe("AdamWScheduleFree", {"lr": 6e-3, "warmup_steps": 50}),
    "lamb": Recipe("Lamb", {"lr": 1e-2}),
    "lars": Recipe("Lars", {"lr": 1.0, "momentum": 0.9, "weight_decay": 1e-4, "trust_coeff": 0.01}),
    "rmsprop-tf": Recipe("RMSpropTF", {"lr": 3e-4, "momentum": 0.9}),
}


def validation_loss(recipe: Recipe, state_dtype: torch.dtype, seed: int, steps: int) -> float:
    """The seed sets the weights and the batches, so runs of one seed differ only in their state's dtype."""
    text, held_out = load_text()
    model = Transformer(seed)
    optimizer = getattr(goptim, recipe.rule)(model.parameters(), state_dtype=state_dtype, seed=seed, **recipe.options)
    schedule_free = isinstance(optimizer, goptim.AdamWScheduleFree)
    scheduler = None if schedule_free else schedule(optimizer, steps)
    if schedule_free:
        optimizer.train()
    for _, batch in zip(range(steps), batches(text, seed), strict=False):
        model(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
    if schedule_free:
        optimizer.eval()
    with torch.no_grad():
        return sum(float(model(rows)) * len(rows) for rows in held_out.split(32)) / len(held_out)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500, help="default: %(default)s")
    parser.add_argument("--seeds", type=int, default=1, help="default: %(default)s")
    parser.add_argument("--rules", nargs="+", choices=RECIPES, default=RECIPES, help="default: all")
    options = parser.parse_args()
    if min(options.steps, options.seeds) < 1:
        parser.error("--steps and --seeds must be at least 1")
    return options


def main() -> None:
    options = parse()
    print("| Rule | Loss, fp32 state | Loss, int8 state | Gap | Range over seeds |\n|---|--:|--:|--:|--:|")
    failed = []
    for name in options.rules:
        wide, narrow = (
            [validation_loss(RECIPES[name], dtype, seed, options.steps) for seed in range(options.seeds)]
            for dtype in (torch.float32, torch.int8)
        )
        gap = sum(narrow) / sum(wide) - 1
        gaps = [loss / reference - 1 for loss, reference in zip(narrow, wide, strict=True)]
        print(
            f"| {name} | {statistics.mean(wide):.4f} | {statistics.mean(narrow):.4f} | {gap:+.2%} "
            f"| {min(gaps):+.2%} to {max(gaps):+.2%} |",
            flush=True,
        )
        if not abs(gap) <= LARGEST_GAP:
            failed.append(name)
    if failed:
        sys.exit(f"8-bit state ends more than {LARGEST_GAP:.0%} from float32 state with {', '.join(failed)}")


if __name__ == "__main__":
    main()
