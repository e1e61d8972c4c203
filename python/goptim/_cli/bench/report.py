"""Describes the machine, and turns results into text."""

import contextlib
import dataclasses
import importlib.metadata
import platform
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from ..._runtime.info import info
from .results import Result

_MARKS = {True: "met", False: "MISSED", None: "not judged"}


def machine() -> dict[str, Any]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("deepspeed", "bitsandbytes", "torchao", "numpy", "scipy"):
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
        "A ratio is a contestant's time over goptim's, as the median of paired rounds.",
        "GB/s counts only the bytes that a step must move.",
    ]
    if shrink > 1:
        lines.append(f"Tensors are shrunk {shrink} times, so these figures say nothing about the bars.")
    return "\n".join(lines)


def table(result: Result) -> str:
    return "\n  ".join([f"\n{result.case}: {result.title} ({result.elements:,} elements)", *_rows(result)])


def _rows(result: Result) -> Iterator[str]:
    if result.skipped:
        yield f"skipped: {result.skipped}"
    if result.timings:
        yield f"{'':26}{'ms':>10}{'GB/s':>8}{'ratio':>9}{'rounds':>8}"
    for row in result.timings:
        yield f"{row.contestant:26}{row.ms:10.3f}{row.gb_per_s:8.1f}{row.ratio:8.2f}x{row.rounds:8}"
    for what, megabytes in result.megabytes.items():
        yield f"{what:36}{megabytes:8.1f} MB"
    for verdict in result.verdicts:
        yield f"bar {verdict.bar}: {_MARKS[verdict.met]} ({verdict.measured})"
    for note in result.notes:
        yield f"note: {note}"


def summary(results: Sequence[Result]) -> str:
    judged = [(result.case, v.met) for result in results for v in result.verdicts if v.met is not None]
    missed = [case for case, met in judged if not met]
    text = f"\nMet {len(judged) - len(missed)} of {len(judged)} bars."
    return f"{text} Missed in: {', '.join(dict.fromkeys(missed))}." if missed else text
