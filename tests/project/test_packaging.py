"""What a user gets from pip and build.py."""

import os
import platform
import shutil
import site
import subprocess
import sys
import sysconfig
import tarfile
import venv
from pathlib import Path

import pytest

import goptim

ROOT = Path(__file__).resolve().parents[2]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]

posix_only = pytest.mark.skipif(os.name != "posix", reason="stands a shell script in for a tool")

PROBE = """
import shutil, torch, goptim
from importlib.metadata import requires, version

assert not any(map(shutil.which, ["go", "cc", "gcc", "clang"]))
assert version("goptim") == goptim.__version__
assert [r for r in requires("goptim") if "extra" not in r] == ["torch>=2.10"]
weight = torch.ones(100, requires_grad=True)
weight.grad = torch.ones(100)
optimizer = goptim.AdamW([weight], lr=0.1, weight_decay=0)
optimizer.step()
torch.testing.assert_close(weight.detach(), torch.full([100], 0.9))
assert [route.backend for route in goptim.explain(optimizer)] == [goptim.info().isa]
print(goptim.__file__)
"""


def run(*command, cwd=ROOT, **env):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(command, cwd=cwd, env=inherited | env, capture_output=True, text=True, check=False)


def succeed(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build_error(tmp_path, **env):
    """The message from the back end that pip calls, which must fail without a traceback or a wheel."""
    result = run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, **env)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert not list(tmp_path.glob("*.whl"))
    return result.stderr


def test_missing_go_says_what_to_install(tmp_path):
    message = build_error(tmp_path, PATH=str(tmp_path))
    assert "`go` is not on PATH" in message
    assert "https://go.dev/dl" in message


@posix_only
def test_old_go_says_which_is_needed(tmp_path):
    go = tmp_path / "go"
    go.write_text("#!/bin/sh\necho go1.9.7\n")
    go.chmod(0o755)
    assert "`go` is go1.9.7. Building goptim needs Go 1." in build_error(tmp_path, PATH=str(tmp_path))


def test_missing_c_compiler_says_what_to_install(tmp_path):
    assert "needs a C compiler, and `absent-cc` is not on PATH" in build_error(tmp_path, CC="absent-cc -O1")


def test_unknown_platform_lists_the_known_ones(tmp_path):
    assert "manylinux_2_17_aarch64" in build_error(tmp_path, GOPTIM_PLATFORM="vax")


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    succeed(sys.executable, "-m", "hatchling", "build", "--target", "sdist", "--directory", folder)
    return folder / f"goptim-{goptim.__version__}.tar.gz"


def unpack(sdist, folder):
    shutil.unpack_archive(sdist, folder)
    return folder / sdist.name.removesuffix(".tar.gz")


def test_sdist_holds_the_sources_and_nothing_built(sdist):
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    sources = [*ROOT.glob("gosrc/**/*.[gchs]"), *ROOT.glob("gosrc/**/*.go"), *ROOT.glob("shaders/*.*")]
    sources += [*ROOT.glob("gate/*"), *ROOT.glob("pool/*")]
    assert {"go.mod", "go.sum", "python/goptim/py.typed"} <= names
    assert {path.relative_to(ROOT).as_posix() for path in sources} <= names
    assert not [name for name in names if name.endswith((".so", ".pyd", ".pyc")) or name.startswith(".venv")]


def test_demo_reports_missing_go_before_it_installs_anything(sdist, tmp_path):
    source = unpack(sdist, tmp_path)
    result = run(sys.executable, "build.py", "demo", cwd=source, PATH=str(tmp_path))
    assert result.returncode == 1
    assert result.stderr.startswith("error: `go` is not on PATH")
    assert not (source / ".venv").exists()


def wheel(tmp_path):
    """The released wheel where it can be built, and pip's own elsewhere."""
    if sys.platform != "linux":
        succeed(*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        return next(tmp_path.glob("goptim-*-cp310-abi3-*.whl"))
    name = f"manylinux_2_17_{platform.machine()}"
    succeed(sys.executable, "build.py", "wheels", name)
    return ROOT / "dist" / f"goptim-{goptim.__version__}-cp310-abi3-{name}.whl"


@pytest.mark.integration
@pytest.mark.parametrize("source", ["wheel", "sdist", "git", "editable"])
def test_install_trains_outside_the_checkout_without_go_or_a_compiler(source, sdist, tmp_path):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("this copy is not a git checkout")
    requirement = {
        "wheel": lambda: [wheel(tmp_path)],
        "sdist": lambda: [sdist],
        "git": lambda: [f"git+{ROOT.as_uri()}"],
        "editable": lambda: ["--editable", unpack(sdist, tmp_path)],
    }[source]()

    environment = tmp_path / "environment"
    venv.create(environment, symlinks=os.name == "posix")
    scripts = environment / ("Scripts" if os.name == "nt" else "bin")
    python = shutil.which("python", path=scripts)
    succeed(*PIP, "--python", python, "install", "--no-deps", *requirement, cwd=tmp_path)
    # Borrows this environment's torch. A .pth file does not follow others, so the checkout stays out of reach.
    packages = succeed(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip()
    Path(packages, "torch.pth").write_text("\n".join([sysconfig.get_path("purelib"), *site.getsitepackages()]))

    examples = shutil.copytree(ROOT / "examples", tmp_path / "examples")
    isolated = {"cwd": examples, "PATH": str(scripts)}
    installed = Path(succeed(python, "-c", PROBE, **isolated).strip())
    assert installed.is_relative_to(tmp_path)
    assert installed.with_name("py.typed").exists()
    assert "The losses match" in succeed(python, "demo.py", "--steps", "3", **isolated)
