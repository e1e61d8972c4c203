"""8-bit moments of a sharded weight stay on the CPU when they are offloaded."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from devices import queue_grads, simulated, weights_on
from test_offload_distributed import two_ranks
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

import goptim
from goptim._runtime.tensors import local
from support import assert_same, native

pytestmark = pytest.mark.integration


@two_ranks
def test_int8_shards_on_the_simulated_device():
    def stepped(device, **options):
        mesh = DeviceMesh.from_group(dist.group.WORLD, torch.device(device).type)
        (shard,) = weights_on(device, torch.float32, [(67, 256)])
        param = torch.nn.Parameter(DTensor.from_local(shard.detach(), mesh, [Shard(0)]))
        optimizer = goptim.AdamW([param], state_dtype=torch.int8, **options)
        for seed in range(3):
            queue_grads(gpu, [shard], seed)
            param.grad = DTensor.from_local(shard.grad, mesh, [Shard(0)])
            with native(rows=None):
                optimizer.step()
        state = {key: local(value) for key, value in optimizer.state[param].items()}
        assert (state["exp_avg"].dtype, state["exp_avg"].device.type) == (torch.int8, "cpu")
        return local(param).detach().cpu(), state

    with simulated() as gpu, mock.patch("torch.distributed.device_mesh._get_device_handle", lambda _: torch.cpu):
        assert_same(stepped(gpu.device, offload=True), stepped("cpu"))
