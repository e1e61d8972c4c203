"""The steps that `patch` leaves to torch, because no kernel takes them or torch is quicker."""

from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from twinned import MATRICES, twins

import goptim
from goptim._patch import guests, tally
from support import Subclass, assert_follows, assert_same, counting, native, parameter, random_params, snapshot, train

pytestmark = pytest.mark.filterwarnings("error::UserWarning:goptim")


class OwnInitGroup(torch.optim.Adam):
    def _init_group(self, group, params, grads, *lists):
        has_complex = super()._init_group(group, params, grads, *lists)
        grads[:] = [grad.sign() for grad in grads]
        return has_complex


def with_a_subclass_last(params):
    return torch.optim.AdamW([*params, torch.ones(3).as_subclass(Subclass).requires_grad_()])


TORCHS_STEPS = {
    "its own _init_group": OwnInitGroup,
    "a subclass that goptim does not know": with_a_subclass_last,
    "differentiable": lambda params: torch.optim.Adam([p.detach() for p in params], differentiable=True),
}


@pytest.mark.parametrize("reason", TORCHS_STEPS)
def test_what_no_kernel_takes_is_torchs_own_step(reason):
    patched, plain = twins(TORCHS_STEPS[reason])
    tally.counts.clear()
    with goptim.patch(), native(rows=0):
        train(patched, 2)
        routes = goptim.explain(patched)
    train(plain, 2)
    assert_same(snapshot(patched), snapshot(plain))
    assert len(routes) == len(patched.param_groups[0]["params"])
    assert all(route.backend == "torch" and reason in route.reason for route in routes)
    assert [(reason in entry.reason, count) for entry, count in tally.counts.items()] == [(True, 2)]


def test_a_value_that_goptim_refuses_is_torchs_to_judge():
    patched, plain = twins(torch.optim.AdamW)

    def fit(optimizer):
        for number, eps in enumerate([1e-8, 1e-8, -1e-12, -1e-12, 1e-8]):
            optimizer.param_groups[0]["eps"] = eps
            train(optimizer, 1, number)

    tally.counts.clear()
    with goptim.patch(), native(rows=3 * len(MATRICES)):
        fit(patched)
    fit(plain)
    assert_follows(patched, plain)
    assert [(bool(entry.kernel), count) for entry, count in tally.counts.items()] == [(True, 3), (False, 2)]


def test_torchs_errors_are_unchanged():
    param = parameter(torch.ones(3), torch.ones(3).to_sparse())
    with goptim.patch(), pytest.raises(RuntimeError, match="^Adam does not support sparse gradients"):
        torch.optim.Adam([param]).step()


def test_other_devices_are_left_to_torch():
    optimizer = torch.optim.AdamW(random_params(device="meta"))
    with goptim.patch(), native(rows=0):
        train(optimizer, 1)
        assert "is on meta" in goptim.explain(optimizer)[0].reason
    assert len(optimizer.state) == 4


def test_a_traced_step_is_in_the_graph():
    def step(weight, grad):
        weight.grad = grad
        torch.optim.Adam([weight], lr=0.1).step()
        return weight

    with goptim.patch(), native(rows=0):
        graph = make_fx(step, _error_on_data_dependent_ops=False)(torch.ones(3), torch.ones(3))
    torch.testing.assert_close(graph(torch.zeros(3), torch.ones(3)), torch.full((3,), -0.1))


def test_a_frozen_first_weight_does_not_slow_the_way_to_torchs_step():
    params = random_params(device="meta")
    params[0].requires_grad_(False)
    with goptim.patch(), mock.patch.object(guests, "groups") as stood_in:
        torch.optim.AdamW(params).step()
    assert not stood_in.called


@pytest.mark.parametrize(
    ("name", "grad", "on_kernels"),
    [
        ("Muon", torch.ones(8, 8), False),
        ("Muon", torch.ones(64, 64), True),
        ("SGD", torch.ones(8, 8).to_sparse(1), False),
        ("SGD", torch.ones(8, 8), True),
    ],
)
def test_a_step_that_torch_makes_sooner_is_torchs(kernels_however_small, name, grad, on_kernels):
    kernels_however_small.undo()
    optimizer = getattr(torch.optim, name)([parameter(torch.ones(grad.shape), grad)])
    with goptim.patch(), counting() as count:
        optimizer.step()
        assert ("quicker" not in goptim.explain(optimizer)[0].reason) == on_kernels
    assert (count.rows > 0) == on_kernels


@pytest.mark.parametrize(("tensors", "settles"), [(2, True), (9, False)])
def test_a_long_run_of_sgd_on_few_tensors_goes_back_to_torch(kernels_however_small, tensors, settles):
    kernels_however_small.undo()
    patched, plain = (torch.optim.SGD([parameter(torch.ones(3), 1) for _ in range(tensors)], 2**-10) for _ in range(2))
    with goptim.patch(), native(rows=tensors * (256 if settles else 300)):
        for _ in range(300):
            patched.step()
    for _ in range(300):
        plain.step()
    assert_same(snapshot(patched), snapshot(plain))


def test_steps_that_are_quicker_alone_stay_torchs_and_are_all_counted(kernels_however_small):
    kernels_however_small.undo()
    patched, plain = (torch.optim.SGD([parameter(torch.ones(512, 1024)[:, ::2])], momentum=0.5) for _ in range(2))
    tally.counts.clear()
    with goptim.patch():
        with native(rows=0):
            train(patched, 40)
        assert [("gaps" in entry.reason, count) for entry, count in tally.counts.items()] == [(True, 40)]
        got = snapshot(patched)
        with goptim.patch(rounding="stochastic"), native(rows=1):
            patched.step()
    train(plain, 40)
    assert_same(got, snapshot(plain))
