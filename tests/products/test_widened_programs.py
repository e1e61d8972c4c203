"""Widened products in what programs do: autocast, autograd, transforms, compiling, and other libraries' Muon."""

import sys

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from widening import integers, widened_calls, widening

from goptim._patch import tally
from goptim._patch.operators import gate_module
from goptim._runtime import torch_isa
from goptim._runtime.torch_isa import has_instructions, uses_onednn
from support import NARROW, assert_same, parameter, require_module

BF16 = torch.bfloat16


def network():
    attention = nn.TransformerEncoderLayer(128, 4, 128, dropout=0, activation="gelu", batch_first=True)
    return nn.Sequential(nn.Conv2d(3, 64, 3, padding=1), nn.Flatten(2), attention)


def gradients(model, images):
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(model(images).sin().sum(), model.parameters())])


def relative_error(got, want):
    return ((got.float() - want).norm() / want.norm()).item()


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("autocast", [False, True])
def test_a_networks_gradients_are_close_to_float32s(dtype, autocast):
    model, images = network(), torch.randn(4, 3, 8, 16)
    want = gradients(model, images)
    # One convolution, one attention and four linear layers, of which each has two products in backward.
    with widening(calls=16), torch.autocast("cpu", dtype, enabled=autocast):
        got = gradients(model, images) if autocast else gradients(model.to(dtype), images.to(dtype))
    assert relative_error(got, want) < 2 * torch.finfo(dtype).eps


def test_second_derivatives_vmap_and_inference_mode():
    def cubed(x):
        return (x @ x).float().mul(x).sum()

    def results(x):
        leaf = x.clone().requires_grad_()
        (first,) = torch.autograd.grad(cubed(leaf), leaf, create_graph=True)
        with torch.inference_mode():
            inferred = x @ x
        mapped = torch.vmap(torch.func.grad(cubed))(torch.stack([x, x.T]))
        return [first.detach(), *torch.autograd.grad(first.trace(), leaf), inferred, mapped]

    x = (torch.rand(128, 128) < 0.05).float()  # every sum is exact in 16 bits
    with widening():
        got = results(x.bfloat16())
    assert_same(got, [tensor.bfloat16() for tensor in results(x)])
    assert got[2].is_inference()


def test_autograd_keeps_a_widened_gradient_without_copying_it():
    weight, addresses = parameter(integers([128, 128], BF16)), []
    weight.register_hook(lambda grad: addresses.append(grad.data_ptr()))
    with widening(calls=2):
        (integers([128, 128], BF16) @ weight).sum().backward()
    assert addresses == [weight.grad.data_ptr()]


def test_subclasses_modes_and_defaults_see_no_difference():
    class Marked(torch.Tensor):
        pass

    matrix = integers([128, 128], BF16)
    want = (matrix.float() @ matrix.float()).bfloat16()
    with widening(calls=2), FlopCounterMode(display=False) as counter, torch.device("meta"):
        marked, plain = matrix.as_subclass(Marked) @ matrix, matrix @ matrix
    assert (type(marked), type(plain), counter.get_total_flops()) == (Marked, torch.Tensor, 4 * 128**3)
    assert_same([marked.as_subclass(torch.Tensor), plain], [want, want])


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.integration)])
@pytest.mark.slow
def test_a_compiled_network_has_one_graph_and_widens_too(backend):
    model, images = network(), torch.randn(4, 3, 8, 16)
    want = gradients(model, images)
    compiled = torch.compile(model.bfloat16(), backend=backend, fullgraph=True)
    with widening():
        gradients(compiled, images.bfloat16())
    with widening(calls=16), torch.compiler.set_stance("fail_on_recompile"):
        assert relative_error(gradients(compiled, images.bfloat16()), want) < 2 * torch.finfo(BF16).eps


def test_dynamo_does_not_trace_the_kernel_of_a_product_that_it_left_eager():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    @torch.compiler.disable(recursive=False)
    def eager(x):
        return x @ x

    with widening(calls=1):
        torch.compile(lambda x: eager(x), backend=backend)(integers([128, 128], BF16))
    assert graphs == []


@pytest.mark.integration
def test_another_librarys_muon_is_widened():
    muon = require_module("timm.optim").Muon
    ours = parameter(torch.zeros(128, 192), torch.randn(128, 192))
    theirs = parameter(torch.zeros(128, 192), ours.grad.clone())
    muon([theirs]).step()
    with widening(calls=15):
        muon([ours]).step()
    assert relative_error(ours.detach(), theirs.detach()) < 0.05


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (torch.mm, [(64, 96), (96, 4000)]),
        (torch.mm, [(64, 4000), (4000, 96)]),
        (torch.bmm, [(100, 40, 40), (100, 40, 40)]),
        (nn.functional.conv2d, [(64, 8, 20, 20), (8, 8, 3, 3)]),
        (nn.functional.scaled_dot_product_attention, [(4, 16, 100, 32)] * 3),
    ],
)
def test_no_temporary_grows_with_the_operands(function, shapes, set_threads):
    set_threads(2)
    panel = 8192
    leaves = [integers(shape, BF16).requires_grad_() for shape in shapes]
    with widening(panel=panel), torch.profiler.profile(profile_memory=True) as profile:
        result = function(*leaves)
        grads = torch.autograd.grad(result, leaves, result)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])
    kept = sum(tensor.nbytes for tensor in (result, *grads))
    allowed = 12 * panel * torch.float32.itemsize
    assert kept <= changes.cumsum(0).max() < kept + allowed < kept + 2 * max(leaf.nbytes for leaf in leaves)


def test_remove_gives_the_products_back_to_torch():
    matrix = integers([128, 128], BF16)
    with widening(calls=1):
        matrix @ matrix
    before = widened_calls()
    gradients(network().bfloat16(), torch.randn(1, 3, 8, 16).bfloat16())
    assert widened_calls() == before


@pytest.mark.parametrize("native", [{BF16}, set(NARROW)])
def test_a_dtype_that_the_cpu_has_instructions_for_is_left_alone(monkeypatch, native):
    asked = []
    monkeypatch.setattr(torch_isa, "has_instructions", lambda dtype: asked.append(dtype) or dtype in native)
    model, images = network().bfloat16(), torch.randn(1, 3, 8, 16).bfloat16()
    want = gradients(model, images)
    with widening(calls=0 if torch.float16 in native else 1):
        assert_same(gradients(model, images), want)
        torch.ones(128, 128).half() @ torch.ones(128, 128).half()
    assert asked == [BF16, torch.float16]  # so only the first call entered Python


@pytest.mark.parametrize(
    ("function", "shapes", "calls"),
    [
        (torch.mm, [(64, 64), (64, 64)], 0),
        (torch.mm, [(4, 1024), (1024, 1024)], 0),
        (torch.mm, [(16, 512), (512, 512)], 2),
        (nn.functional.conv2d, [(2, 8, 16, 16), (8, 8, 3, 3)], 0),
        (nn.functional.conv2d, [(2, 64, 16, 16), (64, 64, 3, 3)], 2),
    ],
)
def test_where_onednn_emulates_it_keeps_small_and_thin_products_from_the_first(monkeypatch, function, shapes, calls):
    monkeypatch.setattr(torch_isa, "uses_onednn", lambda dtype: True)
    operands = [integers(shape, BF16) for shape in shapes]
    with widening(calls):
        assert_same(function(*operands), function(*operands))


@pytest.mark.parametrize(
    ("machine", "offered", "multiplies", "limit", "expected"),
    [
        ("x86_64", False, False, "", False),  # AVX2
        ("x86_64", True, False, "", False),  # Ice Lake, where oneDNN emulates
        ("AMD64", True, True, "", True),
        ("x86_64", True, True, "avx512_core", False),
        ("x86_64", False, True, "AVX2", False),
        ("aarch64", True, False, "", True),
        ("arm64", False, False, "", False),
    ],
)
def test_which_cpus_have_instructions(monkeypatch, machine, offered, multiplies, limit, expected):
    monkeypatch.setattr(torch_isa, "uses_onednn", uses_onednn)
    monkeypatch.setattr("platform.machine", lambda: machine)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: offered, raising=False)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_fp16_supported", lambda: False, raising=False)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: multiplies)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", limit)
    assert [has_instructions.__wrapped__(dtype) for dtype in (BF16, torch.float16)] == [expected, False]


def test_without_the_gate_a_program_runs_and_the_tally_says_why(monkeypatch):
    gate_module.cache_clear()
    monkeypatch.setitem(sys.modules, "goptim._gate", None)
    matrix = torch.ones(128, 128, dtype=BF16)
    with widening(calls=0):
        assert_same(matrix @ matrix, matrix * 128)
    assert any(entry.what == tally.PRODUCTS and "_gate cannot be loaded" in entry.reason for entry in tally.counts)
