"""The pool's C, on its own. CFLAGS adds to the compiler's options, which is how the sanitizers get in."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from support import require_tool

HERE = Path(__file__).parent
POOL = HERE.parents[1] / "pool"


@pytest.mark.skipif(sys.platform != "linux", reason="the pool needs Linux")
def test_the_pool_under_a_stand_in_for_torch(tmp_path):
    compiler = [require_tool("cc"), "-O1", "-pthread", "-Wall", "-Wextra", "-Werror"]
    compiler += shlex.split(os.environ.get("CFLAGS", ""))
    library, program = tmp_path / "libc10.so", tmp_path / "stress"
    sources = [path for path in POOL.glob("*.c") if path.name != "module.c"]
    subprocess.run([*compiler, "-shared", "-fPIC", "-Wl,-z,now", HERE / "c10.c", "-o", library], check=True)
    subprocess.run([*compiler, f"-I{POOL}", HERE / "stress.c", *sources, library, "-o", program], check=True)
    assert subprocess.check_output([program], text=True, timeout=300) == "passed\n"
