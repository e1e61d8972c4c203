"""Random samplers on one counter-based generator, Philox4x32-10.

A value depends on the seed and its row-major index alone: not on the instruction set, the thread count or the
strides of ``out``. Every value is finite: one that the dtype cannot hold becomes the largest that it can.

All four samplers take these, by keyword:

    seed: The generator's 64-bit key. If None, one is drawn from ``generator``.
    generator: A ``torch.Generator``. If None, torch's default one, which ``torch.manual_seed`` sets.
    dtype: ``torch.float32``, ``float16`` or ``bfloat16``. If None, that of ``out``, or else torch's default.
    device: If None, that of ``out``, or else torch's default.
    out: A tensor to fill and return, with any strides. ``size`` must be its shape, or None.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ._runtime import library as _library
from ._runtime import metal as _metal
from ._runtime.tensors import PLAIN_TYPES, refuse_tracing
from ._runtime.torch_private import is_transform_wrapper, outside_graph, outside_transforms
from ._state.options import checked

__all__ = ["exponential", "normal", "stable", "uniform"]

_Size = int | Sequence[int] | None
_Device = torch.device | str | int | None

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

# goptim_distribution in the C header.
_UNIFORM, _NORMAL, _EXPONENTIAL = 0, 1, 2
_STABLE = {"S1": 3, "S0": 4}


def uniform(
    size: _Size = None,
    *,
    seed: int | None = None,
    generator: torch.Generator | None = None,
    dtype: torch.dtype | None = None,
    device: _Device = None,
    out: Tensor | None = None,
) -> Tensor:
    """Draw from the uniform distribution on (0, 1].

    >>> uniform(3, seed=0)
    tensor([0.3990, 0.9722, 0.0194])
    """
    return _sample(_Draw(_UNIFORM), _output(size, dtype, device, out), seed, generator)


def normal(
    size: _Size = None,
    mean: float = 0.0,
    std: float = 1.0,
    *,
    seed: int | None = None,
    generator: torch.Generator | None = None,
    dtype: torch.dtype | None = None,
    device: _Device = None,
    out: Tensor | None = None,
) -> Tensor:
    """Draw from the normal distribution, by Box-Muller. The tails reach 6.5 standard deviations.

    >>> normal(3, mean=10, std=2, seed=0)
    tensor([ 7.4778,  9.8008, 13.0165])
    """
    draw = _Draw(_NORMAL, loc=_real("mean", mean), scale=_real("std", std))
    return _sample(draw, _output(size, dtype, device, out), seed, generator)


def exponential(
    size: _Size = None,
    rate: float = 1.0,
    *,
    seed: int | None = None,
    generator: torch.Generator | None = None,
    dtype: torch.dtype | None = None,
    device: _Device = None,
    out: Tensor | None = None,
) -> Tensor:
    """Draw from the exponential distribution with mean ``1 / rate``. Every value is above 0.

    >>> exponential(3, rate=2, seed=0)
    tensor([0.4593, 0.0141, 1.9700])
    """
    return _sample(_Draw(_EXPONENTIAL, rate=_real("rate", rate)), _output(size, dtype, device, out), seed, generator)


def stable(
    size: _Size,
    alpha: float,
    beta: float = 0.0,
    loc: float = 0.0,
    scale: float = 1.0,
    parameterization: Literal["S1", "S0"] = "S1",
    *,
    seed: int | None = None,
    generator: torch.Generator | None = None,
    dtype: torch.dtype | None = None,
    device: _Device = None,
    out: Tensor | None = None,
) -> Tensor:
    """Draw from the alpha-stable distribution, with the parameters of ``scipy.stats.levy_stable``.

    ``alpha``, in (0, 2], sets the tails, which fall as ``x ** -alpha`` below 2. ``beta``, in [-1, 1], sets the skew.
    The "S0" form is continuous in ``alpha``. "S1" is that shifted by ``beta * scale * tan(pi * alpha / 2)``, or by
    ``beta * scale * log(scale) * 2 / pi`` when ``alpha`` is 1.

    Chambers, Mallows and Stuck, "A Method for Simulating Stable Random Variables", 1976.

    >>> stable(3, alpha=1.5, beta=0.5, seed=0)
    tensor([-0.4849,  5.4822, -4.1578])
    """
    if not isinstance(parameterization, str) or parameterization not in _STABLE:
        raise ValueError(f"parameterization is {parameterization!r}, but must be 'S1' or 'S0'")
    draw = _Draw(
        _STABLE[parameterization],
        loc=_real("loc", loc),
        scale=_real("scale", scale),
        alpha=_real("alpha", alpha),
        beta=_real("beta", beta),
    )
    return _sample(draw, _output(size, dtype, device, out), seed, generator)


class _Draw(NamedTuple):
    distribution: int
    loc: float = 0.0
    scale: float = 0.0
    rate: float = 0.0
    alpha: float = 0.0
    beta: float = 0.0

    def fill(self, out: Tensor, key: int) -> None:
        """Write to a tensor that `_is_writable` accepts."""
        if out.is_mps:
            _metal.synchronize()
        target = _metal.describe(out) if out.is_mps else _library.cpu_operand(out)
        _library.fill(target, self.distribution, key, self.loc, self.scale, self.rate, self.alpha, self.beta)

    def new(self, shape: Sequence[int], dtype: torch.dtype, device: _Device, key: int) -> Tensor:
        # Under a torch.func transform, a new tensor would be a wrapper with no memory of its own.
        with outside_transforms():
            values = torch.empty(shape, dtype=dtype, device=device)
            self.fill(values, key)
        return values


def _real(name: str, value: float) -> float:
    if not hasattr(value, "__float__") or math.prod(getattr(value, "shape", ())) != 1:
        raise TypeError(f"{name} must be one real number, not {value!r}")
    return float(value)


def _shape(size: Any) -> tuple[int, ...]:
    sizes = size if isinstance(size, tuple | list | range) or getattr(size, "ndim", 0) > 0 else [size]
    try:
        shape = tuple(map(operator.index, sizes))
    except TypeError:
        raise TypeError(f"size must be an int or a sequence of ints, not {size!r}") from None
    if min(shape, default=0) < 0:
        raise ValueError(f"size is {size!r}, but must not be negative")
    return shape


def _output(size: _Size, dtype: torch.dtype | None, device: _Device, out: Tensor | None) -> Tensor:
    if out is not None:
        _check_agrees(out, size, dtype, device)
        dtype = out.dtype
    elif dtype is None:
        dtype = torch.get_default_dtype() if torch.get_default_dtype() in _DTYPES else torch.float32
    if dtype not in _DTYPES:
        raise ValueError(f"dtype is {dtype!r}, but must be torch.float32, torch.float16 or torch.bfloat16")
    return torch.empty(_shape(size), dtype=dtype, device=device) if out is None else out


def _check_agrees(out: Tensor, size: _Size, dtype: torch.dtype | None, device: _Device) -> None:
    if not isinstance(out, Tensor):
        raise TypeError(f"out must be a tensor, not {type(out).__name__}")
    if out.layout != torch.strided or out.is_nested:
        raise ValueError("out must be a dense tensor, not a sparse or nested one")
    if size is not None and _shape(size) != out.shape:
        raise ValueError(f"size is {size!r}, but out has shape {tuple(out.shape)}")
    if dtype not in (None, out.dtype):
        raise ValueError(f"dtype is {dtype!r}, but out is {out.dtype}")
    if device is not None and torch.empty(0, device=device).device != out.device:
        raise ValueError(f"device is {device!r}, but out is on {out.device}")
    if out.is_leaf and out.requires_grad and torch.is_grad_enabled():
        raise RuntimeError("out is a leaf tensor that requires grad: fill it under torch.no_grad()")


def _key(seed: int | None, generator: torch.Generator | None) -> int:
    if seed is None:
        if generator is not None and not isinstance(generator, torch.Generator):
            raise TypeError(f"generator must be a torch.Generator, not {type(generator).__name__}")
        word = torch.empty((), dtype=torch.int64, device="cpu" if generator is None else generator.device)
        seed = int(word.random_(-(2**63), None, generator=generator))
    elif generator is not None:
        raise ValueError("pass seed or generator, not both")
    return int(checked("seed", seed))


def _is_writable(out: Tensor) -> bool:
    """Whether writing the tensor's memory does all that ``copy_`` would, the version counter aside."""
    return (
        type(out) in PLAIN_TYPES
        and (out.is_cpu or (out.is_mps and _metal.refusal(out, []) is None))
        and not out.is_neg()
        and not is_transform_wrapper(out)
        and not (out.requires_grad and torch.is_grad_enabled())
        and (not out.is_inference() or torch.is_inference_mode_enabled())
    )


def _fill(draw: _Draw, out: Tensor, seed: int | None, generator: torch.Generator | None) -> Tensor:
    refuse_tracing("goptim.random")
    if seed is None or out.is_meta:
        draw.new((0,), out.dtype, "cpu", 0)  # checks the parameters: a bad one must not advance the generator
    key = _key(seed, generator)
    if _is_writable(out):
        draw.fill(out, key)
        torch.autograd.graph.increment_version(out)
    elif not out.is_meta:
        device = out.device if out.is_mps and _metal.available() else "cpu"
        out.copy_(draw.new(out.shape, out.dtype, device, key))
    return out


# Its first call imports torch's compiler, which takes seconds, so eager code does not go through it.
_fill_outside_graph = outside_graph(_fill)


def _sample(draw: _Draw, out: Tensor, seed: int | None, generator: torch.Generator | None) -> Tensor:
    fill = _fill_outside_graph if torch.compiler.is_compiling() else _fill
    return fill(draw, out, seed, generator)
