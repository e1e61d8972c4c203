"""Runs a function in a new process: for another instruction set, or for a clean measure of memory."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

import torch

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
