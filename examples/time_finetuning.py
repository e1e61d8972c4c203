"""Times a whole fine-tuning iteration of distilgpt2 with torch's default AdamW, its fused one and goptim's.

Needs transformers, and downloads the model on first use.
"""

import argparse
import functools
import statistics
import time

import torch
from char_model import load_text
from transformers import AutoModelForCausalLM, AutoTokenizer

import goptim
from goptim._bench import report, timing
from goptim._bench.contestants import DEFAULT, FUSED, OURS, require_kernel


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder (default: %(default)s)")
    parser.add_argument("--batch", type=int, default=1, help="sequences in a batch (default: %(default)s)")
    parser.add_argument("--length", type=int, default=128, help="tokens in a sequence (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=9, help="default: %(default)s")
    options = parser.parse_args()
    if min(options.batch, options.length - 1, options.rounds) < 1:
        parser.error("--batch and --rounds must be at least 1, and --length at least 2")
    return options


def main() -> None:
    options = parse()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train()
    text = bytes(load_text()[0].tolist()).decode()
    tokens = torch.tensor(AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids)
    sequences = tokens.unfold(0, options.length, options.length)

    # They take turns on one model, so that the forward and backward passes are the same for all.
    optimizers = {
        DEFAULT: torch.optim.AdamW(model.parameters(), lr=5e-5),
        FUSED: torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True),
        OURS: goptim.AdamW(model.parameters(), lr=5e-5),
    }
    require_kernel(optimizers[OURS])
    step_seconds: dict[str, list[float]] = {name: [] for name in optimizers}

    def iterate(name: str) -> float:
        batch = sequences[torch.randint(len(sequences), (options.batch,))]
        start = time.perf_counter()
        model(batch, labels=batch).loss.backward()
        before_step = time.perf_counter()
        optimizers[name].step()
        step_seconds[name].append(time.perf_counter() - before_step)
        optimizers[name].zero_grad()
        return time.perf_counter() - start

    for name in optimizers:
        iterate(name)  # creates the state
        step_seconds[name].clear()
    timers = {name: functools.partial(iterate, name) for name in optimizers}
    times = timing.interleave(timers, dict.fromkeys(timers, options.rounds))

    print(f"{options.model}, {options.batch} x {options.length} tokens, medians of {options.rounds} rounds")
    print("{cpu} ({isa}, threads: {threads}), torch {versions[torch]}\n".format_map(report.machine()))
    print(f"{'':14}{'step ms':>9}{'iteration ms':>14}{'over goptim':>13}")
    for name, rounds in times.items():
        step, iteration = statistics.median(step_seconds[name]), statistics.median(rounds.values())
        print(f"{name:14}{1e3 * step:9.1f}{1e3 * iteration:14.1f}{timing.paired_ratio(rounds, times[OURS]):12.2f}x")


if __name__ == "__main__":
    main()
