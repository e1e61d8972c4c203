"""Describes the machine, and turns results into text."""

import contextlib
import dataclasses
import importlib.metadata
import platform
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from .._runtime.info import info
from .results import Result


def machine() -> dict[str, Any]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("deepspeed", "bitsandbytes", "torchao", "lion-pytorch", "schedulefree", "numpy", "scipy"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {**dataclasses.asdict(info()), "cpu": _cpu(), "system": platform.system(), "versions": versions}


def _cpu() -> str:
    with contextlib.suppress(OSError):
        if model := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return model[1]
    return platform.processor() or platform.machine()


def heading(machine: dict[str, Any], shrink: int) -> str:
    lines = [
        "goptim {version} on {cpu} ({isa}, threads: {threads})".format_map(machine),
        ", ".join(f"{package} {version}" for package, version in machine["versions"].items()),
        "A ratio is a contestant's time over goptim's, as the median of paired rounds. Half of them lie in its spread.",
        "GB/s counts only the bytes that a step must move.",
    ]
    if shrink > 1:
        lines.append(f"Tensors are shrunk {shrink} times, so these figures say nothing about the real sizes.")
    return "\n".join(lines)


def forecast(seconds: float, needed_bytes: int) -> str:
    minutes = round(seconds / 60)
    duration = f"about {minutes} minutes" if minutes > 1 else "about a minute or less"
    gigabytes = max(needed_bytes / 1e9, 0.1)
    return f"This takes {duration} on two cores, and needs up to {gigabytes:.1f} GB of memory beyond torch's own."


def table(result: Result) -> str:
    return "\n  ".join([f"\n{result.case}: {result.title} ({result.elements:,} elements)", *_rows(result)])


def _rows(result: Result) -> Iterator[str]:
    if result.skipped:
        yield f"skipped: {result.skipped}"
    width = max([32, *(len(row.contestant) for row in result.timings)])
    if result.timings:
        yield f"{'':{width}}{'ms':>10}{'GB/s':>8}{'ratio':>9}{'spread':>15}{'rounds':>8}"
    for row in result.timings:
        rate = f"{row.gb_per_s:.1f}" if row.gb_per_s else ""
        spread = "{:.2f}-{:.2f}".format(*row.spread)
        yield f"{row.contestant:{width}}{row.ms:10.3f}{rate:>8}{row.ratio:8.2f}x{spread:>15}{row.rounds:8}"
    for what, megabytes in result.megabytes.items():
        yield f"{what:36}{megabytes:8.1f} MB"
    for note in result.notes:
        yield f"note: {note}"
