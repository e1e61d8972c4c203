"""An offloaded step has the bits of the same step on CPU tensors."""

import inspect

import pytest
import torch
from devices import RULES, SHAPES, assert_same_bits, queue_grads, simulated, train_both, twins, weights_on
from hypothesis import given, settings
from hypothesis import strategies as st

import goptim
from goptim._cli.optimizers import OPTIMIZERS
from goptim._step.offload.chunks import boxes
from support import assert_same, native, params_of

Parameter = torch.nn.Parameter
# Whichever of these a rule accepts bring in its further slots and branches.
VARIANTS = dict(amsgrad=True, momentum=0.9, centered=True, weight_decay=0.1, initial_accumulator_value=0.5)
MODES = {
    "float32": (torch.float32, {}),
    "stochastic": (torch.bfloat16, dict(rounding="stochastic", state_dtype=torch.bfloat16, seed=5)),
    "compensated-int8": (torch.bfloat16, dict(rounding="compensated", state_dtype=torch.int8)),
}
MORE_MODES = {
    "float16": (torch.float16, {}),
    "float64": (torch.float64, {}),
    "complex": (torch.complex64, {}),
    "complex-int8": (torch.complex64, dict(state_dtype=torch.int8)),
    "stochastic-int8": (torch.float16, dict(rounding="stochastic", state_dtype=torch.int8)),
    "fused": (torch.float32, dict(fused=True, maximize=True, bias_correction=False)),
}


def assert_mode_has_the_same_bits(gpu, rule, dtype, options):
    optimizers = twins(gpu, rule, lambda device: weights_on(device, dtype), **options)
    train_both(gpu, optimizers)
    assert_same_bits(*optimizers)


def test_the_rules_are_found():
    assert {"Adam", "SGD", "Lion", "NAdam", "Rprop", "AdamWScheduleFree"} <= set(RULES)


@pytest.mark.filterwarnings("ignore:.*one outlying gradient")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rule", RULES)
def test_every_rule(gpu, rule, mode):
    dtype, options = MODES[mode]
    accepted = inspect.signature(getattr(goptim, rule)).parameters
    variant = {name: value for name, value in VARIANTS.items() if name in accepted}
    if options.get("state_dtype") == torch.int8 and not OPTIMIZERS[rule]._family.rule(variant).int8:
        options = options | {"state_dtype": torch.bfloat16}
    assert_mode_has_the_same_bits(gpu, rule, dtype, variant | options)


@pytest.mark.parametrize("mode", MORE_MODES)
def test_more_modes(gpu, mode):
    assert_mode_has_the_same_bits(gpu, "AdamW", *MORE_MODES[mode])


LAYOUTS = {
    "transposed": lambda base: base.transpose(0, 3),
    "channels-last": lambda base: base.contiguous(memory_format=torch.channels_last),
    "sliced-transposed": lambda base: base[:, :, ::2].transpose(1, 3),
    "sliced": lambda base: base[1:, :, ::2, 1:],
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_weights_whole_and_cut(gpu, layout, mode):
    dtype, options = MODES[mode]
    bases = []

    def build(device):
        bases.append([base.detach() for base in weights_on(device, dtype, [(3, 4, 5, 6), (3, 7, 31, 23)])])
        return [Parameter(LAYOUTS[layout](base)) for base in bases[-1]]

    optimizers = twins(gpu, build=build, **options)
    train_both(gpu, optimizers)
    assert_same_bits(*optimizers)
    assert_same([base.cpu() for base in bases[0]], bases[1])  # the gaps too


@pytest.mark.parametrize(
    "view",
    [lambda grad: grad.t().contiguous().t(), lambda grad: grad[:1].expand_as(grad), torch._neg_view],
    ids=["transposed", "expanded", "negated"],
)
def test_gradients_with_another_layout(gpu, view):
    optimizers = twins(gpu, build=lambda device: weights_on(device, shapes=[(5, 6), (67, 131)]))
    for optimizer in optimizers:
        queue_grads(gpu, params_of(optimizer), 0)
        for param in params_of(optimizer):
            param.grad = view(param.grad)
        with native():
            optimizer.step()
    assert_same_bits(*optimizers)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_duplicate_and_overlapping_weights_step_in_order(any_gpu):
    def build(device):
        small, base = weights_on(device, shapes=[(9,), (5000,)])
        return [small, Parameter(base.detach()[:3000]), small, Parameter(base.detach()[2000:]), base]

    optimizers = twins(any_gpu, build=build, weight_decay=0.1)
    train_both(any_gpu, optimizers)
    assert_same_bits(*optimizers)


def test_weights_on_several_devices_and_the_cpu(any_gpu):
    def build(device):
        homes = [device] if device.type == "cpu" else [*any_gpu.devices, torch.device("cpu")]
        weights = weights_on("cpu", torch.bfloat16, SHAPES * 2)
        return [Parameter(weight.detach().to(homes[index % len(homes)])) for index, weight in enumerate(weights)]

    optimizers = twins(any_gpu, build=build, rounding="stochastic")
    train_both(any_gpu, optimizers)
    assert_same_bits(*optimizers)


def test_groups_with_their_own_settings_share_a_chunk(gpu):
    def build(device):
        weights = weights_on(device, torch.bfloat16)
        return [{"params": weights[:2], "lr": 0.1}, {"params": weights[2:], "rounding": "compensated", "amsgrad": True}]

    optimizers = twins(gpu, build=build)
    train_both(gpu, optimizers)
    assert_same_bits(*optimizers)


@settings(max_examples=10)
@given(st.lists(st.integers(0, 3000), min_size=1, max_size=8), st.integers(0, 2**16))
def test_any_sizes_in_any_order_of_the_queues(sizes, seed):
    with simulated(seed) as gpu:
        optimizers = twins(gpu, build=lambda device: weights_on(device, shapes=[(size,) for size in sizes]))
        train_both(gpu, optimizers)
        assert_same_bits(*optimizers)


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.data())
def test_boxes_hold_a_range_in_row_major_order(shape, data):
    order = data.draw(st.permutations(range(len(shape))))
    tensor = torch.randn([2 * size for size in shape]).permute(order)[..., ::2]
    first = data.draw(st.integers(0, tensor.numel() - 1))
    stop = data.draw(st.integers(first + 1, tensor.numel()))
    found = list(boxes(tensor, first, stop))
    assert len(found) < 2 * len(shape)
    assert_same(torch.cat([box.flatten() for box in found]), tensor.flatten()[first:stop])
