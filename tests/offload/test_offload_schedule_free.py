"""Schedule-free's train() and eval(), with the weights on a GPU and their state on the CPU."""

import pytest
import torch
from devices import assert_same_bits, train_both, twins, weights_on

from support import native


@pytest.mark.parametrize(("dtype", "rounding"), [(torch.float32, "nearest"), (torch.bfloat16, "compensated")], ids=str)
def test_both_forms_have_the_bits_of_the_cpus(gpu, dtype, rounding):
    optimizers = twins(gpu, "AdamWScheduleFree", lambda device: weights_on(device, dtype), lr=0.1, rounding=rounding)
    train_both(gpu, optimizers, steps=3)
    for mode in ("eval", "train"):
        for optimizer in optimizers:
            with native():
                getattr(optimizer, mode)()
        assert_same_bits(*optimizers)
