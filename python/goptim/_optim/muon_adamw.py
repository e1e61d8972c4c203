"""Muon and AdamW in one optimizer."""

from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from .._rules import muon
from .._state.settings import Group
from .base import NativeOptimizer

_OWN_DEFAULTS = {True: {"weight_decay": 0.1, "eps": 1e-7}, False: {"weight_decay": 1e-2, "eps": 1e-8}}  # by use_muon
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_LAYERS = (nn.Linear, *_CONVOLUTIONS)
_NO_MATRICES = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)
_HEAD_GETTERS = ("get_output_embeddings", "get_classifier")  # Transformers' and timm's
_HEAD_NAMES = ("head", "lm_head", "classifier", "output", "score", "fc")


class MuonAdamW(NativeOptimizer):
    """`Muon` for the groups whose `use_muon` is true, and `AdamW` for the others, each with torch's defaults.

    Given a module, it makes the two groups itself: embeddings, the head and vectors go to AdamW. A convolution's weight
    steps as a matrix with one row for each of its first dimension. `max_grad_norm` clips both halves together.

    Args:
        lr: of both halves. A group may have its own, as of any other argument.
        weight_decay: of both halves. None means 0.1 for Muon and 0.01 for AdamW.
        eps: of both halves. None means 1e-7 for Muon and 1e-8 for AdamW.
        adamw_lr: if given, that of the AdamW groups that have none of their own.

    Example:
        >>> import goptim, torch
        >>> model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 4), torch.nn.Linear(4, 9))
        >>> optimizer = goptim.MuonAdamW(model, lr=0.02, adamw_lr=3e-4)
        >>> model(torch.tensor([1, 2])).sum().backward()
        >>> optimizer.step()
        >>> [group["param_names"] for group in optimizer.param_groups if group["use_muon"]]
        [['1.weight']]
    """

    _family = muon.MuonAndAdamW()

    def __init__(
        self,
        params: ParamsT | nn.Module,
        lr: float | Tensor = 1e-3,
        weight_decay: float | None = None,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float | None = None,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        adamw_lr: float | Tensor | None = None,
        **options: Any,
    ) -> None:
        self._set_options(options)
        self._adamw_lr = adamw_lr
        defaults: Group = {"lr": lr, "weight_decay": weight_decay, "eps": eps}
        defaults |= {"betas": betas, "decoupled_weight_decay": True}
        defaults |= {"momentum": momentum, "nesterov": nesterov, "ns_coefficients": ns_coefficients}
        defaults |= {"ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn}
        super().__init__(_groups_of(params) if isinstance(params, nn.Module) else params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        if not isinstance(param_group, dict) or param_group.get("use_muon") not in (True, False):
            raise ValueError('MuonAdamW takes a module, or groups that each have "use_muon": True or False')
        use_muon = param_group["use_muon"]
        if not use_muon and self._adamw_lr is not None:
            param_group.setdefault("lr", self._adamw_lr)
        for key, default in _OWN_DEFAULTS[use_muon].items():
            if param_group.get(key, self.defaults[key]) is None:
                param_group[key] = default
        settings = self._groups().settings(self.defaults | param_group)
        if refusal := settings.bad_number():
            raise refusal.raised()
        if not settings.group["lr"] >= 0:
            raise ValueError(f"Invalid learning rate: {settings.group['lr']}")
        if settings.group["adjust_lr_fn"] not in (None, *muon.ADJUSTMENTS):
            raise ValueError(f"Invalid adjust_lr_fn: {settings.group['adjust_lr_fn']!r}. Use one of {muon.ADJUSTMENTS}")
        super().add_param_group(param_group)
        if reason := next(filter(None, map(settings.family.refusal, param_group["params"])), None):
            self.param_groups.pop()
            raise ValueError(reason)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_adamw_lr": self._adamw_lr}


def _groups_of(model: nn.Module) -> list[Group]:
    for_adamw = {param for head in _heads(model) for param in head.parameters()}
    for module in model.modules():
        for name, param in module.named_parameters(recurse=False):
            is_matrix = param.dim() == 2 or (param.dim() > 2 and isinstance(module, _CONVOLUTIONS))
            if not is_matrix or isinstance(module, _NO_MATRICES) or "emb" in name or "bias" in name:
                for_adamw.add(param)
    halves: dict[bool, list[tuple[str, Tensor]]] = {True: [], False: []}
    for name, param in model.named_parameters():
        halves[param not in for_adamw].append((name, param))
    return [{"params": params, "use_muon": use_muon} for use_muon, params in halves.items() if params]


def _heads(model: nn.Module) -> list[nn.Module]:
    """The layers that the model calls its head, or else its last one."""
    getters = (getattr(module, name, None) for module in model.modules() for name in _HEAD_GETTERS)
    told = [head for getter in getters if callable(getter) and isinstance(head := getter(), nn.Module)]
    layers: dict[str, nn.Module] = {name: one for name, one in model.named_modules() if isinstance(one, _LAYERS)}
    outside_blocks = {name: layer for name, layer in layers.items() if not any(map(str.isdigit, name.split(".")))}
    named = [layer for name, layer in outside_blocks.items() if name.rpartition(".")[2] in _HEAD_NAMES]
    return told + named or [*layers.values()][-1:]
