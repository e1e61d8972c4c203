"""DDP, FSDP2 and DTensors. On a real GPU, the oracle is a CPU optimizer that is handed the same gradients."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from devices import assert_same_bits, needs_cuda, queue_grads, real, simulated, weights_on
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DeviceMesh, DTensor, Shard, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import goptim
from goptim._runtime.tensors import local
from support import assert_close, assert_same, native, parameter, params_of
from workers import Workers

pytestmark = pytest.mark.integration
two_ranks = Workers(2)
modes = pytest.mark.parametrize(
    ("dtype", "options"), [(torch.float32, {}), (torch.bfloat16, {"rounding": "compensated"})], ids=["fp32", "bf16"]
)


@modes
@two_ranks
def test_shards_on_the_simulated_device(dtype, options):
    def sharded(tensor):
        mesh = DeviceMesh.from_group(dist.group.WORLD, tensor.device.type)
        return DTensor.from_local(tensor.detach(), mesh, [Shard(0)])

    with simulated() as gpu, mock.patch("torch.distributed.device_mesh._get_device_handle", lambda _: torch.cpu):
        shards = [weights_on(device, dtype, [(7,), (67, 131)]) for device in (gpu.device, "cpu")]
        offloaded = goptim.AdamW([torch.nn.Parameter(sharded(shard)) for shard in shards[0]], offload=True, **options)
        oracle = goptim.AdamW(shards[1], **options)
        for seed in range(3):
            queue_grads(gpu, shards[0], seed)
            queue_grads(gpu, shards[1], seed)
            for param, shard in zip(params_of(offloaded), shards[0], strict=True):
                param.grad = sharded(shard.grad)
            with native(rows=None):
                offloaded.step()
            oracle.step()
            if seed == 1:
                offloaded.load_state_dict(offloaded.state_dict())
        for got, want in zip(params_of(offloaded), shards[1], strict=True):
            moment = offloaded.state[got]["exp_avg"]
            assert (type(moment), moment.placements, local(moment).device.type) == (DTensor, got.placements, "cpu")
            assert_same([local(got).detach().cpu(), local(moment)], [want.detach(), oracle.state[want]["exp_avg"]])


def network(dtype, seed=0):
    """Over two ranks, the first layer's shards are uneven, and one of the last layer's is empty."""
    torch.manual_seed(seed)
    torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    return torch.nn.Sequential(torch.nn.Linear(70, 129), torch.nn.Tanh(), torch.nn.Linear(129, 1)).to("cuda", dtype)


def fsdp2(dtype, seed=0):
    model, mesh = network(dtype, seed), init_device_mesh("cuda", (2,))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    return model


def backward(model, step):
    model.zero_grad()
    inputs = torch.randn(16, 70, generator=torch.Generator().manual_seed(1000 * dist.get_rank() + step))
    model(inputs.to("cuda", next(model.parameters()).dtype)).square().mean().backward()


def shards_of(model):
    return [local(param).detach().cpu() for param in model.parameters()]


def follow(model, optimizer, oracle):
    for step in range(3):
        backward(model, step)
        for param, twin in zip(model.parameters(), params_of(oracle), strict=True):
            twin.grad = local(param.grad).cpu()
        optimizer.step()
        oracle.step()


@needs_cuda
@modes
@two_ranks
def test_ddp(dtype, options):
    with real(), native():
        model = DistributedDataParallel(network(dtype), gradient_as_bucket_view=True)
        optimizer = goptim.AdamW(model.parameters(), offload=True, **options)
        oracle = goptim.AdamW(map(parameter, shards_of(model)), **options)
        follow(model, optimizer, oracle)
    assert_same_bits(optimizer, oracle)


@needs_cuda
@modes
@two_ranks
def test_fsdp2_and_its_checkpoint(dtype, options, tmp_path):
    model, resumed = fsdp2(dtype), fsdp2(dtype, seed=1)
    optimizer, second = (goptim.AdamW(one.parameters(), offload=True, **options) for one in (model, resumed))
    oracle = goptim.AdamW(map(parameter, shards_of(model)), **options)
    with real(), native():
        follow(model, optimizer, oracle)
        assert_same(shards_of(model), params_of(oracle))
        dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=tmp_path)
        loaded = dict(zip("mo", get_state_dict(resumed, second), strict=True))
        dcp.load(loaded, checkpoint_id=tmp_path)
        set_state_dict(resumed, second, model_state_dict=loaded["m"], optim_state_dict=loaded["o"])
        assert all(local(value).is_cpu for state in second.state.values() for value in state.values())
        follow(resumed, second, oracle)
    assert_same(shards_of(resumed), params_of(oracle))


@needs_cuda
@pytest.mark.filterwarnings("ignore:goptim steps")
@pytest.mark.parametrize("options", [{"offload": True}, {}, {"fused": True}], ids=str)
@two_ranks
def test_fsdp2_clips_by_the_norm_of_all_ranks(options):
    model = fsdp2(torch.float32)
    optimizer = goptim.AdamW(model.parameters(), max_grad_norm=0.01, eps=0.01, **options)
    oracle = goptim.AdamW(map(parameter, shards_of(model)), eps=0.01)
    for step in range(2):
        backward(model, step)
        for param, twin in zip(model.parameters(), params_of(oracle), strict=True):
            twin.grad = local(param.grad).cpu()
        squares = sum(twin.grad.double().square().sum() for twin in params_of(oracle))
        dist.all_reduce(squares)
        optimizer.step()
        oracle.step(div_scale=(squares.sqrt() + 1e-6) / 0.01)
        assert_close(optimizer.grad_norm, squares.sqrt())
    for got, want in zip(shards_of(model), params_of(oracle), strict=True):
        assert_close(got, want)
