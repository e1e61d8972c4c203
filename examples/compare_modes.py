"""Trains the demo's model in each memory-saving mode, and writes modes.json, modes.md and modes.png.

Few CPUs multiply bfloat16 matrices quickly, so the bf16 runs widen their weights and compute the forward and
backward passes in float32. Their weights, gradients and optimizer are bf16 as usual. Needs matplotlib.
"""

import argparse
import json
import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import mode_costs
import torch
from char_model import Transformer, batches, load_text, schedule
from modes import BASELINE, MODES
from torch import Tensor

from goptim._bench.report import machine

_CURVE_POINTS = 25


class Run(NamedTuple):
    losses: list[float]  # of each training step
    validation_loss: float


def loss_in_float32(model: Transformer, rows: Tensor) -> Tensor:
    widened = {name: param.float() for name, param in model.named_parameters()}
    loss: Tensor = torch.func.functional_call(model, widened, (rows,))
    return loss


def train(name: str, seed: int, steps: int) -> Run:
    """The seed sets the weights and the batches, so runs of one seed differ only in their mode."""
    torch.set_num_threads(1)
    text, held_out = load_text()
    model = Transformer(seed).to(MODES[name].dtype)
    optimizer = MODES[name].optimizer(model, seed)
    scheduler, losses = schedule(optimizer, steps), []
    for _, batch in zip(range(steps), batches(text, seed), strict=False):
        loss = loss_in_float32(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        losses.append(float(loss.detach()))
    with torch.no_grad():
        total = sum(float(loss_in_float32(model, rows)) * len(rows) for rows in held_out.split(32))
    print(f"{name}, seed {seed}: validation loss {total / len(held_out):.4f}", file=sys.stderr, flush=True)
    return Run(losses, total / len(held_out))


def summarise(runs: list[Run], baseline: list[Run]) -> dict[str, Any]:
    final, expected = ([run.validation_loss for run in group] for group in (runs, baseline))
    losses = torch.tensor([run.losses for run in runs]).mean(0)
    windows = losses.tensor_split(min(_CURVE_POINTS, len(losses)))
    return {
        "validation_losses": final,
        "gap": sum(final) / sum(expected) - 1,
        "gaps": [loss / reference - 1 for loss, reference in zip(final, expected, strict=True)],
        "curve_steps": torch.tensor([len(window) for window in windows]).cumsum(0).tolist(),
        "curve": [float(window.mean()) for window in windows],
    }


def table(report: dict[str, Any]) -> str:
    lines = [
        "| Mode | Bytes per parameter | Peak MB | Step ms | Validation loss | Gap to fp32 | Range over seeds |",
        "|---|--:|--:|--:|--:|--:|--:|",
    ]
    for mode in report["modes"].values():
        peak = "not measured" if mode["peak_megabytes"] is None else f"{mode['peak_megabytes']:.0f}"
        lines.append(
            f"| {mode['label']} | {mode['bytes_per_parameter']:.1f} | {peak} | {mode['step_ms']:.1f} "
            f"| {statistics.mean(mode['validation_losses']):.4f} | {mode['gap']:+.2%} "
            f"| {min(mode['gaps']):+.2%} to {max(mode['gaps']):+.2%} |"
        )
    notes = (
        "\nLosses are those of a model of {parameters:,} parameters after {steps:,} steps (seeds: {seeds}),\n"
        "with every forward and backward pass in float32. Bytes (of weights, gradients and state), peak memory and\n"
        "step time are those of a wider one, of {wide_parameters:,}, on {machine[cpu]} ({machine[isa]}, "
        "threads: {machine[threads]}).\n"
    )
    return "\n".join([*lines, notes.format_map(report)])


def plot(report: dict[str, Any], image: Path) -> None:
    figure, (curves, gaps) = plt.subplots(1, 2, figsize=(11, 4.4), layout="constrained")
    baseline = torch.tensor(report["modes"][BASELINE]["curve"])
    for name, mode in report["modes"].items():
        style = {"color": "black", "linewidth": 2.5} if name == BASELINE else {"linewidth": 1.3}
        curves.plot(mode["curve_steps"], mode["curve"], label=mode["label"], **style)
        gaps.plot(mode["curve_steps"], (100 * (torch.tensor(mode["curve"]) / baseline - 1)).tolist(), **style)
    gaps.axhspan(-1, 1, color="0.92", zorder=0)
    curves.set(xlabel="step", title=f"Training loss (mean over seeds: {report['seeds']})")
    gaps.set(xlabel="step", title="Gap to fp32, in % (the band is 1%)")
    for axes in (curves, gaps):
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(image, dpi=90)


def count_parameters(*size: int) -> int:
    with torch.device("meta"):
        return sum(param.numel() for param in Transformer(0, *size).parameters())


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write")
    parser.add_argument("--steps", type=int, default=1000, help="default: %(default)s")
    parser.add_argument("--seeds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES, help="fp32 always runs (default: all)")
    parser.add_argument("--jobs", type=int, default=torch.get_num_threads(), help="runs at a time, on a thread each")
    parser.add_argument(
        "--width", type=int, default=768, help="of the model for memory and time (default: %(default)s)"
    )
    options = parser.parse_args()
    if min(options.steps, options.seeds, options.jobs, options.width) < 1 or options.width % 32:
        parser.error("--steps, --seeds and --jobs must be at least 1, and --width a positive multiple of 32")
    return options


def main() -> None:
    options = parse()
    options.folder.mkdir(parents=True, exist_ok=True)
    names = [name for name in MODES if name == BASELINE or name in options.modes]

    print("Measuring step times and peak memory", file=sys.stderr)
    costs = mode_costs.step_costs(names, options.width)
    peaks = {name: mode_costs.peak_megabytes(name, options.width) for name in names}
    print(f"Training {len(names) * options.seeds} times", file=sys.stderr)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        jobs = {
            name: [pool.submit(train, name, seed, options.steps) for seed in range(options.seeds)] for name in names
        }
        runs = {name: [job.result() for job in jobs[name]] for name in names}

    report = {
        "machine": machine(),
        "steps": options.steps,
        "seeds": options.seeds,
        "parameters": count_parameters(),
        "wide_parameters": count_parameters(options.width, mode_costs.DEPTH),
        "modes": {
            name: {"label": MODES[name].label, "peak_megabytes": peaks[name], **costs[name]}
            | summarise(runs[name], runs[BASELINE])
            for name in names
        },
    }
    (options.folder / "modes.json").write_text(json.dumps(report, indent=1))
    (options.folder / "modes.md").write_text(table(report))
    plot(report, options.folder / "modes.png")
    print(table(report), end="")


if __name__ == "__main__":
    main()
