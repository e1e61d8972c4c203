"""`python -m goptim check`: every kernel that this machine can run, against a float64 reference in torch."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from ..._runtime import library as _library
from ..._runtime import metal as _metal
from ..process import in_new_process
from . import samplers, steps
from .compare import MismatchError

_FAILURES_SHOWN = 10


class Outcome(NamedTuple):
    passed: int
    failures: list[str]


def check() -> bool:
    """Prints a line for each back end, and returns whether all of them passed."""
    sound = True
    for backend, verify in _backends():
        print(f"{backend:10}", end="", flush=True)
        try:
            passed, failures = verify()
        except RuntimeError as error:  # its process died, as on an illegal instruction
            passed, failures = 0, [str(error)]
        print(f"FAILED {len(failures)} of {passed + len(failures)} checks" if failures else f"ok, {passed} checks")
        for failure in failures[:_FAILURES_SHOWN]:
            print(f"  {failure}")
        sound = sound and not failures
    return sound


def _backends() -> Iterator[tuple[str, Callable[[], Outcome]]]:
    for isa in _library.isas():
        verify = functools.partial(verify_device, "cpu", isa)
        yield isa, verify if isa == _library.isa() else functools.partial(in_new_process, verify, isa)
    if torch.backends.mps.is_available():
        yield "metal", functools.partial(verify_device, "mps", "metal")


def verify_device(device: str, backend: str) -> Outcome:
    # A step would quietly take torch's path, and a sampler the CPU.
    if device == "mps" and (reason := _metal.refusal(torch.empty(0), [])):
        return Outcome(0, [reason])
    passed, failures = 0, []
    for name, run in itertools.chain(steps.checks(device, backend), samplers.checks(device)):
        try:
            run()
            passed += 1
        except (MismatchError, RuntimeError) as error:
            failures.append(f"{name}: {error}")
    return Outcome(passed, failures)
