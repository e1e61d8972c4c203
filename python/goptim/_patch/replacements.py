"""The line that would put one of goptim's classes in the place of an optimizer that `patch` leaves alone."""

import re

from torch.optim import Optimizer

_ADAM = ("lr", "betas", "eps", "weight_decay")
_KEYWORDS = {
    "Adagrad": ("lr", "eps", "weight_decay"),
    "Adam": (*_ADAM, "amsgrad"),
    "AdamW": (*_ADAM, "amsgrad"),
    "AdamWScheduleFree": (*_ADAM, "warmup_steps", "r", "weight_lr_power"),
    "Adamax": _ADAM,
    "Lion": ("lr", "betas", "weight_decay"),
    "RAdam": _ADAM,
    "SGD": ("lr", "momentum", "dampening", "weight_decay", "nesterov"),
}
"""Our classes whose names mean one rule everywhere, each with the defaults to carry over."""

_KNOWN_PACKAGES = ("bitsandbytes", "lion_pytorch", "optimi", "schedulefree", "timm", "torchao", "transformers")
_NAME = re.compile(r"(?:_|Paged|Fused)?(?P<rule>[A-Za-z]+?)(?:Legacy|(?P<bits>4bit|8bit|Fp8)|32bit)?")


def advice(optimizer: Optimizer) -> str:
    """A sentence without its subject, or "" if we have no such class."""
    cls, defaults = type(optimizer), dict(getattr(optimizer, "defaults", {}))
    package, match = cls.__module__.partition(".")[0], _NAME.fullmatch(cls.__name__)
    if match is None or match["rule"] not in _KEYWORDS or package in ("torch", "goptim"):
        return ""
    rule, eight_bits = match["rule"], bool(match["bits"])
    defaults.setdefault("betas", (defaults.get("beta1"), defaults.get("beta2")))  # as optimi has them
    if package == "bitsandbytes":
        eight_bits |= getattr(getattr(optimizer, "args", None), "optim_bits", 32) == 8
        if rule == "SGD":
            defaults["momentum"], defaults["dampening"] = defaults["betas"]
    if rule == "Adam" and defaults.get("weight_decay") and _decouples_decay(optimizer, package):
        rule = "AdamW"
    keywords = [f"{key}={text}" for key in _KEYWORDS[rule] if (text := _literal(defaults.get(key)))]
    line = f"goptim.{rule}({', '.join(['params', *keywords, *['state_dtype=torch.int8'] * eight_bits])})"
    return f"Its replacement is {line}" if package in _KNOWN_PACKAGES else f"If it is the usual {rule}, use {line}"


def _decouples_decay(optimizer: Optimizer, package: str) -> bool:
    return package == "bitsandbytes" or bool(getattr(optimizer, "adam_w_mode", optimizer.defaults.get("decouple_wd")))


def _literal(value: object) -> str:
    """Empty for what is off by default, or is no plain number."""
    if isinstance(value, list | tuple):
        members = [_literal(member) for member in value]
        return f"({', '.join(members)})" if all(members) else ""
    if getattr(value, "is_cpu", False) and getattr(value, "ndim", None) == 0:  # torchao keeps lr in a tensor
        return f"{float(value):.7g}"  # type: ignore[arg-type]
    return repr(value) if type(value) in (int, float) or value is True else ""
