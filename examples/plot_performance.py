"""Draws the performance chart from `python -m goptim bench --json`. Needs matplotlib."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.ticker import NullLocator

from goptim._bench.contestants import BYTES_ONLY, OURS

# These show where a gain comes from or where it must end, and are not alternatives to goptim.
NOT_PEERS = (OURS, BYTES_ONLY, "torch, memory reused", "no optimizer", "no offload")


def fastest_peer(case: dict[str, Any]) -> Any:
    peers = [row for row in case["timings"] if not row["contestant"].startswith(NOT_PEERS)]
    return min(peers, key=lambda row: row["ratio"], default=None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the benchmark's JSON")
    parser.add_argument("image", type=Path, help="the file to write")
    parser.add_argument("cases", nargs="*", help="the cases to draw (default: all that have a peer)")
    options = parser.parse_args()
    results = json.loads(options.results.read_text())
    drawable = {case["case"]: case for case in results["cases"] if fastest_peer(case)}
    if not drawable or not set(options.cases) <= set(drawable):
        parser.error(f"the cases that have a peer's time are: {', '.join(drawable) or 'none'}")
    cases = [drawable[name] for name in options.cases or drawable]
    peers = [fastest_peer(case) for case in cases]
    ratios = [peer["ratio"] for peer in peers]

    figure, axes = plt.subplots(figsize=(11, 1.2 + 0.27 * len(cases)), layout="constrained")
    colours = ["#3182bd" if ratio >= 1 else "#e6550d" for ratio in ratios]
    axes.barh([case["title"] for case in cases], [ratio - 1 for ratio in ratios], left=1, color=colours)
    for row, peer in enumerate(peers):
        axes.text(max(peer["ratio"], 1) * 1.03, row, "{ratio:.2f}x {contestant}".format_map(peer), va="center", size=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.set(xlim=(0.9 * min(1, *ratios), 3 * max(1, *ratios)), ylim=(len(cases) - 0.4, -0.6))
    axes.xaxis.set(major_formatter="{x:g}x", minor_locator=NullLocator())
    axes.tick_params(axis="y", length=0, labelsize=9)
    axes.spines[["top", "right", "left"]].set_visible(False)
    title = "goptim's speed over the fastest other library, on {cpu} ({isa}, threads: {threads})"
    figure.suptitle(title.format_map(results["machine"]))
    figure.savefig(options.image, dpi=90)


if __name__ == "__main__":
    main()
