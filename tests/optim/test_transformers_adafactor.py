"""TransformersAdafactor, against the class of the transformers package."""

import inspect
import math

import pytest
import torch

import goptim
from support import (
    NARROW,
    Subclass,
    assert_close,
    assert_same,
    clones,
    counting,
    parameter,
    params_of,
    random_params,
    refused,
    require_module,
    set_grads,
    snapshot,
    through_disk,
    train,
)

SHAPES = [(), (7,), (40_000,), (1, 1), (33, 65), (700, 96), (2, 17_000), (1300, 2), (9, 5, 3, 3), (2, 130, 1)]
TRAINERS = {"lr": 0.05, "relative_step": False, "scale_parameter": False}
OPTIONS = [
    {},
    TRAINERS | {"weight_decay": 0.1},
    {"warmup_init": True, "eps": (1e-30, 500.0)},
    {"beta1": 0.8, "weight_decay": 0.3, "eps": (0.1, 1e-3), "clip_threshold": 0.4, "decay_rate": -0.3},
    {"lr": 0.02, "relative_step": False, "beta1": 0.0, "clip_threshold": math.inf},
]


@pytest.fixture(scope="module")
def optimization():
    return require_module("transformers.optimization")


@pytest.fixture
def pair(optimization):
    def build(params, **options):
        """The reference steps in float64, since its own sums lose digits in float32."""
        wide = [parameter(param.detach().double().contiguous().clone()) for param in params]
        return goptim.TransformersAdafactor(params, **options), optimization.Adafactor(wide, **options)

    return build


def step_both(ours, theirs, seed):
    set_grads(params_of(ours), seed)
    for param, twin in zip(params_of(ours), params_of(theirs), strict=True):
        twin.grad = param.grad.to(twin.dtype, copy=True)
    ours.step()
    theirs.step()


def assert_follows(ours, theirs):
    for (weight, state), (want, want_state) in zip(snapshot(ours), snapshot(theirs), strict=True):
        assert_close(weight, want)
        assert state.keys() == want_state.keys()
        assert type(state["step"]) is int
        assert state.pop("step") == want_state["step"]
        for key, value in state.items():
            assert_close(value, want_state[key])


def test_it_has_the_references_arguments_and_defaults(optimization):
    ours, theirs = goptim.TransformersAdafactor, optimization.Adafactor
    wanted = [(one.name, one.default) for one in inspect.signature(theirs).parameters.values()]
    assert [(one.name, one.default) for one in inspect.signature(ours).parameters.values()][: len(wanted)] == wanted
    assert ours(random_params()).defaults == theirs(random_params()).defaults


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_it_follows_the_reference(options, dtype, pair, kernel):
    ours, theirs = pair(random_params(dtype, shapes=SHAPES), **options)
    for seed in range(3):
        step_both(ours, theirs, seed)
    assert_follows(ours, theirs)


@pytest.mark.parametrize("warmup_init", [False, True])
def test_late_steps_take_the_falling_rate(warmup_init, pair, kernel):
    ours, theirs = pair(random_params(torch.float64), warmup_init=warmup_init)
    step_both(ours, theirs, 0)
    for state in (*ours.state.values(), *theirs.state.values()):
        state["step"] = 40_000
    step_both(ours, theirs, 1)
    assert_follows(ours, theirs)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_a_narrow_weight_has_float32_state(dtype, pair, kernel):
    ours, theirs = pair(random_params(dtype), beta1=0.5)
    step_both(ours, theirs, 0)
    assert_follows(ours, theirs)
    tensors = [value for state in ours.state.values() for key, value in state.items() if key != "step"]
    assert {tensor.dtype for tensor in tensors} == {torch.float32}


@pytest.mark.parametrize("options", [{}, TRAINERS | {"beta1": 0.9}], ids=str)
def test_checkpoints_swap_both_ways(options, optimization, kernel):
    params = random_params()
    ours, theirs = goptim.TransformersAdafactor(params, **options), optimization.Adafactor(clones(params), **options)
    for seed in range(3):
        step_both(ours, theirs, seed)
        saved = [through_disk(optimizer.state_dict()) for optimizer in (ours, theirs)]
        ours.load_state_dict(saved[1])
        theirs.load_state_dict(saved[0])
    assert_follows(ours, theirs)


def test_the_references_schedule_reports_the_same_rates(pair, optimization, kernel):
    optimizers = pair(random_params(shapes=[(6, 5)]), warmup_init=True)
    schedules = [optimization.AdafactorSchedule(optimizer) for optimizer in optimizers]
    for seed in range(3):
        step_both(*optimizers, seed)
        for schedule in schedules:
            schedule.step()
        (got,), (want,) = (schedule.get_last_lr() for schedule in schedules)
        assert float(got) == pytest.approx(float(want), rel=1e-5)
    assert_follows(*optimizers)


def test_zero_gradients_move_nothing_and_a_nan_spoils_what_it_does_there(optimization, kernel):
    params = [parameter(torch.ones(40, 40), torch.eye(40) * (torch.arange(40) < 9)), parameter(torch.ones(3, 3), 0)]
    params += [parameter(torch.ones(5), torch.tensor([math.nan, 1, 1, 1, 1])), parameter(torch.ones(4), 0)]
    ours, theirs = goptim.TransformersAdafactor(params), optimization.Adafactor(clones(params))
    for _ in range(3):  # the later ones meet an RMS that is NaN
        ours.step()
        theirs.step()
    torch.testing.assert_close(params, params_of(theirs), equal_nan=True)
    assert (params[0][9:] == 1).all()
    assert params[2].isnan().all()


@pytest.mark.parametrize("mode", [(torch.float32, "auto"), (torch.bfloat16, "auto"), (torch.float16, "compensated")])
def test_threads_layouts_and_stepping_in_backward_change_no_bit(mode, set_threads, kernel):
    def run(threads, arrange, in_backward=False):
        set_threads(threads)
        torch.manual_seed(0)
        params = [parameter(arrange(torch.randn(shape).to(mode[0]))) for shape in [(700, 301), (90, 20, 3), (70_001,)]]
        optimizer = goptim.TransformersAdafactor(params, beta1=0.9, rounding=mode[1], state_dtype=torch.bfloat16)
        if in_backward:
            goptim.step_in_backward(optimizer)
        for _ in range(2):
            torch.autograd.backward(params, [torch.randn(param.shape).to(param.dtype) for param in params])
            optimizer.step()
            optimizer.zero_grad()
        return snapshot(optimizer)

    def reversed_in_memory(tensor):
        order = list(range(tensor.dim()))[::-1]
        return tensor.permute(order).contiguous().permute(order)

    want = run(1, torch.clone)
    assert_same(run(3, reversed_in_memory), want)
    assert_same(run(2, torch.clone, in_backward=True), want)


def test_clipping_and_the_loss_scale(pair, kernel):
    params = random_params()
    _, theirs = pair(params, eps=(0.01, 1e-3))
    ours = goptim.TransformersAdafactor(params, eps=(0.01, 1e-3), max_grad_norm=0.5)
    for seed in range(2):
        set_grads(params, seed, 8)
        for param, twin in zip(params, params_of(theirs), strict=True):
            twin.grad = param.grad.double() / 8
        torch.nn.utils.clip_grad_norm_(params_of(theirs), 0.5)
        ours.step(div_scale=8)
        theirs.step()
    assert_follows(ours, theirs)


@pytest.mark.filterwarnings("ignore:goptim steps")
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_torchs_path_follows_the_reference(options, pair):
    ours, theirs = pair([parameter(param.detach().as_subclass(Subclass)) for param in random_params()], **options)
    with counting() as count:
        for seed in range(2):
            step_both(ours, theirs, seed)
    assert (count.rows, count.by_torch) == (0, 8)
    assert_follows(ours, theirs)


@pytest.mark.parametrize("options", [{"lr": 0.1}, {"relative_step": False, "warmup_init": True}], ids=str)
def test_it_refuses_the_arguments_that_the_reference_does(options, optimization):
    for optimizer_class in (goptim.TransformersAdafactor, optimization.Adafactor):
        with pytest.raises(ValueError, match="relative_step=True"):
            optimizer_class(random_params(), **options)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"relative_step": False}, TypeError, "lr must be a number"),
        ({"clip_threshold": 0}, ValueError, "clip_threshold is 0"),
        ({"decay_rate": 0.8}, ValueError, "decay_rate is 0.8"),
        ({"beta1": 0.9}, RuntimeError, "no 'exp_avg'"),
    ],
)
def test_a_bad_group_changes_nothing(change, error, words):
    optimizer = goptim.TransformersAdafactor(random_params())
    train(optimizer, 1)
    optimizer.param_groups[0].update(change)
    with refused(optimizer, error, words):
        optimizer.step()


def test_what_it_cannot_step_changes_nothing():
    params = random_params()
    optimizer = goptim.TransformersAdafactor(params)
    train(optimizer, 1)
    optimizer.state[params[2]]["exp_avg_sq_row"] = torch.ones(33, 1)
    with refused(optimizer, RuntimeError, r"parameter 2: exp_avg_sq_row has shape \[33, 1\].*needs \[33\]"):
        optimizer.step()
    params[2].grad = params[2].grad.to_sparse()
    with refused(optimizer, RuntimeError, "does not support sparse gradients"):
        optimizer.step()
