"""An optimizer's checkpoints, pickles and copies."""

from typing import Any

import torch
from torch import Tensor

from .._runtime.torch_private import set_scales_itself
from .._state import checkpoints
from .._state.options import NAMES
from .._state.settings import Settings
from . import hazards
from .options import WithOptions

_PICKLED = (*NAMES, "_restored", "skipped_steps", "_moments_like_weight")


class Saving(WithOptions):
    def _warn_of_hazards(self, param: Tensor, settings: Settings) -> None:
        hazards.warn(param, settings, vars(self).setdefault("_hazards", set()))

    def state_dict(self) -> dict[str, Any]:
        """Torch's keys. goptim's options are only noted beside them, so that a load can warn if one is missing."""
        return checkpoints.with_options(super().state_dict(), self._changed_options())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a copy of a checkpoint from goptim, torch or DeepSpeed. Moments take this optimizer's `state_dtype`."""

        def seal(_: torch.optim.Optimizer, checkpoint: dict[str, Any]) -> dict[str, Any]:
            return checkpoints.sealed(checkpoint, self.param_groups, self._groups().settings)

        checkpoints.warn_of_dropped_options(state_dict, self.param_groups, list(NAMES - self._changed_options().keys()))
        # As the last hook, it sees what the user's hooks made of the checkpoint.
        with self.register_load_state_dict_pre_hook(seal):
            super().load_state_dict(state_dict)
        for param, settings in self._groups().each():
            if self.state.get(param):
                self._warn_of_hazards(param, settings)

    def __getstate__(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name in _PICKLED}
        return super().__getstate__() | own | {"_clock": self._clock | {"before": None}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        checkpoints.unseal(state["state"])
        super().__setstate__(state)
        self._clock["before"] = None
        if self.defaults.get("fused"):
            set_scales_itself(self, True)
