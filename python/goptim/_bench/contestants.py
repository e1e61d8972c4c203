"""What is timed: goptim, its peers, and a loop that only moves the bytes."""

import dataclasses
import functools
import importlib
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import random
from .._cli.optimizers import OPTIMIZERS
from .._optim.adam import AdamW
from .._optim.explain import explain
from .._runtime import library as _library
from .._runtime.rules import RULES
from .shapes import shrunk
from .workload import STEPS_TAKEN, Dtypes, Workload

Step = Callable[[], object]

OURS, DEFAULT, FUSED, DEEPSPEED, BYTES_ONLY = "goptim", "torch default", "torch fused", "DeepSpeed", "bytes only"
BITSANDBYTES, TORCHAO, TENTHS = "bitsandbytes", "torchao", "goptim, a tenth 10 times"
TORCH, NUMPY, SCIPY = "torch", "NumPy", "SciPy"

FLOAT32 = Dtypes(torch.float32, torch.float32, torch.float32)
HYPER: dict[str, Any] = {"lr": 1e-4, "weight_decay": 0.01}
_ALPHA, _BETA = 1.5, 0.5


class Contestant(NamedTuple):
    name: str
    prepare: Callable[[Workload], Step]
    traffic: int  # the least that it must read and write per element, in bytes
    optional: bool = False  # another project's, which may be absent or fail to build


def _traffic(dtypes: Dtypes) -> int:
    return 2 * dtypes.weight.itemsize + dtypes.grad.itemsize + 4 * dtypes.moment.itemsize


def resume(
    optimizer: torch.optim.Optimizer, moments: list[tuple[Tensor, Tensor]], *, counts_in_int: bool = False
) -> None:
    """Makes these very tensors the optimizer's state. Loading a checkpoint would copy and cast them."""
    (group,) = optimizer.param_groups
    second_key = "exp_inf" if isinstance(optimizer, torch.optim.Adamax) else "exp_avg_sq"
    for param, (first, second) in zip(group["params"], moments, strict=True):
        counter = torch.tensor(float(STEPS_TAKEN), device=param.device if group.get("fused") else "cpu")
        optimizer.state[param] = {
            "step": STEPS_TAKEN if counts_in_int else counter,
            "exp_avg": first,
            second_key: second,
        }


def require_kernel(optimizer: torch.optim.Optimizer) -> None:
    for route in explain(optimizer):
        if route.backend in ("torch", "refused"):
            raise RuntimeError(f"goptim's parameter {route.name} would not take a kernel: {route.reason}")


def ours(dtypes: Dtypes = FLOAT32, rule: str = "AdamW", **options: Any) -> Contestant:
    def prepare(workload: Workload) -> Step:
        state_dtype = None if dtypes.moment in (torch.float32, torch.float64) else dtypes.moment
        optimizer_class: Any = OPTIMIZERS[rule]
        optimizer: torch.optim.Optimizer = optimizer_class(
            workload.params(dtypes), state_dtype=state_dtype, **HYPER, **options
        )
        # The first step quantises them.
        resume(optimizer, workload.moments(torch.float32 if state_dtype == torch.int8 else dtypes.moment))
        require_kernel(optimizer)
        return optimizer.step

    residuals = 2 * torch.int16.itemsize * (options.get("rounding") == "compensated")
    return Contestant(OURS, prepare, _traffic(dtypes) + residuals + dtypes.grad.itemsize * ("max_grad_norm" in options))


def ours_on_a_tenth() -> Contestant:
    """As many elements in ten calls on a smaller workload: the same time, if the time per element is flat."""

    def prepare(workload: Workload) -> Step:
        step = ours().prepare(Workload(shrunk(workload.shapes, 10)))
        return lambda: [step() for _ in range(10)]

    return Contestant(TENTHS, prepare, _traffic(FLOAT32))


def bytes_only() -> Contestant:
    def prepare(workload: Workload) -> Step:
        optimizer = AdamW(workload.params(FLOAT32), **HYPER)
        resume(optimizer, workload.moments(torch.float32))
        (group,) = optimizer.param_groups
        settings = dataclasses.replace(optimizer._groups().settings(group), rule=RULES["touch"])
        rows = _library.collect(group["params"], optimizer.state, 0)
        return functools.partial(_library.step, [settings.section(rows)])

    return Contestant(BYTES_ONLY, prepare, _traffic(FLOAT32))


def _torch(name: str, dtype: torch.dtype, rule: str, **options: Any) -> Contestant:
    dtypes = Dtypes(dtype, dtype, dtype)

    def prepare(workload: Workload) -> Step:
        optimizer: torch.optim.Optimizer = getattr(torch.optim, rule)(workload.params(dtypes), **HYPER, **options)
        resume(optimizer, workload.moments(dtype))
        return optimizer.step

    return Contestant(name, prepare, _traffic(dtypes))


def torch_default(dtype: torch.dtype = torch.float32, rule: str = "AdamW") -> Contestant:
    return _torch(DEFAULT, dtype, rule)


def torch_fused(dtype: torch.dtype = torch.float32) -> Contestant:
    return _torch(FUSED, dtype, "AdamW", fused=True)


def after_clipping(peer: Contestant, max_norm: float) -> Contestant:
    def prepare(workload: Workload) -> Step:
        params, step = workload.params(FLOAT32), peer.prepare(workload)
        return lambda: (torch.nn.utils.clip_grad_norm_(params, max_norm), step())

    return peer._replace(prepare=prepare, traffic=peer.traffic + 3 * torch.float32.itemsize)


@functools.cache
def _deepspeed_class() -> Any:
    """DeepSpeedCPUAdam, or the exception from building it, so that a failed build is tried once."""
    # Its build looks for ninja on PATH, which lacks an environment that was not activated.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    try:
        adam = importlib.import_module("deepspeed.ops.adam").DeepSpeedCPUAdam
        logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
        adam([torch.zeros(1)])
    except Exception as error:
        return error
    return adam


def deepspeed(dtypes: Dtypes = FLOAT32) -> Contestant:
    def prepare(workload: Workload) -> Step:
        if isinstance(adam := _deepspeed_class(), Exception):
            raise adam
        wide = dtypes.moment == torch.float32
        optimizer: torch.optim.Optimizer = adam(workload.params(dtypes), fp32_optimizer_states=wide, **HYPER)
        resume(optimizer, workload.moments(dtypes.moment), counts_in_int=True)
        return optimizer.step

    return Contestant(DEEPSPEED, prepare, _traffic(dtypes), optional=True)


def eight_bit(package: str) -> Contestant:
    def prepare(workload: Workload) -> Step:
        adam = importlib.import_module(f"{package}.optim").AdamW8bit
        optimizer: torch.optim.Optimizer = adam(workload.params(FLOAT32), **HYPER)
        return optimizer.step

    return Contestant(package, prepare, _traffic(FLOAT32._replace(moment=torch.int8)), optional=True)


def _sampler(name: str, fill: Callable[[Tensor], Step]) -> Contestant:
    def prepare(workload: Workload) -> Step:
        (shape,) = workload.shapes
        return fill(torch.zeros(shape, dtype=torch.float32))

    return Contestant(name, prepare, torch.float32.itemsize, optional=name in (NUMPY, SCIPY))


def samplers(distribution: str, numpy_method: str) -> tuple[Contestant, ...]:
    def by_numpy(out: Tensor) -> Step:
        generator = importlib.import_module("numpy.random").default_rng(0)
        return functools.partial(getattr(generator, numpy_method), dtype="float32", out=out.numpy())

    return (
        _sampler(OURS, lambda out: functools.partial(getattr(random, distribution), out=out)),
        _sampler(TORCH, lambda out: getattr(out, f"{distribution}_")),
        _sampler(NUMPY, by_numpy),
    )


def stable_samplers() -> tuple[Contestant, ...]:
    def by_scipy(out: Tensor) -> Step:
        """SciPy only returns a new float64 array."""
        generator = importlib.import_module("numpy.random").default_rng(0)
        stable = importlib.import_module("scipy.stats").levy_stable
        return functools.partial(stable.rvs, _ALPHA, _BETA, size=len(out), random_state=generator)

    return (
        _sampler(OURS, lambda out: functools.partial(random.stable, None, _ALPHA, _BETA, out=out)),
        _sampler(SCIPY, by_scipy),
    )
