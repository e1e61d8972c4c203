"""Runs a function in a new process: for another instruction set, or for a clean measure of memory."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

import torch

from .._runtime import library as _library

Value = TypeVar("Value")


def in_new_process(function: Callable[[], Value], isa: str | None = None) -> Value:
    """The result of a picklable function, or its exception. The process has this one's number of threads."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_call, function, isa, torch.get_num_threads()).result()


def _call(function: Callable[[], Value], isa: str | None, threads: int) -> Value:
    if isa is not None:
        os.environ["GOPTIM_ISA"] = isa  # read once, at the first native call
    torch.set_num_threads(threads)
    return function()


def supported_isas() -> list[str]:
    """The instruction sets of this CPU, fastest first. The library lists them when it refuses another."""
    try:
        in_new_process(_library.isa, isa="?")
    except (ValueError, RuntimeError) as error:
        if names := str(error).partition("runs only ")[2]:
            return names.split(", ")
        raise
    raise RuntimeError("the library accepted an unknown GOPTIM_ISA")
