"""The gate in torch's dispatch table, on an operator that `patch` leaves alone."""

import ctypes
import subprocess
import sys
import threading
import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from goptim._patch.operators import Operands, Override, Threshold, UnavailableError, gate_module
from goptim._runtime import torch_dispatch

SIZE = 4
BF16 = {torch.bfloat16: Threshold(SIZE**2)}
calls = []


def marked_hypot(left, right):
    """Gives -1, which no hypotenuse is. A first element of 5 declines, and one of 6 raises."""
    calls.append(left.dtype)
    if left.flatten()[0] == 6:
        raise KeyboardInterrupt
    return NotImplemented if left.flatten()[0] == 5 else torch.full_like(left, -1)


OVERRIDE = Override("hypot", marked_hypot, Operands(0, 2, shared=(1,)))


@pytest.fixture(autouse=True)
def override():
    calls.clear()
    OVERRIDE.open(BF16)
    yield OVERRIDE
    OVERRIDE.close()


def hypot(dtype=torch.bfloat16, size=SIZE, sides=(3, 4)):
    return torch.hypot(*(torch.full((size,), side, dtype=dtype) for side in sides))[0].item()


def test_only_open_dtypes_and_enough_elements_reach_python(override):
    assert [hypot(), hypot(size=SIZE - 1), hypot(torch.float32), hypot(torch.float16)] == [-1, 5, 5, 5]
    override.open(dict.fromkeys([torch.float16, torch.float32], Threshold()))
    assert [hypot(), hypot(torch.float32), hypot(torch.float16)] == [5, -1, -1]
    assert calls == [torch.bfloat16, torch.float32, torch.float16]


@pytest.mark.parametrize(("threshold", "diverted"), [((45, 0), 1), ((46, 0), 0), ((15, 1), 1), ((16, 1), 0)])
def test_work_is_the_product_of_the_sizes_that_are_not_shared(override, threshold, diverted):
    override.open({torch.float32: Threshold(*threshold)})
    torch.hypot(torch.ones(3, 5), torch.ones(3, 5))
    assert len(calls) == diverted


def test_closing_puts_back_every_word_of_torchs_kernel(override):
    operator = torch_dispatch.Operator.named("aten::hypot")
    model = torch_dispatch.Operator.named("goptim::hypot")
    assert operator.slot_like(model) is None
    override.close()
    override.close()
    assert bytes(operator.slot_like(model)) == bytes(operator.words)
    assert hypot() == 5


def test_a_declined_call_gets_torchs_result_or_error():
    assert hypot(sides=(5, 12)) == 13
    for dtype in (torch.bfloat16, torch.float32):  # through Python, and straight through the gate
        with pytest.raises(RuntimeError, match="must match the size"):
            torch.hypot(torch.full((9,), 5, dtype=dtype), torch.ones(8, dtype=dtype))
    assert len(calls) == 2


def test_an_exception_in_the_kernel_comes_out():
    with pytest.raises(KeyboardInterrupt):
        hypot(sides=(6, 8))
    assert calls == [torch.bfloat16]


def test_modes_see_the_operator_and_not_its_kernel():
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    side = torch.ones(SIZE, dtype=torch.bfloat16)
    with Watch():
        result = torch.hypot(side, side)
    assert seen == [torch.ops.aten.hypot.default]
    assert result[0] == -1


def test_the_programs_own_kernel_wins_whenever_it_is_registered(override):
    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's, of overriding a kernel
        library.impl("hypot", lambda left, _: torch.full_like(left, -2), "CPU")
        assert hypot() == -2
        with pytest.raises(UnavailableError, match="its own kernel for hypot"):
            override.open(BF16)
        assert hypot() == -2
    assert hypot() == 5
    override.open(BF16)
    assert hypot() == -1


def test_it_opens_and_closes_while_another_thread_calls(override):
    results = []
    thread = threading.Thread(target=lambda: results.extend(hypot() for _ in range(1000)))
    thread.start()
    while thread.is_alive():
        override.close()
        override.open(BF16)
    assert len(results) == 1000
    assert set(results) <= {-1, 5}


@pytest.mark.skipif(sys.platform == "win32", reason="it starts a POSIX thread")
def test_a_thread_that_python_does_not_know_keeps_torchs_kernel():
    override = Override("zero_", lambda tensor: tensor.fill_(-1), Operands())
    here, there = torch.ones(2, dtype=torch.bfloat16), torch.ones(2, dtype=torch.bfloat16)
    libc, thread, handle = ctypes.CDLL(None), ctypes.c_void_p(), ctypes.c_void_p(there._cdata)
    zero = ctypes.c_void_p(torch_dispatch.symbol_address("aoti_torch_zero_"))
    override.open({torch.bfloat16: Threshold()})
    try:
        here.zero_()
        assert libc.pthread_create(ctypes.byref(thread), None, zero, ctypes.byref(handle)) == 0
        libc.pthread_join(thread, None)
    finally:
        override.close()
    assert [here[0], there[0]] == [-1, 0]


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda patch: patch.setitem(sys.modules, "goptim._gate", None), "cannot be loaded"),
        (lambda patch: patch.delattr(torch.library, "get_kernel"), "does not know"),
        (lambda patch: patch.setattr(torch.library, "get_kernel", lambda *_: object()), "no pybind11 class"),
        (lambda patch: patch.setattr(torch_dispatch, "_FURTHEST_SLOT", 8), "does not know"),
    ],
)
def test_where_the_gate_cannot_stand_the_operator_is_torchs(override, monkeypatch, damage, reason):
    gate_module.cache_clear()
    damage(monkeypatch)
    with pytest.raises(UnavailableError, match=reason):
        override.open(BF16)
    assert hypot() == 5


@pytest.mark.slow
def test_it_needs_no_go_and_outlasts_a_fork_and_the_programs_exit():
    program = """
import atexit, os, sys, torch
side = torch.zeros(2)
atexit.register(lambda: print(int(torch.hypot(side, side)[0])))
from goptim._patch.operators import Operands, Override, Threshold
Override("hypot", lambda left, right: left + 7, Operands()).open({torch.float32: Threshold()})
if hasattr(os, "fork"):
    if not os.fork():
        os._exit(int(torch.hypot(side, side)[0]))
    assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
print(int(torch.hypot(side, side)[0]), "goptim._native" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300, check=True)
    assert (result.stdout.split(), result.stderr) == (["7", "False", "0"], "")
