"""`python -m goptim check`: every kernel that this machine can run, against float64 and against one another."""

import functools
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from ..._runtime import library, metal
from ..._step.offload.link import accelerator
from ..process import in_new_process
from . import lbfgs, offload, samplers, steps
from .compare import Check, MismatchError, digest

_FAILURES_SHOWN = 10
_CHECKS_BETWEEN_REPORTS = 20


class Verified(NamedTuple):
    """Bits that agree with the reference."""

    backend: str
    digest: bytes


class Outcome(NamedTuple):
    passed: dict[str, Verified]
    failures: list[str]


def check() -> bool:
    """Prints a line for each back end, and returns whether all of them passed. Progress goes to stderr."""
    sound = True
    for backend, (passed, failures) in _outcomes():
        _show_progress("")
        total = len(passed) + len(failures)
        verdict = f"FAILED {len(failures)} of {total} checks" if failures else f"ok, {total} checks"
        print(f"{backend:10}{verdict}", *failures[:_FAILURES_SHOWN], sep="\n  ", flush=True)
        sound = sound and not failures
    return sound


def _outcomes() -> Iterator[tuple[str, Outcome]]:
    known: dict[str, Verified] = {}
    for isa in library.isas():
        verify = functools.partial(verify_device, "cpu", isa, known)
        _show_progress(f"{isa:10}starting")
        try:
            outcome = verify() if isa == library.isa() else in_new_process(verify, isa)
        except RuntimeError as error:  # its process died, as on an illegal instruction
            outcome = Outcome({}, [str(error)])
        known = outcome.passed | known
        yield isa, outcome
    if torch.backends.mps.is_available():
        yield "metal", verify_device("mps", "metal", {})
    gpu = accelerator()
    if gpu is not None:
        yield "offload", _verify("offload", list(offload.checks(gpu)), {})


def verify_device(device: str, backend: str, known: Mapping[str, Verified]) -> Outcome:
    # A step would quietly take torch's path, and a sampler the CPU.
    refusal = metal.refusal(torch.empty(0), []) if device == "mps" else None
    if refusal:
        return Outcome({}, [refusal])
    return _verify(backend, [*steps.checks(device, backend), *lbfgs.checks(device), *samplers.checks(device)], known)


def _verify(backend: str, checks: Sequence[tuple[str, Check]], known: Mapping[str, Verified]) -> Outcome:
    outcome = Outcome({}, [])
    for done, (name, run) in enumerate(checks):
        if done % _CHECKS_BETWEEN_REPORTS == 0:
            _show_progress(f"{backend:10}{done} of {len(checks)}")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)  # advice on modes that are tried here on purpose
                outcome.passed[name] = Verified(backend, _verified_digest(run, known.get(name)))
        except (MismatchError, RuntimeError) as error:
            outcome.failures.append(f"{name}: {error}")
    return outcome


def _verified_digest(run: Check, known: Verified | None) -> bytes:
    """Every instruction set gives the same bits, so only the first needs the slow reference."""
    if known is None:
        return digest(run(True))
    if digest(run(False)) != known.digest:
        run(True)  # names the wrong value, if the difference is more than rounding
        raise MismatchError(f"its bits differ from those on {known.backend}")
    return known.digest


def _show_progress(text: str) -> None:
    """Leaves the cursor at the start of the line, for the next text to replace it."""
    print(f"{text:30}", end="\r", file=sys.stderr, flush=True)
