"""`step_in_backward` beside clipping, threads and process groups."""

import contextlib
import math
import subprocess
import sys
import threading

import pytest
import torch

import goptim
from support import assert_same, clones, native, parameter, refused, snapshot
from workers import Workers

one_rank = Workers(env={"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"})


def stepping_early(count=1):
    params = [parameter(torch.zeros(3)) for _ in range(count)]
    optimizer = goptim.SGD(params, lr=0.1)
    return params, optimizer, goptim.step_in_backward(optimizer)


CLIPPERS = {
    "ours": lambda params, max_norm: goptim.clip_grad_norm_(iter(params), max_norm),
    "patched": lambda params, max_norm: torch.nn.utils.clip_grad_norm_(params, max_norm),
    "imported before the patch": torch.nn.utils.clip_grad_norm_,
    "in two halves": lambda params, max_norm: torch.nn.utils.clip_grads_with_norm_(
        params, max_norm, torch.nn.utils.get_total_norm([param.grad for param in params if param.grad is not None])
    ),
}


@pytest.mark.parametrize("clipper", CLIPPERS)
def test_clipping_after_the_step_raises(clipper):
    (weight,), _, handle = stepping_early()
    other, clip = parameter(torch.zeros(3), 1), CLIPPERS[clipper]
    with contextlib.nullcontext() if clipper == "ours" else goptim.patch():
        (1000 * weight.sum()).backward()
        for params in ([weight], [other, weight]):
            with pytest.raises(RuntimeError, match="clipping cannot work with step_in_backward"):
                clip(params, 1)
        clip([weight], math.inf)
        clip([other], 1)
        with handle.paused():
            (1000 * weight.sum()).backward()
        clip([weight], 1)
    assert weight.grad.norm().item() == pytest.approx(1)


def test_clipping_by_value_after_the_step_raises_under_patch():
    (weight,), _, _ = stepping_early()
    other = parameter(torch.zeros(3), 5)
    with goptim.patch():
        weight.sum().backward()
        with pytest.raises(RuntimeError, match="clipping cannot work with step_in_backward"):
            torch.nn.utils.clip_grad_value_([other, weight], 1)
        torch.nn.utils.clip_grad_value_(iter([other]), clip_value=2)
    assert other.grad.tolist() == [2] * 3


class Elsewhere(torch.autograd.Function):
    """A reentrant pass whose hooks run on another thread, as those of another GPU do."""

    @staticmethod
    def forward(ctx, value, weight):
        ctx.weight = weight[0]
        return value + ctx.weight.detach().square().sum()

    @staticmethod
    def backward(ctx, grad):
        thread = threading.Thread(target=lambda: ctx.weight.square().sum().backward(grad))
        thread.start()
        thread.join()
        return grad, None


@pytest.mark.filterwarnings("ignore:step_in_backward")
@pytest.mark.parametrize("calls_step", [True, False])
@pytest.mark.parametrize("nested", [(0,), (1,), (2,), (0, 2), (0, 1, 2)], ids=str)
def test_a_pass_on_several_threads_is_one_iteration(nested, calls_step):
    params = [parameter(torch.randn(5)) for _ in range(3)]
    hooked, plain = (goptim.AdamWScheduleFree(own, warmup_steps=3) for own in (params, clones(params)))
    goptim.step_in_backward(hooked)
    for optimizer in (hooked, plain):
        optimizer.train()
        for _ in range(5):
            loss = torch.zeros((), requires_grad=True)
            for index, param in enumerate(optimizer.param_groups[0]["params"]):
                loss = Elsewhere.apply(loss, [param]) if index in nested else loss + param.square().sum()
            loss.backward()
            if calls_step or optimizer is plain:
                optimizer.step()
                optimizer.zero_grad()
    assert hooked.param_groups[0]["k"] == 5
    assert_same(snapshot(hooked), snapshot(plain))


@one_rank
def test_where_a_process_group_exists_plain_weights_must_be_called_local(tmp_path):
    message = r"DistributedDataParallel \(DDP\).*local=True"
    (early,), optimizer, handle = stepping_early()
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/rendezvous", rank=0, world_size=1)
    try:
        with refused(optimizer, RuntimeError, message):
            early.sum().backward()
        handle.remove()
        with pytest.raises(RuntimeError, match=message):
            goptim.step_in_backward(optimizer)
        goptim.step_in_backward(optimizer, local=True)
        with native(rows=1):
            early.sum().backward()
    finally:
        torch.distributed.destroy_process_group()


def test_importing_goptim_changes_nothing_in_torch():
    program = """
import sys, torch

def hooks():
    modules = sys.modules["torch.nn.modules.module"], sys.modules["torch.optim.optimizer"]
    return {name: len(value) for module in modules for name, value in vars(module).items() if name.endswith("_hooks")}

before, classes = hooks(), torch.optim.Optimizer.__subclasses__()
import goptim
assert torch.optim.Optimizer.__subclasses__() == classes
from goptim import *
assert before and hooks() == before
"""
    subprocess.run([sys.executable, "-c", program], check=True)
