"""Neither goptim's start, nor its threads, nor its output changes how a program ends."""

import os
import subprocess
import sys

import pytest

import goptim

RUN = ["-m", "goptim", "run"]

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits and /proc")
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX descriptors")

FIT = """
weight = torch.ones(250_000, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=1)
for size in (250_000, 4):
    weight[:size].sum().backward()
    torch.nn.utils.clip_grad_norm_([weight], 1)
    optimizer.step()
    optimizer.zero_grad()
print(round(weight[0].item(), 3))
"""


@posix
@pytest.mark.parametrize(
    "source",
    [
        "os.close(2)",
        "sys.stderr.close()",
        "sys.stderr = None; os.close(2)",
        "os.close(2); file = open('log', 'w'); assert file.fileno() == 2",
        "os.dup2(os.open('log', os.O_WRONLY), 2)",
        "sys.stderr = open('log', 'w')",
    ],
)
def test_the_summary_goes_nowhere_but_to_the_stderr_that_the_process_started_with(python, tmp_path, source):
    (tmp_path / "log").touch()
    status, output, _ = python(f"import os, sys; {source}", *RUN, "program.py")
    assert (status, output, (tmp_path / "log").read_text()) == (0, "", "")


@posix
@pytest.mark.parametrize("handler", ["SIG_IGN", "SIG_DFL"])
def test_a_broken_pipe_changes_no_status(handler):
    reading, writing = os.pipe()
    os.close(reading)
    source = f"import signal; signal.signal(signal.SIGPIPE, signal.{handler})"
    with os.fdopen(writing, "w") as stderr:
        assert subprocess.call([sys.executable, *RUN, "-c", source], stderr=stderr) == 0


@posix
def test_a_stderr_that_is_closed_from_the_start(tmp_path):
    source = "import sys; file = open(sys.argv[1], 'w'); assert file.fileno() == 2"
    assert subprocess.call(["sh", "-c", '"$@" 2>&-', "sh", sys.executable, *RUN, "-c", source, tmp_path / "log"]) == 0
    assert (tmp_path / "log").read_text() == ""


def test_a_torch_that_goptim_cannot_use_is_named(python, tmp_path):
    (tmp_path / "torch.py").touch()
    status, output, errors = python("import torch; print('ran')", *RUN, "program.py")
    assert (status, output) == (0, "ran\n")
    assert errors.startswith("goptim: did nothing, since it could not start: ")


def test_a_stub_of_deepspeed_does_not_bring_torch_in(python, tmp_path):
    (tmp_path / "deepspeed.py").touch()
    source = "import sys, deepspeed, goptim; print('torch' in sys.modules)"
    assert python(source, *RUN, "program.py")[:2] == (0, "False\n")


@pytest.mark.slow
@linux
def test_a_program_with_modules_and_signals_of_its_own(python, tmp_path):
    (tmp_path / "resource.py").write_text("OWN = True")
    source = f"""
import os, signal, sys
sys.modules["deepspeed"] = None
import torch
assert not [cls for cls in torch.optim.AdamW.__subclasses__() + torch.optim.Optimizer.__subclasses__()
            if cls.__module__.startswith("goptim")]
{FIT}
import resource
assert resource.OWN
blocked = {{signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGALRM, signal.SIGHUP}}
signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
assert len(os.listdir("/proc/self/task")) > 1
for number in blocked:
    os.kill(os.getpid(), number)
    optimizer.step()
    assert signal.sigwait(blocked) == number
"""
    variables = dict(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", CXX="")
    status, output, errors = python(source, *RUN, "program.py", **variables)
    assert (status, output) == (0, "0.498\n"), errors
    assert errors.count(goptim.info().isa) == 2


@pytest.mark.slow
@linux
def test_goptim_imports_no_module_that_torch_does_not(python):
    """Any other could be one of the program's own, under the same name."""
    source = "import sys, torch; print(*{name.partition('.')[0] for name in sys.modules})"
    plain, ours = (set(python(source, *options, "program.py")[1].split()) for options in ([], RUN))
    extra = ours - plain - set(sys.builtin_module_names) - {"sitecustomize"}
    assert extra == {"goptim", "_goptim_imports", "_goptim_stderr"}


@pytest.mark.slow
@linux
def test_without_room_for_go_torchs_code_runs(python):
    source = f"""
import resource, torch
torch.optim.SGD([torch.ones(1)])
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (500 << 20),) * 2)
{FIT}
torch.nn.functional.dropout(torch.ones(100_000))
torch.ones(64, 64).half() @ torch.ones(64, 64).half()
"""
    status, output, errors = python(source, *RUN, "program.py", OMP_NUM_THREADS="1")
    assert (status, output) == (0, "0.498\n"), errors
    for what in ("torch.optim.SGD", "clipping"):
        (row,) = (line for line in errors.splitlines() if line.startswith(f"goptim: {what} "))
        assert row.endswith("raise `ulimit -v`")


def test_the_start_up_file_hides_no_module_of_the_programs(python, tmp_path):
    (tmp_path / "own").mkdir()
    for name in ("select", "signal", "json"):
        (tmp_path / "own" / f"{name}.py").write_text("OWN = True")
    source = "import sys, select, signal, json; assert select.OWN and signal.OWN and json.OWN; print(*sys.modules)"
    (tmp_path / "own" / "main.py").write_text(source)
    plain, ours = (python("", *options, "own/main.py") for options in ([], RUN))
    assert (ours[0], ours[2]) == (0, "goptim: this process did not import torch\n")
    extra = {name.partition(".")[0] for name in ours[1].split()} - {*plain[1].split(), *sys.builtin_module_names}
    assert extra - {"sitecustomize"} == {"_goptim_imports", "_goptim_stderr"}


@pytest.mark.slow
@posix
def test_a_worker_without_an_optimizer_prints_no_summary(python):
    source = """
        import multiprocessing, torch
        torch.set_num_threads(1)
        def draw():
            torch.nn.functional.dropout(torch.ones(10_000))
        for target in (draw, lambda: torch.optim.Rprop([torch.ones(1)]), draw):
            worker = multiprocessing.get_context("fork").Process(target=target)
            worker.start()
            worker.join()
        draw()
    """
    status, _, errors = python(source, *RUN, "program.py")
    rows = [line.partition(": ") for line in errors.splitlines() if "dropout" in line or "Rprop" in line]
    assert status == 0, errors
    assert [("process" in speaker, row.split()[0]) for speaker, _, row in rows] == [
        (True, "torch.optim.Rprop"),
        (False, "dropout"),
    ]
