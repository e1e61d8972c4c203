"""Describes the public names and signatures. Run on the build of commit c14c867, it wrote surface.json."""

import functools
import inspect
import json
from pathlib import Path

import goptim

SURFACE = Path(__file__).with_name("surface.json")
_METHODS = ("step", "load_state_dict", "train", "eval")


def resolve(name):
    return functools.reduce(getattr, name.split("."), goptim)


def parameters(function):
    return [
        {"name": parameter.name, "kind": parameter.kind.name, "default": repr(parameter.default)}
        for parameter in inspect.signature(function).parameters.values()
    ]


def _callables():
    for prefix, module in (("", goptim), ("functional.", goptim.functional), ("random.", goptim.random)):
        for name in module.__all__:
            if callable(getattr(module, name)):
                yield prefix + name
            if inspect.isclass(getattr(module, name)):
                yield from (f"{prefix}{name}.{method}" for method in _METHODS if hasattr(getattr(module, name), method))


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(parameters(resolve(name)))}" for name in _callables()]
    SURFACE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
