"""What GradScaler hands to the step of a `fused=True` optimizer."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime.tensors import local
from .._runtime.torch_private import foreach


class Scaler(NamedTuple):
    """Left on the device, where torch's fused kernels read it without making the host wait."""

    grad_scale: Tensor | None
    found_inf: Tensor


def unscale(params: Iterable[Tensor], grad_scale: float | Tensor | None) -> None:
    """Leaves the gradients unscaled, as torch's fused kernel does."""
    if grad_scale is None:
        return
    loss_scale = float(grad_scale)
    dense = []
    with torch.no_grad():
        for param in dict.fromkeys(params):
            if param.grad is None:
                continue
            if param.grad.is_sparse or 0 in param.grad.stride():
                param.grad = param.grad / loss_scale
            else:
                dense.append(local(param.grad))
        if dense:
            foreach.div_(dense, loss_scale)
