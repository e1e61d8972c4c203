"""Weights that must not be written."""

import mmap
import sys

import pytest
import torch

import goptim
from support import assert_close, native, parameter, refused
from workers import in_worker


def read_only(folder, grad=1):
    path = folder / "weights"
    path.write_bytes(torch.ones(5000).numpy().tobytes())
    with path.open("rb") as file:
        return parameter(
            torch.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype=torch.float32), grad
        )


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX pipes")
@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_a_read_only_weight_is_refused_before_any_write(tmp_path):
    mapped = read_only(tmp_path)
    optimizer = goptim.AdamW([("plain", parameter(torch.ones(3), 1)), ("mapped", mapped)])
    with refused(optimizer, RuntimeError, "parameter mapped: .*read-only"):
        optimizer.step()
    mapped.grad = None
    with native(rows=1):
        optimizer.step()


def test_a_writable_mapping_steps(tmp_path, kernel):
    weight = parameter(torch.frombuffer(mmap.mmap(-1, 400), dtype=torch.float32).fill_(1), 1)
    goptim.Adam([weight], lr=0.1).step()
    assert_close(weight, torch.full((100,), 0.9))


@in_worker
def test_a_fault_in_a_later_step_names_the_parameter(tmp_path):
    later = parameter(torch.ones(5000), 1)
    optimizer = goptim.AdamW([("plain", parameter(torch.ones(3), 1)), ("later", later)])
    optimizer.step()
    later.data = read_only(tmp_path).data
    with pytest.raises(RuntimeError, match="parameter later: .*(memory fault|read-only)"):
        optimizer.step()


@pytest.mark.parametrize("steps_inside", [0, 2])
def test_an_inference_weight_steps_only_in_inference_mode(steps_inside):
    with torch.inference_mode():
        weight = torch.ones(3)
    weight.grad = torch.ones(3)
    optimizer = goptim.Adam([parameter(torch.ones(3), 1), weight], lr=0.1)
    with torch.inference_mode(), native(rows=2 * steps_inside):
        for _ in range(steps_inside):
            optimizer.step()
    with refused(optimizer, RuntimeError, "parameter 1: .*inference"):
        optimizer.step()
    assert goptim.explain(optimizer)[1].backend == "refused"
    with pytest.raises(RuntimeError, match="parameter 0: .*inference"):
        goptim.functional.adam_step([weight], *([torch.ones(3)] for _ in range(3)), [torch.tensor(0.0)], lr=0.1)
    assert_close(weight, torch.full((3,), 1 - 0.1 * steps_inside))
