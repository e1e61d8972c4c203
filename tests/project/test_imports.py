"""The package's imports point one way, and torch's private names stand in `_runtime`."""

import ast
import graphlib
import re
from pathlib import Path

import goptim

PACKAGE = Path(goptim.__file__).parent
SOURCES = {path.relative_to(PACKAGE).with_suffix("").parts: path.read_text() for path in PACKAGE.rglob("*.py")}
LAYERS = ["_runtime", "_state", "_lbfgs", "_step", "_program", "_rules", "_patch", "_optim", "_cli"]


def imports_of(module):
    for node in ast.walk(ast.parse(SOURCES[module])):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = (*module[: -node.level], *(node.module.split(".") if node.module else ()))
            for alias in node.names:
                candidates = [(*base, alias.name), (*base, alias.name, "__init__"), base, (*base, "__init__")]
                yield next(candidate for candidate in candidates if candidate in SOURCES)


GRAPH = {module: set(imports_of(module)) for module in SOURCES}


def test_there_is_no_cycle():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(SOURCES)


def test_no_folder_imports_a_higher_one():
    pairs = [(module, other) for module, others in GRAPH.items() for other in others]
    layered = [(a, b) for a, b in pairs if a[0] in LAYERS and b[0] in LAYERS]
    assert layered
    assert [(a, b) for a, b in layered if LAYERS.index(a[0]) < LAYERS.index(b[0])] == []


def test_only_the_command_line_imports_the_benchmark():
    importers = {module for module, others in GRAPH.items() if any(other[0] == "_bench" for other in others)}
    assert {module for module in importers if module[0] != "_bench"} == {("_cli", "main")}


def test_private_torch_names_stand_in_the_modules_named_for_torch():
    private = re.compile(r"\btorch(\.[a-zA-Z]\w*)*\._[a-zA-Z]|^\s*from torch\S* import .*\b_[a-z]", re.MULTILINE)
    users = {module for module, text in SOURCES.items() if private.search(text)}
    assert users == {("_runtime", f"torch_{name}") for name in ("dispatch", "generator", "isa", "private")}
