"""Keys of other libraries' parameter groups that change their rules in ways that ours do not follow."""

from collections.abc import Collection
from typing import Any

from .settings import Group

_OFF = (None, False)  # which 0 equals

# Each with the values at which it changes nothing. One that has none belongs to a rule of its own.
_RULE_KEYS: dict[str, tuple[Any, ...]] = {
    # schedulefree
    "inner_momentum": _OFF,
    "silent_sgd_phase": (),
    # timm
    "caution": _OFF,
    "clip_exp": (),
    "clipping_threshold": (None,),
    "corrected_weight_decay": _OFF,
    "decoupled_decay": _OFF,
    "lr_in_momentum": _OFF,
    "safety_factor": (1,),
    "trust_clip": (),
    "wd_ratio": (),
    # lion-pytorch
    "cautious_factor": (1,),
    "cautious_wd": _OFF,
    # optimi
    "decouple_lr": _OFF,
    # The AdamW of transformers 4
    "correct_bias": (True,),
}


def key_of_another_rule(group: Group, known: Collection[str]) -> str | None:
    """The first such key that the group sets, other than those `known` to our optimizer."""
    unknown = (key for key in _RULE_KEYS if key in group and key not in known)
    return next((key for key in unknown if group[key] not in _RULE_KEYS[key]), None)


def refuse_other_rules(group: Group, known: Collection[str], name: str) -> None:
    if key := key_of_another_rule(group, known):
        raise ValueError(
            f"the checkpoint's run had {key}={group[key]!r}, which {name} lacks, so it would go on under another "
            f"rule. If you want that, delete {key!r} from the checkpoint's param_groups"
        )
