import json
import os
import re
import subprocess
import sys

import pytest
import torch

import goptim
from goptim.__main__ import main
from goptim._bench import command as _bench
from goptim._bench import contestants, memory, race, shapes, timing
from goptim._bench.case import Bar, Case, Effort
from goptim._bench.cases import CASES, DEFAULT_CASES, scaling, sweep
from goptim._bench.results import Result
from goptim._bench.workload import IdleWorkload, Workload
from goptim._cli import check as _check
from goptim._cli.optimizers import OPTIMIZERS
from goptim._optim.explain import Route
from goptim._runtime import library as _library
from goptim._runtime import metal as _metal
from support import counting, require_module
from workers import Workers

TINY = ("--shrink", "2000", "--rounds", "2")
QUICK_RACES = [
    name
    for name, case in CASES.items()
    if case.contestants and case.device == "cpu" and not (case.isa or case.own_process or case.requires)
]


def command(*arguments, **environment):
    line = [sys.executable, "-m", "goptim", *arguments]
    return subprocess.run(line, capture_output=True, text=True, env=os.environ | environment, timeout=900)


@pytest.fixture
def no_slow_peers(monkeypatch):
    """DeepSpeed and torchao compile on first use."""
    monkeypatch.setattr(contestants, "_deepspeed_class", lambda: RuntimeError("it failed to build\nand a long log"))
    # Whole packages, since one whose import fails halfway stays broken for later tests.
    for module in ("torchao", "torchao.optim", "bitsandbytes", "bitsandbytes.optim"):
        monkeypatch.setitem(sys.modules, module, None)


@pytest.fixture
def bench(capfd, no_slow_peers, set_threads):
    def run(*arguments):
        assert main(["bench", *arguments, "--json"]) == 0
        return json.loads(capfd.readouterr().out)["cases"]

    return run


def test_info_shows_the_instruction_set(capsys):
    assert main(["info"]) == 0
    lines = dict(line.split() for line in capsys.readouterr().out.splitlines())
    assert (lines["version"], lines["isa"]) == (goptim.__version__, goptim.info().isa)


def test_only_its_own_command_loads_the_benchmark():
    result = command("info", PYTHONPROFILEIMPORTTIME="1")
    assert (result.returncode, "goptim._cli.main" in result.stderr) == (0, True)
    assert "goptim._bench" not in result.stderr


def test_a_bad_isa_is_one_line():
    result = command("check", GOPTIM_ISA="mmx")
    assert (result.returncode, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert line.startswith('error: GOPTIM_ISA is "mmx"')


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required: command"),
        (["bench", "gpt3"], "there is no case 'gpt3'"),
        (["bench", "--rounds", "0"], "not a positive integer"),
        (["bench", "--threads", "two"], "not a positive integer"),
    ],
)
def test_bad_arguments_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_check_passes_on_every_instruction_set():
    result = command("check")
    assert result.returncode == 0, result.stdout + result.stderr
    verdicts = dict(line.split()[:2] for line in result.stdout.splitlines())
    assert {goptim.info().isa, "portable"} <= verdicts.keys()
    assert set(verdicts.values()) == {"ok,"}


@pytest.fixture
def only_adamw(monkeypatch):
    monkeypatch.setattr(_library, "isas", lambda: [goptim.info().isa])
    monkeypatch.setattr(_check, "accelerator", lambda: None)
    monkeypatch.setattr(_check.steps, "OPTIMIZERS", {"AdamW": goptim.AdamW})
    monkeypatch.setattr(goptim.AdamW._family, "examples", ({},))


def test_check_shows_its_progress_on_stderr(only_adamw, capsys):
    assert main(["check"]) == 0
    out, err = capsys.readouterr()
    (total,) = re.match(r"\w+ +ok, (\d+) checks\n", out).groups()
    assert f" 20 of {total}" in err


def test_check_and_bench_cover_every_optimizer():
    names = [name for name, _ in _check.steps.checks("cpu", goptim.info().isa)]
    assert len(set(names)) == len(names)
    assert {name.partition("(")[0] for name in names} >= OPTIMIZERS.keys()
    titles = " ".join(case.title for case in CASES.values())
    assert set(re.findall(r"\w+", titles)) >= OPTIMIZERS.keys() - {"AdamW"}


def test_check_fails_when_an_instruction_set_differs_within_rounding(only_adamw, monkeypatch):
    isa, step = goptim.info().isa, _library.step
    known = _check.verify_device("cpu", isa, {}).passed
    monkeypatch.setattr(_library, "step", lambda sections, scale=1, seed=0, *rest: step(sections, scale, 1, *rest))
    failures = _check.verify_device("cpu", isa, known).failures
    assert failures
    assert all(failure.endswith(f"its bits differ from those on {isa}") for failure in failures)


def test_check_fails_when_a_kernel_departs_from_the_torch_operator_form(only_adamw, monkeypatch, capsys):
    values = goptim.AdamW._family.values
    monkeypatch.setattr(goptim.AdamW._family, "values", lambda group: values(group) | {"eps": 0.11})
    assert main(["check"]) == 1
    assert "weight after step 1" in capsys.readouterr().out


def rounding_to_nearest(step, rounding):
    def faulty(sections, *rest, **options):
        return step([s._replace(rounding=0) if s.rounding == rounding else s for s in sections], *rest, **options)

    return faulty


def forgetting_residuals(step):
    def faulty(sections, *rest, **options):
        norm = step(sections, *rest, **options)
        for row in sections[0].rows:
            if "compensation" in (row[3] or ()):
                row[3]["compensation"].zero_()
        return norm

    return faulty


def scaling_too_much(step):
    return lambda sections, scale=1, *rest: step(sections, scale * 1.001, *rest)


def overstating_the_norm(step):
    def faulty(*arguments, **options):
        norm = step(*arguments, **options)
        return norm and norm._replace(value=norm.value * 1.00005)

    return faulty


@pytest.mark.parametrize(
    ("call", "fault", "symptom"),
    [
        ("step", scaling_too_much, "nearest: weight"),
        ("step", lambda step: rounding_to_nearest(step, 1), "rounded with a bias"),
        ("step", forgetting_residuals, "compensated: weight after step 2"),
        ("step", overstating_the_norm, "grad_norm"),
        ("fill", lambda fill: lambda out, kind, seed, *rest: fill(out, kind, seed + 1, *rest), "random.uniform"),
    ],
)
def test_check_fails_on_a_faulty_kernel(call, fault, symptom, only_adamw, monkeypatch, capsys):
    monkeypatch.setattr(_library, call, fault(getattr(_library, call)))
    assert main(["check"]) == 1
    output = capsys.readouterr().out
    assert "FAILED" in output
    assert symptom in output


def test_check_fails_when_metal_would_fall_back(monkeypatch, capsys):
    monkeypatch.setattr(_library, "isas", list)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(_metal, "_verdict", lambda: "Metal failed its self-check: no compiler")
    assert main(["check"]) == 1
    assert "Metal failed its self-check: no compiler" in capsys.readouterr().out


def test_shapes_are_those_of_the_real_models():
    models = shapes.GPT2_SMALL, shapes.GPT2_MEDIUM, shapes.RESNET50
    assert [(len(m), shapes.elements(m)) for m in models] == [(148, 124439808), (292, 354823168), (161, 25557032)]
    assert set(DEFAULT_CASES) < CASES.keys()


def test_every_case_runs_and_only_optional_peers_are_missing(bench):
    threads = torch.get_num_threads()
    for result in bench(*QUICK_RACES, *TINY):
        case, ran = CASES[result["case"]], [row["contestant"] for row in result["timings"]]
        assert [who.name for who in case.contestants if not who.optional or who.name in ran] == ran
        assert len(result["notes"]) == len(case.contestants) - len(ran)
        assert len(result["verdicts"]) == len(case.bars) > 0
        assert result["timings"][0]["ratio"] == 1
        assert result["threads"] == (case.threads or threads)
    assert torch.get_num_threads() == threads


def test_the_table_has_notes_and_no_verdicts_and_progress_is_on_stderr(capfd, no_slow_peers, set_threads):
    assert main(["bench", "mlp", "bf16", "--threads", "1", *TINY]) == 0
    out, err = capfd.readouterr()
    assert "threads: 1" in out
    assert out.index("This takes about a minute or less") < out.index("mlp: ")
    assert re.search(r"torch fused .*\dx", out)
    assert not re.search(r"\b(bars?|met|missed|judged)\b", out, re.IGNORECASE)
    assert "note: DeepSpeed did not run: it failed to build\n" in out
    assert err.splitlines() == ["[1/2] mlp", "[2/2] bf16"]


def test_scaling_steps_on_each_number_of_threads(bench, monkeypatch):
    clock, seen = timing.Clock.__call__, set()
    monkeypatch.setattr(timing.Clock, "__call__", lambda *call: seen.add(torch.get_num_threads()) or clock(*call))
    for result in bench("scaling", "scaling-int8", "scaling-adafactor", "--threads", "3", *TINY):
        names = [row["contestant"] for row in result["timings"]]
        assert names[:3] == ["goptim", "goptim, 2 of 3 threads", "goptim, 1 of 3 threads"]
    assert (seen, torch.get_num_threads()) == ({1, 2, 3}, 3)
    assert [scaling.thread_counts(most) for most in (1, 2, 8, 12)] == [[1], [2, 1], [8, 4, 2, 1], [12, 8, 4, 2, 1]]


def test_the_sweeps_time_every_rule_of_torchs_with_and_without_the_patch(monkeypatch):
    monkeypatch.setattr(sweep.worthwhile, "_JUDGES", {})  # or such small steps would stay torch's
    entries = [entry for case in sweep.CASES for entry in case.measure.args[0]]
    assert {entry.rule for entry in entries} >= {name for name in OPTIMIZERS if hasattr(torch.optim, name)}
    for entry in {entry.trial: entry for entry in entries}.values():
        result = Result("sweep", "", 0, 1, "")
        with counting() as count:
            sweep._measure([entry], result, Effort(rounds=1, shrink=2000))
        assert [row.contestant for row in result.timings] == [str(entry)]
        assert count.rows > 0
        assert len(result.verdicts) == 1


def test_the_forecast_counts_only_cases_that_can_run(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 5e9)
    assert "up to 3.7 GB" in _bench.forecast(["gpt2", "flat-500m"], Effort())
    assert re.search(r"about \d+ minutes", _bench.forecast(["gpt2"], Effort(rounds=1000)))


def test_a_bar_on_bytes_allows_for_what_each_rule_moves(monkeypatch):
    monkeypatch.setattr(timing.Clock, "__call__", lambda _, step: step())
    light = contestants.Contestant("goptim", lambda _: lambda: 1.0, traffic=12)
    heavy = contestants.Contestant("heavy", lambda _: lambda: 2.0, traffic=30)
    bars = [Bar(0.85, ("heavy",)), Bar(0.85, ("heavy",), per_byte=True)]
    result = Result("case", "title", elements=1, threads=1, isa="")
    race.race(Case("case", "title", (), (light, heavy), bars), result)
    assert [(verdict.measured, verdict.met) for verdict in result.verdicts] == [("2.00x", True), ("0.80x", False)]


@pytest.mark.integration
def test_dtensors_race_in_a_process_of_their_own(bench):
    (result,) = bench("dtensors", *TINY)
    assert [row["contestant"] for row in result["timings"]] == ["goptim", "torch fused"]
    assert not torch.distributed.is_initialized()


def test_dropout_races_torchs_masks(bench):
    for result in bench("dropout", "dropout-small", *TINY):
        assert [row["contestant"] for row in result["timings"]] == ["goptim", "torch's masks"]


def test_a_case_that_does_not_fit_is_skipped(bench, monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 2e9)
    (result,) = bench("flat-500m")
    assert "2.0 GB is available" in result["skipped"]
    assert not result["timings"]


def test_bench_refuses_to_time_torchs_path_as_goptim(monkeypatch, capfd):
    monkeypatch.setattr(contestants, "explain", lambda _: [Route("0", "torch", "some reason")])
    assert main(["bench", "adamax", *TINY]) == 1
    assert "would not take a kernel: some reason" in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(not memory.MEASURABLE, reason="memory is measured only on Linux")
def test_stepping_in_backward_saves_memory(bench):
    (result,) = bench("backward-memory", "--shrink", "8")
    assert result["verdicts"][0]["met"], result["megabytes"]


@pytest.mark.slow
@pytest.mark.skipif(not memory.MEASURABLE, reason="memory is measured only on Linux")
@Workers()  # a used process may serve the temporary from freed memory that is still resident
def test_a_temporary_shows_in_the_peak():
    before = memory.resident_bytes()
    assert memory.peak_bytes(lambda: torch.ones(50_000_000)) - before > 100e6


@pytest.mark.integration
def test_deepspeed_competes_and_stays_off_stdout():
    require_module("deepspeed")
    result = command("bench", "bf16", "fp16", "bf16-state", "--json", *TINY)
    for case in json.loads(result.stdout)["cases"]:
        assert case["timings"][-1]["contestant"] == "DeepSpeed", case["notes"]


def test_goptim_and_torch_do_the_same_work_and_bytes_only_does_none():
    def stepped(contestant):
        workload = Workload(((33, 7),))
        contestant.prepare(workload)()
        return workload.params(contestants.FLOAT32)[0]

    start, want = Workload(((33, 7),)).weights(torch.float32)[0], stepped(contestants.torch_default())
    assert not torch.allclose(want, start, rtol=1e-5, atol=1e-8)
    for contestant in (contestants.ours(), contestants.torch_fused()):
        torch.testing.assert_close(stepped(contestant), want, rtol=1e-5, atol=1e-8)
    assert torch.equal(stepped(contestants.bytes_only()), start)


def test_idle_moments_are_subnormal():
    ((first, _),) = IdleWorkload(((1000,),)).moments(torch.float32)
    assert ((first != 0) & (first.abs() < torch.finfo(torch.float32).tiny)).all()


def test_rounds_rotate_and_a_slow_contestant_sits_most_out():
    shares = timing.share_rounds({"a": 1.0, "b": 2.0, "slow": 50.0}, rounds=12)
    assert shares == {"a": 12, "b": 12, "slow": 3}
    assert timing.share_rounds({"a": 1e-4, "slow but short": 5e-3}, rounds=12) == {"a": 12, "slow but short": 12}
    calls = []
    times = timing.interleave({name: lambda name=name: calls.append(name) or len(calls) for name in shares}, shares)
    assert list(times["slow"]) == [0, 4, 8]
    assert sum(times["a"][index] < times["b"][index] for index in range(12)) == 6


def test_ratios_are_paired_and_the_fastest_peer_sets_the_bar():
    assert timing.paired_ratio({0: 2.0, 2: 20.0, 3: 1.0}, {0: 1.0, 1: 7.0, 2: 10.0, 3: 5.0}) == 2
    assert timing.paired_spread(dict(enumerate([9.0, 1.0, 3.0, 4.0, 2.0])), dict.fromkeys(range(5), 1.0)) == (2, 4)
    bar = Bar(1.15, ("x", "y"))
    assert [race.judge(bar, ratios).met for ratios in ({"x": 2, "y": 1.1}, {"x": 2}, {})] == [False, True, None]
