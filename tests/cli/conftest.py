import os
import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def python(tmp_path):
    """Writes program.py, and runs Python beside it, with this environment's commands on the path."""

    def run(source, *arguments, stdin="", **variables):
        (tmp_path / "program.py").write_text(textwrap.dedent(source))
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])  # noqa: PTH120
        line, environment = [sys.executable, *arguments], os.environ | {"PATH": path} | variables
        done = subprocess.run(line, cwd=tmp_path, env=environment, input=stdin, capture_output=True, text=True)
        return done.returncode, done.stdout, done.stderr

    return run
