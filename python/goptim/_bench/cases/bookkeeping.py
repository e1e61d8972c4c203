"""Steps on tensors so small that the cost is per tensor, per group or per call."""

import functools
import os
import sys

import torch
from torch import Tensor

from ..._optim.adam import AdamW
from ..._optim.backward import step_in_backward
from .. import contestants as who
from ..case import Bar, Case
from ..contestants import FLOAT32, Contestant, Step, deepspeed, ours, torch_default, torch_fused
from ..shapes import POLICY, Shape, Shapes
from ..workload import Workload

_SMALL: Shapes = ((1024,),)
_ALL_REAL = "goptim, all real"
_MAX_NORM = 0.5


def _ours_with_a_complex_weight() -> Contestant:
    def prepare(workload: Workload) -> Step:
        odd = torch.nn.Parameter(torch.ones(workload.shapes[0], dtype=torch.complex64))
        odd.grad = torch.full_like(odd, 1e-3)
        optimizer = AdamW([*workload.params(FLOAT32), odd], **who.HYPER)
        who.resume(optimizer, [*workload.moments(torch.float32), (torch.zeros_like(odd), torch.zeros_like(odd))])
        who.require_kernel(optimizer)
        return optimizer.step

    return ours()._replace(prepare=prepare)


class ShardedWorkload(Workload):
    """DTensors as FSDP2 makes them, on one rank: a step exchanges nothing, so more ranks would only add noise."""

    def _normal(self, shape: Shape, dtype: torch.dtype, std: float) -> Tensor:
        from torch.distributed.tensor import DTensor, Shard

        return DTensor.from_local(super()._normal(shape, dtype, std), self._mesh, [Shard(0)])

    @functools.cached_property
    def _mesh(self) -> "torch.distributed.device_mesh.DeviceMesh":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        store = torch.distributed.HashStore()  # type: ignore[attr-defined,unused-ignore]
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        return torch.distributed.device_mesh.init_device_mesh("cpu", (1,))


def _in_backward(name: str, passes: int) -> Contestant:
    """Each row is a parameter, and a group. Several passes over fewer of them take the same time, if it is linear."""

    def prepare(workload: Workload) -> Step:
        (rows,) = workload.weights(torch.float32)
        params = [torch.nn.Parameter(row.detach().clone()) for row in rows[::passes]]
        grads = [torch.full_like(param, 1e-3) for param in params]
        optimizer = AdamW([{"params": [param]} for param in params], **who.HYPER)
        who.require_kernel(optimizer)
        step_in_backward(optimizer)

        def step() -> None:
            for _ in range(passes):
                torch.autograd.backward(params, grads)
                optimizer.step()

        return step

    return ours()._replace(name=name, prepare=prepare)


CASES = [
    Case(
        "small-tensors",
        "1,000 tensors of 1,024",
        _SMALL * 1000,
        (ours(), torch_fused(), deepspeed(), torch_default()),
        [Bar(3, (who.DEEPSPEED,)), Bar(1.75)],
    ),
    Case(
        "small-complex",
        "1,000 tensors of 1,024, and a complex one",
        _SMALL * 1000,
        (_ours_with_a_complex_weight(), ours()._replace(name=_ALL_REAL)),
        [Bar(0.85, (_ALL_REAL,))],
    ),
    Case(
        "dtensors",
        "300 DTensors of 1,024",
        _SMALL * 300,
        (ours(), torch_fused()),
        [Bar(3, (who.FUSED,))],
        workload=ShardedWorkload,
        own_process=True,
    ),
    Case(
        "policy",
        "A 13-tensor policy network, max_grad_norm (torch: clip_grad_norm_ first)",
        POLICY,
        (ours(max_grad_norm=_MAX_NORM), who.after_clipping(torch_fused(), _MAX_NORM)),
        [Bar(5, (who.FUSED,))],
    ),
    Case(
        "backward-groups",
        "5,000 groups, step_in_backward",
        ((5000, 16),),
        (_in_backward(who.OURS, passes=1), _in_backward(who.TENTHS, passes=10)),
        [Bar(0.7, (who.TENTHS,))],  # a quadratic cost would give 0.1
        rounds=5,
        seconds=10,
    ),
]
