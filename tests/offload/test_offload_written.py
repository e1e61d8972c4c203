"""A rule that is written in Python, with weights on a GPU."""

import pytest
import torch
from devices import assert_same_bits, queue_grads, train_both, weights_on

import goptim
from support import assert_close, counting, params_of


class Sized(goptim.Optimizer):
    """Its step depends on the size of the whole weight, of which a chunk is only a part."""

    slots = {"first": goptim.Slot(start=None), "home": goptim.Slot(start="weight")}  # noqa: RUF012

    @staticmethod
    def update(weight, grad, state, group, step):
        state["first"] = state.get("first", grad).lerp(grad, 0.5)
        return weight.lerp(state["home"], 0.1) - state["first"] * step / (1 + weight.numel()) ** 0.5


@pytest.mark.parametrize(
    ("dtype", "options"), [(torch.float32, {}), (torch.bfloat16, dict(state_dtype=torch.int8, max_grad_norm=1.0))]
)
def test_offloaded_steps_have_the_bits_of_the_cpus(gpu, dtype, options):
    offloaded = Sized(weights_on(gpu.device, dtype), {}, offload=True, **options)
    oracle = Sized(weights_on("cpu", dtype), {}, **options)
    train_both(gpu, [offloaded, oracle], steps=3)
    assert_same_bits(offloaded, oracle)


@pytest.mark.filterwarnings("ignore:goptim steps")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("build", [lambda params, **options: Sized(params, {}, **options), goptim.Lamb])
def test_without_offload_the_function_runs_on_the_gpus_tensors(gpu, build, dtype):
    optimizers = [build(weights_on(device, dtype), rounding="nearest") for device in (gpu.device, "cpu")]
    with counting() as count:
        for optimizer in optimizers:
            for seed in range(2):
                queue_grads(gpu, params_of(optimizer), seed)
                optimizer.step()
    assert count.by_torch == count.rows > 0
    for got, wanted in zip(*map(params_of, optimizers), strict=True):
        assert_close(got, wanted)
