"""ZeRO-Offload on two gloo ranks with goptim in place of DeepSpeed's optimizer, and CPUAdam beside the real one."""

import functools
import inspect
import os
from unittest import mock

import pytest
import torch
from regression import HALFWAY, OPTIONS, STEPS, assert_trained_alike, batch, network, weights

import goptim
from support import (
    assert_close,
    assert_same,
    clones,
    native,
    parameter,
    params_of,
    require_module,
    require_tool,
    through_disk,
    train,
)
from workers import Workers

pytestmark = pytest.mark.integration
two_ranks = Workers(2, timeout=400)
stages = pytest.mark.parametrize("stage", [2, 3])


@pytest.fixture(autouse=True)
def deepspeed_and_its_compilers(quiet_cpu_stack):
    require_module("deepspeed")
    require_module("accelerate")
    require_tool("ninja")
    require_tool("c++")


def recipe(rule, stage, seed=0, offload=(), **settings):
    """The arguments of `deepspeed.initialize`."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo alone
    model = network(seed=seed)
    groups = [dict(params=model[0].parameters()), dict(params=model[2].parameters(), weight_decay=0.0)]
    config = {
        "train_micro_batch_size_per_gpu": 16,
        "zero_optimization": {
            "stage": stage,
            "offload_optimizer": {"device": "cpu", "pin_memory": False, **dict(offload)},
            "reduce_bucket_size": 100_000,
            "allgather_bucket_size": 100_000,
        },
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 1.0,
    }
    return dict(model=model, optimizer=rule(groups, **OPTIONS), config=config | settings)


def engine_of(*arguments, **settings):
    import deepspeed

    return deepspeed.initialize(**recipe(*arguments, **settings))[0]


def fit(engine, steps=range(STEPS)):
    """Returns the weights."""
    import deepspeed

    for step in steps:
        inputs = batch(step).to(next(engine.parameters()).dtype)
        engine.backward((engine(inputs) - inputs[:, :1]).square().mean())
        engine.step()
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        return weights(engine)


@stages
@pytest.mark.parametrize("rule", [goptim.AdamW, goptim.CPUAdam])
@two_ranks
def test_offload_follows_torch(stage, rule):
    want = fit(engine_of(torch.optim.AdamW, stage))
    engine = engine_of(rule, stage)
    with native(rows=2 * STEPS):
        assert_trained_alike(fit(engine), want)
    assert (want - weights(network())).abs().mean() > OPTIONS["lr"]


@stages
@pytest.mark.parametrize("bf16", [False, True], ids=["float32", "bfloat16"])
@two_ranks
def test_offload_resumes_exactly(stage, bf16, tmp_path):
    first, resumed = (engine_of(goptim.AdamW, stage, seed, bf16={"enabled": bf16}) for seed in range(2))
    with native():
        fit(first, range(HALFWAY))
        first.save_checkpoint(tmp_path)
        resumed.load_checkpoint(tmp_path)
        assert_same(fit(resumed, range(HALFWAY, STEPS)), fit(first, range(HALFWAY, STEPS)))


@stages
@two_ranks
def test_offload_resumes_a_run_of_deepspeeds_optimizer(stage, tmp_path):
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    first, resumed = engine_of(DeepSpeedCPUAdam, stage), engine_of(goptim.CPUAdam, stage, seed=1)
    fit(first, range(HALFWAY))
    first.save_checkpoint(tmp_path)
    resumed.load_checkpoint(tmp_path)
    with native():
        assert_trained_alike(fit(resumed, range(HALFWAY, STEPS)), fit(first, range(HALFWAY, STEPS)))


@pytest.mark.parametrize("stage", [1, 2, 3])
@two_ranks
def test_max_grad_norm_is_refused(stage):
    engine = engine_of(functools.partial(goptim.AdamW, max_grad_norm=0.1), stage)
    with pytest.raises(ValueError, match="max_grad_norm cannot work with DeepSpeed.*gradient_clipping"):
        fit(engine)
    assert_same(fit(engine, steps=()), weights(network()))
    assert not engine.basic_optimizer.state


@stages
@two_ranks
def test_a_resume_finds_8_bit_moments_though_the_engine_drops_the_note(stage, tmp_path):
    first = engine_of(functools.partial(goptim.AdamW, state_dtype=torch.int8), stage)
    resumed = engine_of(goptim.AdamW, stage, seed=1)
    with native():
        fit(first, range(HALFWAY))
        first.save_checkpoint(tmp_path)
        resumed.load_checkpoint(tmp_path)
        assert_same(fit(resumed, range(HALFWAY, STEPS)), fit(first, range(HALFWAY, STEPS)))


@two_ranks
def test_a_restored_max_grad_norm_is_left_out():
    def resumed(groups, **options):
        optimizer = goptim.AdamW(groups, **options)
        optimizer.load_state_dict(goptim.AdamW(optimizer.param_groups, max_grad_norm=0.01).state_dict())
        return optimizer

    with pytest.warns(UserWarning, match="max_grad_norm=0.01 .*DeepSpeed"), native():
        assert_same(fit(engine_of(resumed, 2)), fit(engine_of(goptim.AdamW, 2)))


@pytest.mark.parametrize("wrapped", ["before", "after"])
@pytest.mark.parametrize("stage", [0, 2])
@two_ranks
def test_step_in_backward_is_refused(stage, wrapped):
    import deepspeed

    arguments = recipe(goptim.AdamW, stage, zero_optimization=dict(stage=stage, reduce_bucket_size=100_000))
    if wrapped == "after":
        goptim.step_in_backward(arguments["optimizer"], local=True)
    engine = deepspeed.initialize(**arguments)[0]
    with pytest.raises(RuntimeError, match=r"step_in_backward cannot work with .*DeepSpeed"):
        goptim.step_in_backward(arguments["optimizer"]) if wrapped == "before" else fit(engine)
    assert_same(weights(engine), weights(network()))


@pytest.mark.parametrize(
    ("stage", "settings", "message"),
    [
        (2, dict(zero_force_ds_cpu_optimizer=True), "zero_force_ds_cpu_optimizer"),
        (2, dict(zero_allow_untested_optimizer=False), "zero_allow_untested_optimizer"),
        (2, dict(bf16=dict(enabled=True, bf16_master_weights_and_grads=True)), "Master weights .* DeepSpeedCPUAdam"),
        (3, dict(bf16=dict(enabled=True, bf16_master_weights_and_grads=True)), "Master weights .* DeepSpeedCPUAdam"),
        (3, dict(offload=dict(ratio=0.5)), "Only Supports DeepSpeedCPUAdam"),
    ],
    ids=["forced", "untested", "bf16 masters, stage 2", "bf16 masters, stage 3", "partial offload"],
)
@two_ranks
def test_deepspeed_insists_on_its_own_class(stage, settings, message):
    with pytest.raises(Exception, match=message):
        engine_of(goptim.CPUAdam, stage, **settings)


@pytest.mark.parametrize(("flag", "stepper"), [(True, "AdamW"), (False, "DeepSpeedCPUAdam")], ids=["flag", "no flag"])
@two_ranks
def test_accelerate_swaps_the_optimizer_unless_told_not_to(flag, stepper):
    import accelerate

    model, optimizer, config = recipe(goptim.AdamW, 2).values()
    if not flag:
        del config["zero_force_ds_cpu_optimizer"]
    with mock.patch.dict(os.environ):  # Accelerate keeps its settings there
        accelerator = accelerate.Accelerator(deepspeed_plugin=accelerate.DeepSpeedPlugin(hf_ds_config=config))
        engine, _ = accelerator.prepare(model, optimizer)
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert type(engine.basic_optimizer).__name__ == stepper
    with native(rows=2 if flag else 0):
        fit(engine, range(1))


def real_and_ours(dtype=torch.float32, **options):
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    params = [parameter(torch.randn(shape).to(dtype)) for shape in [(1001,), (7, 9), (1,)]]
    return DeepSpeedCPUAdam(params, **options), goptim.CPUAdam(clones(params), **options)


def assert_follows(ours, real):
    for got, want in zip(params_of(ours), params_of(real), strict=True):
        assert_close(got, want)
        assert ours.state[got].keys() == real.state[want].keys()
        assert ours.state[got]["step"] == real.state[want]["step"]
        for key in ("exp_avg", "exp_avg_sq"):
            assert ours.state[got][key].dtype == real.state[want][key].dtype
            assert_close(ours.state[got][key], real.state[want][key])


def test_cpu_adam_has_the_real_signature():
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    real, ours = (inspect.signature(rule).parameters.values() for rule in (DeepSpeedCPUAdam, goptim.CPUAdam))
    assert [(p.name, p.default) for p in ours if p.kind != p.VAR_KEYWORD] == [(p.name, p.default) for p in real]


@pytest.mark.parametrize("adamw_mode", [True, False])
@pytest.mark.parametrize("bias_correction", [True, False])
def test_cpu_adam_follows_the_real_one(adamw_mode, bias_correction):
    real, ours = real_and_ours(adamw_mode=adamw_mode, bias_correction=bias_correction, **OPTIONS)
    train(real, STEPS)
    with native(rows=3 * STEPS):
        train(ours, STEPS)
    assert_follows(ours, real)


@pytest.mark.parametrize("fp32_optimizer_states", [True, False])
def test_cpu_adam_matches_a_real_bfloat16_step(fp32_optimizer_states, kernel):
    real, ours = real_and_ours(torch.bfloat16, fp32_optimizer_states=fp32_optimizer_states, **OPTIONS)
    train(real, 1)
    train(ours, 1)
    assert_follows(ours, real)


@pytest.mark.parametrize("adamw_mode", [True, False])
@pytest.mark.parametrize("bias_correction", [True, False])
def test_cpu_adam_loads_a_real_checkpoint(adamw_mode, bias_correction, kernel):
    real, _ = real_and_ours(adamw_mode=adamw_mode, bias_correction=bias_correction, **OPTIONS)
    train(real, HALFWAY)
    ours = goptim.CPUAdam(clones(params_of(real)), adamw_mode=adamw_mode)  # the one option that is not saved
    ours.load_state_dict(through_disk(real.state_dict()))
    train(real, HALFWAY, first=HALFWAY)
    train(ours, HALFWAY, first=HALFWAY)
    assert_follows(ours, real)


def test_the_real_one_loads_our_checkpoint(kernel):
    real, ours = real_and_ours(**OPTIONS)
    train(ours, HALFWAY)
    for weight, trained in zip(params_of(real), params_of(ours), strict=True):
        weight.data.copy_(trained)
    real.load_state_dict(through_disk(ours.state_dict()))
    train(real, HALFWAY, first=HALFWAY)
    train(ours, HALFWAY, first=HALFWAY)
    assert_follows(ours, real)


@stages
@two_ranks
def test_int8_is_warned_of_the_universal_checkpoint(stage):
    with pytest.warns(UserWarning, match="universal checkpoint.*state_dtype=torch.int8"), native():
        fit(engine_of(functools.partial(goptim.AdamW, state_dtype=torch.int8), stage), range(1))
