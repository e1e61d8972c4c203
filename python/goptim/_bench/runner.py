"""Runs one case."""

import dataclasses
import functools
import gc
import importlib.util
import re
import warnings

import torch

from .._cli.process import in_new_process
from .._optim import slow_passes
from .._runtime import library as _library
from .._runtime import metal as _metal
from . import memory, timing
from .case import Case, Effort
from .cases import CASES
from .race import race
from .results import Result
from .shapes import elements, shrunk

# Rough figures for a small machine, good enough to tell one minute from ten.
_STEP_SECONDS_PER_ELEMENT, _STEP_SECONDS_PER_TENSOR = 1e-9, 2e-5
_SETUP_STEPS = 10
_PROCESS_SECONDS = 4
_LITTLE_MEMORY = 50e6


def sized(name: str, effort: Effort) -> Case:
    case = CASES[name]
    return dataclasses.replace(case, shapes=shrunk(case.shapes, effort.shrink), rounds=effort.rounds or case.rounds)


def needed_bytes(case: Case) -> int:
    return case.footprint * elements(case.shapes)


def expected_seconds(case: Case) -> float:
    if case.seconds is not None:
        return case.seconds
    step = _STEP_SECONDS_PER_ELEMENT * elements(case.shapes) + _STEP_SECONDS_PER_TENSOR * len(case.shapes)
    steps = (case.rounds or timing.usual_rounds(step)) + _SETUP_STEPS
    return step * steps * max(len(case.contestants), 1) + _PROCESS_SECONDS * _needs_a_process(case)


def obstacle(case: Case) -> str | None:
    """Why the case cannot run here, if it cannot."""
    if not torch.get_device_module(case.device).is_available():
        return f"there is no {case.device} device"
    if case.device == "mps" and not _metal.available():
        return "Metal failed its self-check"
    if case.isa not in (None, _library.isa()) and case.isa not in _library.isas():
        return f"this CPU lacks {case.isa}"
    if case.measure_memory and not memory.MEASURABLE:
        return "memory is measured only on Linux"
    for package in case.requires:
        if importlib.util.find_spec(package) is None:
            return f"it needs the package {package}"
    needed, available = needed_bytes(case), memory.available_bytes()
    if needed > available:
        return f"it needs {needed / 1e9:.1f} GB of memory, and {available / 1e9:.1f} GB is available"
    return None


def run(name: str, effort: Effort) -> Result:
    case, threads = sized(name, effort), torch.get_num_threads()
    if needed_bytes(case) > _LITTLE_MEMORY:
        gc.collect()  # an optimizer is a cycle, which holds an earlier case's tensors
    result = Result(name, case.title, elements(case.shapes), case.threads or threads, case.isa or _library.isa())
    result.skipped = obstacle(case)
    if result.skipped:
        return result
    measure = functools.partial(_measure, result, effort)
    torch.set_num_threads(result.threads)
    try:
        return in_new_process(measure, result.isa) if _needs_a_process(case) else measure()
    finally:
        torch.set_num_threads(threads)


def _needs_a_process(case: Case) -> bool:
    return case.own_process or case.measure_memory is not None or case.isa not in (None, _library.isa())


def _measure(result: Result, effort: Effort) -> Result:
    case = sized(result.case, effort)
    warnings.filterwarnings("ignore", re.escape(slow_passes.HINT))  # these steps have no passes
    if case.measure_memory:
        result.megabytes, verdict = case.measure_memory(case.shapes)
        result.verdicts.append(verdict)
    elif case.measure:
        case.measure(result, effort)
    else:
        race(case, result)
    return result
