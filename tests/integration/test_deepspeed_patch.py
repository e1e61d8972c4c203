"""Under `patch`, DeepSpeed's CPU ops are goptim's: beside the compiled ones, and with no compiler."""

import os
import shutil
import sys
from unittest import mock

import pytest
import torch
from regression import HALFWAY, STEPS, assert_trained_alike, batch, network, weights
from test_deepspeed import deepspeed_and_its_compilers, fit  # noqa: F401 (a fixture)

import goptim
from goptim._patch import deepspeed_ops
from support import assert_close, assert_same, clones, counting, native, parameter, params_of, set_grads, snapshot
from workers import Workers

pytestmark = pytest.mark.integration
SHAPES = [(3,), (1000,), (37, 301)]
one_process = Workers(timeout=900)
no_compiler = Workers(2, env={"PATH": "/nowhere"}, timeout=400)


def optimizer_class(name):
    from deepspeed.ops import adagrad, adam, lion

    return dict(Adam=adam.DeepSpeedCPUAdam, Adagrad=adagrad.DeepSpeedCPUAdagrad, Lion=lion.DeepSpeedCPULion)[name]


def pair(name, dtype=torch.float32, shapes=SHAPES, **options):
    """DeepSpeed's class on our op, and on its own."""
    params = [parameter(torch.randn(shape).to(dtype)) for shape in shapes]
    with goptim.patch():
        ours = optimizer_class(name)(clones(params), lr=0.01, **options)
    theirs = optimizer_class(name)(params, lr=0.01, **options)
    assert isinstance(getattr(ours, f"ds_opt_{name.lower()}"), deepspeed_ops.Op)
    assert not isinstance(getattr(theirs, f"ds_opt_{name.lower()}"), deepspeed_ops.Op)
    return ours, theirs


def step_both(ours, theirs, step, seeds=range(3)):
    for seed in seeds:
        set_grads(params_of(ours), seed)
        set_grads(params_of(theirs), seed)
        with native(rows=len(params_of(ours))):
            step(ours)
        with counting() as count:
            step(theirs)
        assert count.rows == 0
        assert_alike(ours, theirs)


def assert_alike(ours, theirs):
    """Then starts both from the same values, or a last-place difference would add up."""
    pairs = list(zip(params_of(ours), params_of(theirs), strict=True))
    for got, want in zip(ours.state.values(), theirs.state.values(), strict=True):
        assert got.keys() == want.keys() and got["step"] == want["step"]
        pairs += [(got[key], want[key]) for key in got if key != "step"]
    for got, want in pairs:
        assert got.dtype == want.dtype
        assert_close(got, want)
        got.detach().copy_(want)


@one_process
def test_each_op_follows_the_compiled_one():
    adam_modes = [{}, {"adamw_mode": False}, {"bias_correction": False}]
    for name, modes in dict(Adam=adam_modes, Adagrad=[{}], Lion=[{}]).items():
        for mode in modes:
            for dtype in (torch.float32, torch.bfloat16, torch.float16):
                step_both(*pair(name, dtype, weight_decay=0.1, **mode), lambda optimizer: optimizer.step())
    step_both(*pair("Adam", torch.bfloat16, fp32_optimizer_states=False), lambda optimizer: optimizer.step())


@one_process
def test_lion_moves_on_a_zero_update_as_the_compiled_op_does():
    ours, theirs = pair("Lion")
    start = snapshot(ours)[1][0]
    for optimizer in (ours, theirs):
        for param in params_of(optimizer):
            param.grad = torch.zeros_like(param)
        optimizer.step()
    assert_close(params_of(ours)[1], start - 0.01)
    assert_alike(ours, theirs)
    for optimizer in (ours, theirs):
        for param in params_of(optimizer):
            param.grad.neg_()
            optimizer.state[param]["exp_avg"].neg_()
        optimizer.step()
    assert_close(params_of(ours)[1], start)
    assert_alike(ours, theirs)


@one_process
def test_the_scaled_step_and_the_bfloat16_copy():
    for mode in (True, False):
        ours, theirs = pair("Adam", weight_decay=0.1, adamw_mode=mode)
        step_both(ours, theirs, lambda optimizer: optimizer.step(grad_scale=0.25))
        copies = {param: torch.full((param.numel(),), torch.nan, dtype=torch.bfloat16) for param in params_of(ours)}
        pieces = (333, lambda param, start, count, copies=copies: copies[param][start : start + count], lambda *_: None)
        set_grads(params_of(ours), 9)
        set_grads(params_of(theirs), 9)
        with native():
            ours.step(grad_scale=0.5, bf16_copy=pieces)
        theirs.step(grad_scale=0.5)  # the compiled op has no copy on AVX2
        assert_same(list(copies.values()), [param.detach().bfloat16().view(-1) for param in copies])
        assert_alike(ours, theirs)


@one_process
def test_a_subgroup_steps_here_and_rolls_back_in_the_compiled_op():
    ours, theirs = pair("Adam", shapes=[(500,)], weight_decay=0.1)
    step_both(ours, theirs, lambda optimizer: optimizer.step_subgroup(7))
    assert ours.ds_opt_adam._real is None
    stepped = snapshot(ours)[0][0]
    with goptim.patch():
        ours.rollback_subgroup(7)
        assert isinstance(optimizer_class("Adam")(params_of(ours)).ds_opt_adam, deepspeed_ops.Op)
    theirs.rollback_subgroup(7)
    assert not torch.equal(params_of(ours)[0], stepped)
    assert_alike(ours, theirs)


@one_process
def test_a_deepspeed_without_the_table_of_ops_is_named():
    from deepspeed.ops.op_builder import CPUAdamBuilder

    with mock.patch.object(CPUAdamBuilder, "_loaded_ops", None), pytest.warns(UserWarning, match="_loaded_ops"):
        goptim.patch().remove()


def engine_from_json(kind, stage, seed=0, bf16=False):
    import deepspeed

    model = network(seed=seed)
    config = {
        "train_micro_batch_size_per_gpu": 16,
        "optimizer": {"type": kind, "params": {"lr": 0.01, "weight_decay": 0.1}},
        "zero_optimization": {"stage": stage, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": 100_000},
        "bf16": {"enabled": bf16},
        "gradient_clipping": 1.0,
    }
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]


def trained_by_torch():
    """On the batches of both ranks."""
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
    gathered = [None, None]
    for step in range(STEPS):
        torch.distributed.all_gather_object(gathered, batch(step))
        inputs = torch.cat(gathered)
        optimizer.zero_grad()
        (model(inputs) - inputs[:, :1]).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return weights(model)


@pytest.mark.parametrize("stage", [2, 3])
@no_compiler
def test_an_unchanged_config_trains_and_resumes_with_no_compiler(stage, tmp_path):
    assert not shutil.which("c++") and not shutil.which("ninja")
    os.environ["TORCH_EXTENSIONS_DIR"] = str(tmp_path / "extensions")
    want = trained_by_torch()
    imported_before = "deepspeed" in sys.modules
    with goptim.patch():
        assert ("deepspeed" in sys.modules) == imported_before
        for kind, bf16 in [("AdamW", False), ("Adam", True), ("Lion", False), ("Adagrad", False)]:
            first, resumed = (engine_from_json(kind, stage, seed, bf16) for seed in range(2))
            assert type(first.basic_optimizer).__name__.startswith("DeepSpeedCPU")
            with native():
                fit(first, range(HALFWAY))
                first.save_checkpoint(tmp_path / kind)
                resumed.load_checkpoint(tmp_path / kind)
                got = fit(first, range(HALFWAY, STEPS))
                assert_same(fit(resumed, range(HALFWAY, STEPS)), got)
            if kind == "AdamW":
                assert_trained_alike(got, want)
    assert not (tmp_path / "extensions").exists()
