"""`%load_ext goptim` in a real Jupyter kernel, over loopback."""

import re

import pytest

import goptim
from support import require_module

pytestmark = pytest.mark.integration

FIT = """
for _ in range(3):
    weight.sum().backward()
    optimizer.step()
"""


@pytest.fixture
def cell(tmp_path, monkeypatch):
    require_module("ipykernel")
    for variable in ("JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    manager, client = require_module("jupyter_client.manager").start_new_kernel(startup_timeout=300)

    def run(code):
        """What the notebook shows under the cell."""
        shown = []

        def show(message):
            content = message["content"]
            shown.append(content.get("text") or content.get("data", {}).get("text/plain", ""))

        reply = client.execute_interactive(code, output_hook=show, timeout=300)["content"]
        assert reply["status"] == "ok", reply
        return "".join(shown)

    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_the_extension_loads_reports_and_unloads(cell):
    assert cell("%load_ext goptim") == ""
    cell("import goptim, torch; weight = torch.ones(100_000, requires_grad=True)")
    cell(f"optimizer = torch.optim.AdamW([weight]){FIT}")
    cell("from goptim._patch import tally; tally.clock = lambda now=tally.clock: now() + 1000")  # a break for lunch
    cell(f"%reload_ext goptim{FIT}")
    cell(f"%unload_ext goptim{FIT}")
    shown = cell("goptim.summary()")
    assert re.search(rf"^goptim: torch.optim.AdamW +6 .* 800 kB  {goptim.info().isa}$", shown, re.MULTILINE)
    assert re.search(r"Shares are of the [\d.]+ m?s ", shown)
    assert "reuse_memory() was not called" not in shown
