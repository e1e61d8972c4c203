"""Every case, by name. Each module here has a list of them, called CASES."""

import importlib

from ..case import Case

_MODULES = (
    "steps",
    "smallest",
    "bookkeeping",
    "rules",
    "lbfgs",
    "written",
    "scaling",
    "sparse",
    "sweep",
    "iterations",
    "products",
    "dropout",
    "samplers",
    "gpu",
)

CASES: dict[str, Case] = {
    case.name: case for module in _MODULES for case in importlib.import_module(f".{module}", __name__).CASES
}
DEFAULT_CASES = ("gpt2", "small-tensors", "bf16", "bf16-state", "clip", "int8", "subnormal", "mps", "normal")
