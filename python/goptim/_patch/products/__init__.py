"""Computes 16-bit products in float32 and rounds once, on a CPU that has no instructions for them."""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime import torch_isa
from ..._runtime.tensors import NARROW_DTYPES
from .. import options, tally
from ..operators import Operands, Override, Threshold, UnavailableError
from . import attention, convolutions, matrices


class _Worth(NamedTuple):
    """From what size widening pays, by what torch would do. Below it, torch too sums in float32 and rounds once."""

    over_loops: Threshold = Threshold()
    over_emulation: Threshold = Threshold()


_ALWAYS = _Worth()
_MATRICES = _Worth(Threshold(100_000), Threshold(1_200_000, per_element=8))
_CONVOLUTIONS = _Worth(over_emulation=Threshold(4_000_000, per_element=32))

_lock = threading.RLock()
_dtypes: set[torch.dtype] = set()  # that are widened
_emulated: dict[torch.dtype, bool] = {}  # for those whose first product has come, since `install` is too early to ask


class _Product:
    def __init__(self, name: str, kernel: Callable[..., Any], operands: Operands, worth: _Worth) -> None:
        self._kernel, self._first, self._worth = kernel, operands.first, worth
        self._override = Override(name, self._run, operands)

    def refresh(self) -> None:
        over_loops, over_emulation = self._worth
        if not _dtypes:
            self._override.close()
            return
        try:
            self._override.open({dtype: over_emulation if _emulated.get(dtype) else over_loops for dtype in _dtypes})
        except UnavailableError as error:
            tally.record(tally.PRODUCTS, reason=str(error), calls=0)

    def _run(self, *args: Tensor, **kwargs: Any) -> Any:
        dtype = args[self._first].dtype
        if dtype not in _emulated:
            _ask_about(dtype)
            return self._override.dispatch(*args, **kwargs)
        started = tally.clock()
        result = self._kernel(*args, **kwargs)
        if result is not NotImplemented:
            tally.record(tally.PRODUCTS, "float32", started=started)
        return result


def install() -> Callable[[], None]:
    """Returns the function that undoes it."""
    with _lock:
        _emulated.clear()
        _widen(set(NARROW_DTYPES))
    return functools.partial(_widen, set())


def _ask_about(dtype: torch.dtype) -> None:
    with _lock:
        _emulated[dtype] = torch_isa.uses_onednn(dtype)
        _widen(_dtypes - {dtype} if torch_isa.has_instructions(dtype) else _dtypes)


def _widen(dtypes: set[torch.dtype]) -> None:
    global _dtypes
    with _lock:
        _dtypes, options.widens_products = dtypes, bool(dtypes)
        for product in _PRODUCTS:
            product.refresh()


def _products() -> Iterator[_Product]:
    for name, form in (("mm", matrices.PLAIN), ("bmm", matrices.BATCHED)):
        multiply, operands = functools.partial(matrices.multiply, form), Operands(0, 2, form.shared)
        yield from (_Product(name + suffix, multiply, operands, _MATRICES) for suffix in ("", ".out"))
    for name, form in (("addmm", matrices.PLAIN), ("baddbmm", matrices.BATCHED), ("addbmm", matrices.SUMMED)):
        worth = _ALWAYS if form is matrices.SUMMED else _MATRICES  # torch rounds that one after each matrix
        for suffix, add in (("", matrices.add), (".out", matrices.add), ("_", matrices.add_in_place)):
            yield _Product(name + suffix, functools.partial(add, form), Operands(1, 2, form.shared), worth)
    for name in ("_addmm_activation", "_addmm_activation.out"):
        yield _Product(name, matrices.add_and_activate, Operands(1, 2, matrices.PLAIN.shared), _MATRICES)
    channels = (1,)
    yield _Product("_convolution", convolutions.forward, Operands(0, 2, channels), _CONVOLUTIONS)
    yield _Product("convolution_backward", convolutions.backward, Operands(1, 2, channels), _CONVOLUTIONS)
    yield _Product("_scaled_dot_product_flash_attention_for_cpu", attention.forward, Operands(), _ALWAYS)
    yield _Product("_scaled_dot_product_flash_attention_for_cpu_backward", attention.backward, Operands(), _ALWAYS)


_PRODUCTS = list(_products())
