"""`python -m goptim run` against plain `python`. A program that does not import torch starts at once."""

import os
import re
import signal
import subprocess
import sys

import pytest

import goptim
from support import require_module

RUN = ["-m", "goptim", "run"]
NO_TORCH = "goptim: this process did not import torch\n"


SURROUNDINGS = """
    import sys
    print(sys.argv, sys.path, sys.flags, sys.warnoptions, __name__, __file__, __spec__ and __spec__.name, input())
    print(sorted(globals()), "torch" in sys.modules)
"""


@pytest.mark.parametrize(
    ("options", "program"),
    [
        ([], ["program.py"]),
        (["-u", "-O", "-W", "error"], ["program.py", "-m", "run", "--help", "--no-reuse-memory", "--", "a b", ""]),
        ([], ["-m", "program", "-h"]),
        (["-B"], ["-mprogram", "x"]),
    ],
)
def test_the_program_sees_what_python_would_show_it(python, options, program):
    status, output, errors = python(SURROUNDINGS, *options, *RUN, *program, stdin="typed")
    assert (status, output, "") == python(SURROUNDINGS, *options, *program, stdin="typed")
    assert (status, errors) == (0, NO_TORCH)


@pytest.mark.parametrize(
    "source",
    [
        "raise SystemExit(3)",
        "raise SystemExit('why')",
        "def fail():\n    1 / 0\nfail()",
        "def (",
        "raise KeyboardInterrupt",
    ],
)
def test_exit_statuses_and_tracebacks_are_pythons(python, source):
    status, output, errors = python(source, "program.py")
    assert python(source, *RUN, "program.py") == (status, output, errors + NO_TORCH)
    assert status != 0


@pytest.mark.parametrize("program", [["absent.py"], ["-m", "absent"]])
def test_a_missing_program_gets_pythons_message(python, program):
    status, _, errors = python("", *program)
    assert python("", *RUN, *program) == (status, "", errors + NO_TORCH)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_a_signal_goes_straight_to_the_program(tmp_path):
    (tmp_path / "program.py").write_text("import os\nprint(os.getpid(), flush=True)\ninput()")
    line = [sys.executable, *RUN, tmp_path / "program.py"]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert int(process.stdout.readline()) == process.pid
        process.terminate()
        assert process.wait() == -signal.SIGTERM


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (RUN, "name a script"),
        ([*RUN, "-m"], "name a script"),
        ([*RUN, "--reuse", "program.py"], "unrecognized arguments: --reuse"),
        ([*RUN, "--rounding", "up", "program.py"], "invalid choice: 'up'"),
        (["-E", *RUN, "program.py"], "cannot work with python -E"),
        ([*RUN, "python", "-I", "program.py"], "cannot work with python -E"),
    ],
)
def test_bad_arguments(python, arguments, message):
    status, _, errors = python("", *arguments)
    assert status == 2
    assert message in errors


def test_a_launchers_rank_option_goes_to_the_program(python):
    _, output, _ = python("import sys; print(sys.argv)", "-um", "goptim", "--local_rank=1", "run", "program.py", "x")
    assert output == "['program.py', '--local_rank=1', 'x']\n"


def test_the_environments_own_sitecustomize_still_runs(python, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("MARK = 'own'")
    path = os.pathsep.join([str(tmp_path / "site"), *filter(None, [os.environ.get("PYTHONPATH")])])
    _, output, _ = python("import sitecustomize; print(sitecustomize.MARK)", *RUN, "program.py", PYTHONPATH=path)
    assert output == "own\n"


def test_the_summary_tells_what_ran_where(python):
    source = """
        import os
        os.environ["OMP_NUM_THREADS"] = "1"
        from goptim import functional
        import multiprocessing
        import torch

        def fit(kind, steps, **options):
            weight = torch.ones(3, requires_grad=True)
            optimizer = kind([{"params": [weight], **options}])
            for _ in range(steps):
                weight.sum().backward()
                optimizer.step(lambda: 0.0)
            return weight

        assert torch.get_num_threads() == 1
        torch.nn.utils.clip_grad_norm_(fit(torch.optim.AdamW, 3), 1.0)
        fit(type("Own", (torch.optim.SGD,), {"_init_group": lambda *_: False}), 2)
        if os.name == "posix":
            worker = multiprocessing.get_context("fork").Process(target=fit, args=(torch.optim.Adamax, 4))
            worker.start()
            worker.join()
    """
    status, _, errors = python(source, *RUN, "--no-reuse-memory", "program.py")
    assert status == 0, errors
    isa = goptim.info().isa
    patterns = [
        r"what +calls +time +share +state +where",
        rf"torch.optim.AdamW +3 +[\d.]+ m?s +<?\d+% +28 B +{isa}",
        r"__main__.Own +2 .* left alone: it has its own _init_group",
        r"clipping +1 .* small-gradient loop",
        r"Shares are of the .* from the first of these calls to the last.",
        r"Freed memory was not reused: --no-reuse-memory was given.",
    ]
    for line, pattern in zip(re.findall("^goptim: (.*)", errors, re.MULTILINE), patterns, strict=True):
        assert re.fullmatch(pattern, line)
    from_worker = re.findall(r"goptim \(process \d+\): (torch\S+) +(\d+) .* (\w+)", errors)
    assert from_worker == [("torch.optim.Adamax", "4", isa)] * (os.name == "posix")


@pytest.mark.slow
def test_a_16_bit_program_learns_with_the_flag_and_saves_the_same_keys(python):
    source = """
        import torch
        weight = torch.ones(10_000, dtype=torch.bfloat16, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=1e-3, momentum=1e-6)
        weight.sum().backward()
        for _ in range(100):
            optimizer.step()
        print(f"{weight.float().mean():.2f}", *optimizer.state[weight])
    """
    _, output, errors = python(source, *RUN, "program.py")
    assert output == "1.00 momentum_buffer\n"
    assert "100% of a sample of its 16-bit weights did not move" in errors
    _, output, errors = python(source, *RUN, "--rounding", "stochastic", "program.py")
    assert output == "0.90 momentum_buffer\n"
    assert "16-bit" not in errors


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("lion_pytorch", "Lion"),
        ("schedulefree", "AdamWScheduleFree"),
        ("timm.optim", "Lamb"),
        ("transformers.optimization", "Adafactor"),
    ],
)
def test_a_class_is_adopted_though_its_package_brings_torch_in(python, module, name):
    require_module(module.partition(".")[0])
    source = f"""
        from {module} import {name}
        import torch
        weight = torch.ones(4, 4, requires_grad=True)
        weight.sum().backward()
        optimizer = {name}([weight])
        getattr(optimizer, "train", int)()
        optimizer.step()
    """
    _, _, errors = python(source, *RUN, "program.py")
    assert re.search(rf"\.{name} +1 .* {goptim.info().isa}$", errors, re.MULTILINE), errors


def test_the_patch_waits_for_a_deepspeed_that_imports_torch(python, tmp_path):
    """Both are stand-ins, and so is goptim's start, so that nothing large is imported."""
    (tmp_path / "torch.py").write_text("")
    (tmp_path / "deepspeed.py").write_text("import torch; print('imported')")
    source = """
        import sys, types
        sys.modules["goptim"] = types.SimpleNamespace()
        sys.modules["goptim._patch.program"] = types.SimpleNamespace(begin=lambda **_: print("patched"))
        import deepspeed
    """
    assert python(source, *RUN, "program.py") == (0, "imported\npatched\n", "")
