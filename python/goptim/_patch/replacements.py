"""The line that would put one of goptim's classes in the place of an optimizer that `patch` leaves alone."""

import numbers
import re
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .._state import foreign

_ADAM = ("lr", "betas", "eps", "weight_decay")
_SGD = ("lr", "momentum", "dampening", "weight_decay", "nesterov")
_TIMM = ("caution", "decoupled_decay", "corrected_weight_decay")
_KEYWORDS = {
    "Adagrad": ("lr", "lr_decay", "eps", "weight_decay", "initial_accumulator_value", "maximize"),
    "Adam": (*_ADAM, "amsgrad", "maximize"),
    "AdamW": (*_ADAM, "amsgrad", "maximize"),
    "AdamWScheduleFree": (*_ADAM, "warmup_steps", "r", "weight_lr_power"),
    "Adamax": (*_ADAM, "maximize"),
    "Lamb": (*_ADAM, "bias_correction", "grad_averaging", "max_grad_norm", "trust_clip", "always_adapt", *_TIMM),
    "Lars": (*_SGD, "trust_coeff", "eps", "trust_clip", "always_adapt"),
    "Lion": ("lr", "betas", "weight_decay", "decoupled_weight_decay"),
    "RAdam": (*_ADAM, "decoupled_weight_decay", "maximize"),
    "RMSpropTF": ("lr", "alpha", "eps", "weight_decay", "momentum", "centered", "lr_in_momentum", *_TIMM),
    "SGD": (*_SGD, "maximize"),
    "TransformersAdafactor": (
        *("lr", "eps", "clip_threshold", "decay_rate", "beta1", "weight_decay"),
        *("scale_parameter", "relative_step", "warmup_init"),
    ),
}
"""Our classes, each with the defaults to carry over."""

_ON_BY_DEFAULT = (
    *("bias_correction", "grad_averaging", "max_grad_norm", "lr_in_momentum", "scale_parameter", "relative_step"),
)
_USUAL = ("Adagrad", "Adam", "AdamW", "AdamWScheduleFree", "Adamax", "Lion", "RAdam", "SGD")
"""These names mean one rule everywhere. The next ones mean ours only in one package."""
_OF_ONE_PACKAGE = {
    ("timm", "Lamb"): "Lamb",
    ("timm", "Lars"): "Lars",
    ("timm", "RMSpropTF"): "RMSpropTF",
    ("transformers", "Adafactor"): "TransformersAdafactor",
}
_WITH_INT8_STATE = ("Adam", "AdamW", "Adamax", "Lion")
_DECOUPLING = ("adam_w_mode", "decouple_wd", "decoupled_weight_decay", "weight_decouple")  # as others spell it

_KNOWN_PACKAGES = ("bitsandbytes", "lion_pytorch", "optimi", "schedulefree", "timm", "torchao", "transformers")
_NAME = re.compile(r"(?:_|Paged|Fused)?(?P<rule>[A-Za-z]+?)(?:Legacy|(?P<bits>4bit|8bit|Fp8)|32bit)?")


def advice(optimizer: Optimizer, param_groups: Iterable[dict[str, Any]]) -> str:
    """A sentence without its subject, or "" if no class of ours would follow the same rule."""
    cls = type(optimizer)
    package, match = cls.__module__.partition(".")[0], _NAME.fullmatch(cls.__name__)
    if match is None or package in ("torch", "goptim"):
        return ""
    rule = match["rule"] if match["rule"] in _USUAL else _OF_ONE_PACKAGE.get((package, match["rule"]))
    if rule is None:
        return ""
    defaults = _defaults(optimizer, package, rule)
    groups = [defaults, *param_groups]
    if any(_literal(group.get("weight_decay", 0)) not in ("0", "0.0") for group in groups):
        rule = _with_its_decay(rule, _decouples_decay(optimizer, package, rule), defaults)
    if rule is None or any(_has_another_rule(group, rule) for group in groups):
        return ""
    keywords = {key: _literal(defaults[key]) for key in _KEYWORDS[rule] if key in defaults}
    if None in keywords.values():
        return ""
    if rule in _WITH_INT8_STATE and (match["bits"] or getattr(getattr(optimizer, "args", None), "optim_bits", 0) == 8):
        keywords["state_dtype"] = "torch.int8"
    given = [
        f"{key}={text}" for key, text in keywords.items() if text not in ("None", "False") or key in _ON_BY_DEFAULT
    ]
    line = f"goptim.{rule}({', '.join(['params', *given])})"
    return f"Its replacement is {line}" if package in _KNOWN_PACKAGES else f"If it is the usual {rule}, use {line}"


def _defaults(optimizer: Optimizer, package: str, rule: str) -> dict[str, Any]:
    """Under the names that our classes have for them."""
    defaults = dict(getattr(optimizer, "defaults", {}))
    if "beta1" in defaults and "beta2" in defaults:  # as optimi has them
        defaults.setdefault("betas", (defaults["beta1"], defaults["beta2"]))
    if package == "bitsandbytes" and rule == "SGD":
        defaults["momentum"] = defaults["betas"][0]  # the second is the dampening, which its step ignores
    if rule == "Lion":  # lion-pytorch's option, which divides the decay by the first rate
        defaults["decoupled_weight_decay"] = getattr(optimizer, "decoupled_wd", False)
    return defaults


def _decouples_decay(optimizer: Optimizer, package: str, rule: str) -> bool | None:
    """None if nothing but its name says."""
    if (package, rule) in (("bitsandbytes", "Adam"), ("timm", "RAdam")):
        return True
    held = vars(optimizer) | dict(getattr(optimizer, "defaults", {}))
    return next((held[key] for key in _DECOUPLING if isinstance(held.get(key), bool)), None)


def _with_its_decay(rule: str, decoupled: bool | None, defaults: dict[str, Any]) -> str | None:
    """Our class that decays in that way, if any. An option that it needs goes into the defaults."""
    if decoupled is None:
        return rule
    if rule in ("Adam", "AdamW"):
        return "AdamW" if decoupled else "Adam"
    if rule == "RAdam":
        defaults["decoupled_weight_decay"] = decoupled
        return rule
    return rule if decoupled == (rule in ("Lion", "AdamWScheduleFree")) else None


def _has_another_rule(group: dict[str, Any], rule: str) -> bool:
    known = _KEYWORDS[rule]
    if any(group.get(key) is True and key not in known for key in ("maximize", "amsgrad", "nesterov")):
        return True
    return group.get("dampening") is True or foreign.key_of_another_rule(group, known) is not None  # optimi's is a flag


def _literal(value: object) -> str | None:
    """None for what is no plain number, flag or sequence of them."""
    if value is None or isinstance(value, bool):
        return repr(value)
    if isinstance(value, numbers.Real):
        return repr(int(value) if isinstance(value, numbers.Integral) else float(value))
    if isinstance(value, Tensor):  # torchao keeps lr in one
        return f"{value.item():.7g}" if value.is_cpu and value.ndim == 0 else None
    if isinstance(value, Sequence) and not isinstance(value, str):
        members = [text for member in value if (text := _literal(member))]
        return f"({', '.join(members)})" if len(members) == len(value) else None
    return None
