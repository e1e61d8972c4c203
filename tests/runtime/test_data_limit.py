"""Go ends the process when it cannot map memory, so `ulimit -d` must give a MemoryError first."""

import contextlib
import sys

import psutil
import pytest
import torch

import goptim
from support import native, parameter, refused
from workers import TWO_THREADS, Workers

never_loaded = Workers(env=TWO_THREADS)


@contextlib.contextmanager
def spare(mebibytes):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + (mebibytes << 20), limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts mappings against RLIMIT_DATA")
@never_loaded
def test_too_small_a_data_limit_is_a_memory_error():
    assert "goptim._native" not in sys.modules
    optimizer = goptim.AdamW([parameter(torch.ones(size), 1) for size in [1 << 16, *[2] * 200]])
    for enough in (180, 70):  # to load, and then to run
        with refused(optimizer, MemoryError, "ulimit -d"), spare(32):
            optimizer.step()
        with spare(enough), native(rows=201):
            optimizer.step()
