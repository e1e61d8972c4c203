"""An optimizer's checkpoints, pickles and copies."""

from typing import Any

from torch import Tensor

from .._runtime.torch_private import set_scales_itself
from .._state import checkpoints, slots
from .._state.note import Checkpoint, Note, evident_options, note_of, with_note
from .._state.options import NAMES
from .._state.settings import Settings
from .._step.route import Work
from . import frameworks, hazards
from .restoring import Restoring

_PICKLED = (*NAMES, "_restored", "skipped_steps", "_moments_like_weight")


class Saving(Restoring):
    def _warn_of_hazards(self, param: Tensor, settings: Settings) -> None:
        hazards.warn(param, settings, vars(self).setdefault("_hazards", set()))

    def state_dict(self) -> Checkpoint:
        """Torch's keys. goptim's options, and the count that keys its noise, are noted in attributes beside them."""
        with self.register_state_dict_post_hook(lambda _, saved: checkpoints.unfuse_8_bit_groups(saved), prepend=True):
            checkpoint = super().state_dict()
        for wrapper in frameworks.consolidating(self):
            checkpoints.unfuse_groups_of_wrapper(wrapper, self._groups().settings)
        counts = any(_noise_takes_the_count(param, settings, self.state) for param, settings in self._groups().each())
        # State that was filled in keeps its formats at the first step, and so must at a load.
        evident = {} if self._pristine else evident_options(checkpoints.held_by(self))
        return with_note(checkpoint, self._options(), evident, self._clock["count"] if counts else None)

    def load_state_dict(self, state_dict: Checkpoint) -> None:
        """Loads a copy of a checkpoint, and restores each of goptim's options that was not given, except `offload`.

        Moments take this optimizer's `state_dtype`. A load that fails changes nothing.
        """
        note = note_of(state_dict)
        before = self.state, self.param_groups, self._restored, self._clock["count"]
        try:
            # As the last hook, it sees what the user's hooks made of the checkpoint.
            with self.register_load_state_dict_pre_hook(lambda _, checkpoint: self._adopt(checkpoint, note)):
                super().load_state_dict(state_dict)
            for param, settings in self._groups().each():
                if self.state.get(param):
                    self._warn_of_hazards(param, settings)
        except BaseException:
            self.state, self.param_groups, self._restored, self._clock["count"] = before
            raise

    def _adopt(self, checkpoint: Checkpoint, note: Note | None) -> Checkpoint:
        """Takes on the note, and returns what torch's loader is to load."""
        if not checkpoints.fits(checkpoint, self.param_groups):
            return checkpoint  # for torch to refuse
        # Without a note, the program may have taken its groups from the very optimizer that saved.
        groups = checkpoints.merged_groups(checkpoint, self, self._given_keys if note else ())
        evident = evident_options(checkpoint)
        self._restore({**evident, **note.options} if note else {**self._restored, **evident}, groups)
        if note and note.iterations is not None:
            self._clock["count"] = note.iterations
        return checkpoints.sealed(checkpoint, groups, self._groups().settings, self.defaults)

    def __getstate__(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name in _PICKLED}
        return super().__getstate__() | own | {"_clock": self._clock | {"before": None}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        checkpoints.unseal(state["state"])
        super().__setstate__(state)
        self._clock["before"], self._pristine = None, False
        if self.defaults.get("fused"):
            set_scales_itself(self, True)


def _noise_takes_the_count(param: Tensor, settings: Settings, states: dict[Tensor, Any]) -> bool:
    """Whether the parameter rounds at random, and has no counter of its own that a step could read."""
    if settings.rule.counter and slots.scalar_device(param, settings).type == "cpu":
        return False
    return Work(0, param, param, states.get(param) or {}, settings).is_noisy()
