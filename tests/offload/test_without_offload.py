"""A GPU user who swaps torch's optimizer for ours loses nothing: no guard, no batching, and no time to host syncs."""

import contextlib
import inspect
from unittest import mock

import pytest
import torch
from devices import RULES, needs_cuda, queue_grads, started, weights_on
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import goptim
from goptim._cli.optimizers import OPTIMIZERS
from goptim._optim import base
from goptim._step import torch_path
from support import assert_close, assert_same, counting, parameter, params_of

pytestmark = pytest.mark.filterwarnings("ignore:goptim steps", "ignore:float16 moments")


BATCHED = [name for name in RULES if "foreach" in inspect.signature(OPTIMIZERS[name]).parameters]


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        # Torch's own foreach step reads each counter on the CPU, which launches nothing.
        is_host_read = func is torch.ops.aten._local_scalar_dense.default and args[0].is_cpu
        if func.namespace == "aten" and not is_host_read:
            self.names.append(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


def launched(names):
    """Rounding takes a view of each tensor, which launches nothing."""
    return [name for name in names if name != "as_strided"]


def operators_of_a_step(count, dtype, device="meta", div_scale=None, rule=goptim.AdamW, **options):
    params = [parameter(torch.empty(3, 5, dtype=dtype, device=device), 1) for _ in range(count)]
    optimizer = started(rule(params, **options))
    optimizer.step()
    with Operators() as operators:
        optimizer.step(div_scale=div_scale)
    return operators.names


@pytest.mark.parametrize("batching", ["foreach", "fused"])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.bfloat16, {}),
        (torch.float16, {"amsgrad": True}),
        (torch.float32, {"div_scale": 4}),
        (torch.bfloat16, {"div_scale": 4, "bias_correction": False}),
    ],
    ids=str,
)
@pytest.mark.parametrize("rounding", ["nearest", "auto"])
def test_the_operators_do_not_grow_with_the_parameters(dtype, options, batching, rounding):
    few, many = (operators_of_a_step(n, dtype, rounding=rounding, **options, **{batching: True}) for n in (2, 12))
    assert launched(few) == launched(many)
    assert few == many or rounding == "auto"
    assert ("_fused_adamw_" in many) == (batching == "fused")


@pytest.mark.parametrize("name", [name for name in BATCHED if name not in ("ASGD", "Rprop")])
def test_nor_do_those_of_other_rules(name):
    """Torch's own foreach code for ASGD and Rprop has some operators for each parameter."""
    options = {"momentum": 0.9} if name == "SGD" else {}
    few, many = (operators_of_a_step(n, torch.bfloat16, rule=OPTIMIZERS[name], foreach=True, **options) for n in (2, 6))
    assert launched(few) == launched(many)


def test_each_dtype_is_one_batch_in_any_dense_layout():
    weights = [torch.empty(2, 3, 4, 5, dtype=dtype, device="meta") for dtype in [torch.float32, torch.float64] * 2]
    weights[2:] = [weight.permute(2, 0, 3, 1) for weight in weights[2:]]
    optimizer = goptim.AdamW([parameter(weight, 1) for weight in weights], fused=True)
    optimizer.step()
    with mock.patch.object(torch_path, "_fault", side_effect=AssertionError), Operators() as operators:
        optimizer.step()
    assert operators.names == ["_foreach_add_", "_fused_adamw_"] * 2


def test_with_narrow_moments_only_the_views_grow():
    few, many = (operators_of_a_step(count, torch.float16, fused=True, state_dtype=torch.float16) for count in (2, 12))
    assert launched(few) == launched(many)


def test_fused_bfloat16_is_torchs_own_two_operators():
    names = operators_of_a_step(5, torch.bfloat16, fused=True, state_dtype=torch.bfloat16, rounding="nearest")
    assert names == ["_foreach_add_", "_fused_adamw_"]


def test_chunks_bound_the_temporaries():
    with mock.patch.object(torch_path, "_CHUNK_ELEMENTS", 45):
        assert operators_of_a_step(12, torch.bfloat16, fused=True).count("_fused_adamw_") == 4


@pytest.mark.parametrize("device", ["cuda", "xpu"])
def test_other_accelerators_keep_fused(device):
    with FakeTensorMode(), mock.patch.object(base, "check_graph_capture"):
        assert operators_of_a_step(3, torch.float32, device, fused=True) == ["_foreach_add_", "_fused_adamw_"]


MODES = {
    "float32": (torch.float32, {}),
    "bfloat16": (torch.bfloat16, {}),
    "float16-moments": (torch.float16, {"state_dtype": torch.float16}),
    "bfloat16-moments": (torch.bfloat16, {"state_dtype": torch.bfloat16}),
    "float64-moments": (torch.float32, {"state_dtype": torch.float64}),
    "uncorrected": (torch.bfloat16, {"bias_correction": False}),
}


def assert_follows_the_kernel(gpu, rule, dtype, options):
    """The first group is dense, so on a real GPU its later steps take the quick way."""

    def build(device):
        weights = weights_on(device, dtype, [(), (7,), (33, 65), (2, 3, 4, 5), (4, 6), (5,)])
        weights[3].data = weights[3].data.contiguous(memory_format=torch.channels_last)
        dense = [*weights[:4], parameter(weights[5].detach().float())]
        return [{"params": dense}, {"params": [parameter(weights[4].detach()[:, ::2])]}]

    by_torch, by_kernel = (started(rule(build(device), lr=0.01, **options)) for device in (gpu.device, "cpu"))
    for seed, div_scale in enumerate([None, 4, None]):
        with counting() as count:
            for optimizer in (by_torch, by_kernel):
                queue_grads(gpu, params_of(optimizer), seed)
                optimizer.step(div_scale=div_scale)
        assert count.rows == count.by_torch == 6
        for got, want in zip(params_of(by_torch), params_of(by_kernel), strict=True):
            assert_close(got, want)
            got.detach().copy_(want.detach())  # or a last-place difference would add up
            for key, value in by_kernel.state.get(want, {}).items():
                assert_close(by_torch.state[got][key], value, torch.float32 if value.itemsize > 4 else None)
                by_torch.state[got][key].copy_(value)


@pytest.mark.parametrize("batching", ["foreach", "fused"])
@pytest.mark.parametrize("mode", MODES)
def test_batches_give_the_kernels_result(gpu, mode, batching):
    dtype, options = MODES[mode]
    assert_follows_the_kernel(gpu, goptim.AdamW, dtype, options | {batching: True})


@pytest.mark.parametrize("name", BATCHED)
def test_every_rule_in_batches(gpu, name):
    assert_follows_the_kernel(gpu, OPTIMIZERS[name], torch.bfloat16, {"foreach": True})


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_widened_weight_listed_twice_steps_twice(gpu):
    weight = parameter(torch.ones(3, dtype=torch.float16).to(gpu.device), 1)
    goptim.Adam([weight, weight], lr=0.1, foreach=True).step()
    assert_close(weight, torch.full((3,), 0.8))


@contextlib.contextmanager
def no_host_syncs(gpu):
    if gpu.simulator:
        before = gpu.simulator.host_waits
        yield
        assert gpu.simulator.host_waits == before
    elif gpu.device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    else:
        yield


@pytest.mark.parametrize("mode", ["float32", "bfloat16", "float16-moments", "uncorrected"])
def test_a_fused_step_reads_grad_scalers_tensors_on_the_device(gpu, mode):
    dtype, options = MODES[mode]
    optimizers = [goptim.AdamW(weights_on(d, dtype), fused=True, eps=0.1, **options) for d in (gpu.device, "cpu")]
    for seed, overflows in enumerate([False, True, False]):
        for optimizer in optimizers:
            params = params_of(optimizer)
            queue_grads(gpu, params, seed)
            optimizer.grad_scale, optimizer.found_inf = torch.tensor([8.0, overflows]).to(params[0].device).unbind()
            with no_host_syncs(gpu) if seed else contextlib.nullcontext():
                optimizer.step()
        for got, want in zip(*map(params_of, optimizers), strict=True):
            assert_close(got, want)
            assert_close(got.grad, want.grad)
            assert optimizers[0].state[got]["step"].item() == 1 + seed // 2
            got.detach().copy_(want.detach())


def test_torchs_guard_against_capture_runs(simulation):
    optimizer = goptim.AdamW(weights_on(simulation.device))
    queue_grads(simulation, params_of(optimizer), 0)
    names = [name for name in vars(torch.optim.Optimizer) if name.endswith("graph_capture_health_check")]
    guards = dict.fromkeys(names, mock.Mock(side_effect=RuntimeError("capturable is False")))
    with mock.patch.multiple(torch.optim.Optimizer, **guards), pytest.raises(RuntimeError, match="capturable is False"):
        optimizer.step()
    assert not optimizer.state


def test_an_offloaded_step_cannot_be_captured(simulation):
    optimizer = goptim.AdamW(weights_on(simulation.device), offload=True)
    queue_grads(simulation, params_of(optimizer), 0)
    simulation.simulator.capturing = True
    with pytest.raises(RuntimeError, match="offload=True.*graph"):
        optimizer.step()
    assert not optimizer.state


@needs_cuda
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("options", [{}, {"fused": True}, {"offload": True}], ids=str)
def test_a_real_capture_is_refused(options):
    optimizer = goptim.AdamW([parameter(torch.ones(3, device="cuda"), 1)], **options)
    optimizer.step()
    with (
        torch.cuda.graph(torch.cuda.CUDAGraph()),
        pytest.raises(RuntimeError, match="capturable is False|offload=True"),
    ):
        optimizer.step()


@needs_cuda
@pytest.mark.filterwarnings("ignore:This instance was constructed with capturable")
@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_capturable_step_replays(dtype, fused):
    captured, eager = (goptim.AdamW(weights_on("cuda", dtype), lr=0.1, capturable=True, fused=fused) for _ in range(2))
    for optimizer in (captured, eager):
        for param in params_of(optimizer):
            param.grad = torch.ones_like(param)
        optimizer.step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured.step()
    for _ in range(3):
        graph.replay()
        eager.step()
    assert_same(params_of(captured), params_of(eager))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.update(exp_avg=state["exp_avg"][:2]), r"exp_avg has shape \[2\]"),
        (lambda state: state.update(exp_avg=state["exp_avg"][:1].expand(3)), "exp_avg is expanded"),
        (lambda state: state.update(exp_avg=torch.zeros(3)), "exp_avg is on cpu"),
        (lambda state: state.update(exp_avg=state["exp_avg"].view(3, 1)), r"exp_avg has shape \[3, 1\]"),
        (lambda state: state.update(exp_avg=None), "exp_avg is a NoneType"),
        (lambda state: state.pop("exp_avg"), "its state has no 'exp_avg'"),
    ],
)
def test_the_quick_way_to_torchs_path_drops_no_check(damage, message):
    params = [parameter(torch.empty(3, device="meta"), 1) for _ in range(2)]
    optimizer = goptim.AdamW(params)
    optimizer.step()
    with mock.patch.object(torch_path, "_fault", side_effect=AssertionError):
        optimizer.step()
    damage(optimizer.state[params[1]])
    with pytest.raises(RuntimeError, match=f"parameter 1: {message}"):
        optimizer.step()
    assert optimizer.state[params[0]]["step"] == 2
