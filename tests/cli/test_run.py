"""`python -m goptim run` against plain `python`. A program that does not import torch starts at once."""

import os
import re
import signal
import subprocess
import sys
import textwrap

import pytest

import goptim

RUN = ["-m", "goptim", "run"]
NO_TORCH = "goptim: this process did not import torch\n"


@pytest.fixture
def python(tmp_path):
    """Writes program.py, and runs Python beside it."""

    def run(source, *arguments, stdin="", **environment):
        (tmp_path / "program.py").write_text(textwrap.dedent(source))
        line, environment = [sys.executable, *arguments], os.environ | environment
        done = subprocess.run(line, cwd=tmp_path, env=environment, input=stdin, capture_output=True, text=True)
        return done.returncode, done.stdout, done.stderr

    return run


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
        fit(torch.optim.Adam, 2, seed=1)
        fit(torch.optim.LBFGS, 1)
        if os.name == "posix":
            worker = multiprocessing.get_context("fork").Process(target=fit, args=(torch.optim.Adamax, 4))
            worker.start()
            worker.join()
    """
    status, _, errors = python(source, *RUN, "--no-reuse-memory", "program.py")
    assert status == 0, errors
    isa = goptim.info().isa
    assert [line for line in errors.splitlines() if line.startswith("goptim: ")] == [
        f"goptim: AdamW ran 3 times on the {isa} kernel",
        "goptim: clip_grad_norm_ ran once on the portable kernel",
        "goptim: Adam ran 2 times on its original code: a group has the key 'seed', which goptim would take as an "
        "option",
        "goptim: LBFGS was left as it is: goptim has no kernel for its step",
        "goptim: freed memory was not reused: --no-reuse-memory was given",
    ]
    from_worker = re.findall(r"goptim \(process \d+\): (.* ran .*)", errors)
    assert from_worker == [f"Adamax ran 4 times on the {isa} kernel"] * (os.name == "posix")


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
