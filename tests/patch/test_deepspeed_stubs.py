"""`patch` beside whatever a program has put in DeepSpeed's place."""

import sys
import types
from unittest import mock

import pytest

import goptim
from goptim._patch import deepspeed, deepspeed_ops

NAMES = ("deepspeed", "deepspeed.ops", "deepspeed.ops.op_builder", "deepspeed.git_version_info")


@pytest.mark.parametrize("stub", [None, types.ModuleType("deepspeed"), mock.MagicMock(), object()], ids=type)
@pytest.mark.parametrize("names", [NAMES[:1], NAMES], ids=len)
def test_a_stub_is_left_alone(monkeypatch, stub, names):
    for name in NAMES:
        monkeypatch.delitem(sys.modules, name, raising=False)
    for name in names:
        monkeypatch.setitem(sys.modules, name, stub)
    goptim.patch().remove()
    assert [sys.modules.get(name, "absent") for name in NAMES] == [*[stub] * len(names), *["absent"] * (4 - len(names))]


@pytest.mark.parametrize("compiler", ["", " ", "absent -O2"])
def test_no_compiler_is_no_error(monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler)
    assert not deepspeed._can_compile()


class RealOp:
    def __init__(self):
        self.calls = []

    def __getattr__(self, name):
        return lambda *arguments: self.calls.append((name, *arguments)) or 0


def test_the_real_op_steps_where_no_kernel_can(monkeypatch):
    monkeypatch.setattr(deepspeed_ops.loader, "obstacle", lambda: "there is no room")
    real = RealOp()
    op = deepspeed_ops.CPULion(lambda: real)
    op.create_lion(7, 0.1)
    op.lion_update(7, 1, 0.1, 0.9, 0.99, 0, "weights", "gradients", "state")
    assert real.calls == [
        ("create_lion", 7, 0.1),
        ("lion_update", 7, 1, 0.1, 0.9, 0.99, 0, "weights", "gradients", "state"),
    ]
    assert "there is no room" in goptim.summary()
