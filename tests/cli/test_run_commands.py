"""`goptim run` of any command. None of these programs imports torch, so each starts at once."""

import json
import os
import subprocess
import sys
import venv
import zipapp

import pytest

from goptim._cli import commands
from support import require_tool

RUN = ["-m", "goptim", "run"]
NO_TORCH = "goptim: this process did not import torch\n"
ARGUMENTS = "import sys; print(sys.argv[1:], '_goptim_imports' in sys.modules)"

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX commands")


def executable(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def test_the_console_script_runs_a_program_without_importing_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('imported')")
    line = [require_tool("goptim"), "run", "-c", ARGUMENTS, "x"]
    done = subprocess.run(line, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "['x'] True\n", NO_TORCH)


@pytest.mark.parametrize(
    "program",
    [["python", "-u", "program.py"], ["python", "-mprogram"], ["-c", ARGUMENTS], [f"-c{ARGUMENTS}"]],
    ids=["python", "python -m", "-c", "joined -c"],
)
@pytest.mark.parametrize("options", [[], ["--rounding", "stochastic", "--no-reuse-memory", "--"]])
def test_the_arguments_stay_text(python, program, options):
    arguments = ["--rounding", "$HOME; echo *", "", "-c"]
    assert python(ARGUMENTS, *RUN, *options, *program, *arguments) == (0, f"{arguments} True\n", NO_TORCH)


@posix
def test_a_command_of_this_environment_is_found_though_it_is_not_active(python, tmp_path):
    (tmp_path / "pytest").mkdir()  # no program, though it has the name
    source = "import sys\ndef test_reached():\n    assert '_goptim_imports' in sys.modules"
    variables = dict(PATH="/nowhere", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    status, output, errors = python(source, *RUN, "pytest", "-q", "program.py", **variables)
    assert (status, errors) == (0, NO_TORCH)
    assert "1 passed" in output


@posix
@pytest.mark.parametrize("name", ["./train", "train", "launch"])
def test_a_shell_script_reaches_its_pythons_and_keeps_its_status(python, tmp_path, name):
    script = '#!/bin/sh\npython program.py "$@"\nyes | head -1\nexit 7\n'  # `yes` complains if SIGPIPE is ignored
    executable(tmp_path / "train", script)
    executable(tmp_path / "bin" / "launch", script)
    path = os.pathsep.join([str(tmp_path / "bin"), os.path.dirname(sys.executable), os.defpath])  # noqa: PTH120
    assert python(ARGUMENTS, *RUN, name, "a b", PATH=path) == (7, "['a b'] True\ny\n", "")


@pytest.mark.parametrize("name", ["plain", "marked.py", "unmarked", "folder", "archive"])
def test_whatever_python_runs_is_still_a_script(python, tmp_path, name):
    (tmp_path / "plain").write_text(ARGUMENTS)
    executable(tmp_path / "marked.py", f"#!/nowhere/python3\n{ARGUMENTS}")
    (tmp_path / "unmarked").write_text(f"#!/nowhere/python3\n{ARGUMENTS}")
    executable(tmp_path / "folder" / "__main__.py", ARGUMENTS)
    zipapp.create_archive(tmp_path / "folder", tmp_path / "archive")
    assert python("", *RUN, name, "x") == (0, "['x'] True\n", NO_TORCH)


@pytest.mark.parametrize("name", ["absent", "./absent", "python -u x", "", "x" * 5000], ids=lambda name: name[:12])
def test_a_missing_command_is_one_error(python, name):
    assert python("", *RUN, name, "x") == (127, "", f"goptim run: error: there is no script or command {name!r}\n")


@posix
def test_a_command_that_may_not_run_is_one_error(python, tmp_path):
    (tmp_path / "train.sh").write_text("echo ran")
    assert python("", *RUN, "train.sh") == (126, "", "goptim run: error: cannot run 'train.sh': Permission denied\n")


@pytest.mark.parametrize(
    ("options", "isolated"),
    [
        ("-I x.py", True),
        ("-uE x.py", True),
        ("-W error -X dev -S -m x", True),
        ("-WIgnore -X Some x.py", False),
        ("x.py -I", False),
        ("-mIPython -S", False),
        ("-c pass -E", False),
    ],
)
def test_a_python_that_cannot_be_reached_is_recognised(options, isolated):
    assert commands.is_isolated(["/bin/python3.12", *options.split()]) == isolated
    assert not commands.is_isolated(["/bin/make", *options.split()])


@posix
def test_the_python_of_another_environment_runs_and_says_that_it_was_not_reached(python, tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    status, output, errors = python(ARGUMENTS, *RUN, "other/bin/python", "program.py")
    assert (status, output) == (0, "[] False\n")
    assert errors.startswith("goptim: did nothing, since ")
    assert errors.endswith(f"other/bin/python is not of its environment, {sys.prefix}\n")


@pytest.mark.parametrize("options", [["--rounding", "stochastic"], ["--rounding=stochastic"]])
def test_the_rounding_travels_to_every_process(python, options):
    _, output, _ = python("import os; print(os.environ['GOPTIM_RUN'])", *RUN, *options, "program.py")
    assert json.loads(output)["rounding"] == "stochastic"


@posix
@pytest.mark.parametrize("name", ["other/bin/tool", "test"])
def test_an_executable_script_runs_with_the_python_that_it_names(python, tmp_path, name):
    venv.create(tmp_path / "other", symlinks=True)
    executable(tmp_path / name, f"#!{tmp_path}/other/bin/python\nimport sys; print(sys.prefix, *sys.argv)")
    assert python("", *RUN, name, "x")[:2] == (0, f"{tmp_path / 'other'} {name} x\n")
