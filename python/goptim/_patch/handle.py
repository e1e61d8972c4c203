"""`goptim.patch`, and the handle that undoes it."""

import contextlib
import threading

from .._runtime import forks
from . import adopted, bystanders, clipping, deepspeed, dropout, late_clipping, lbfgs, optimizers, options, products

_INSTALLERS = (
    optimizers.install,
    adopted.install,
    lbfgs.install,
    bystanders.install,
    clipping.install,
    late_clipping.install,
    deepspeed.install,
    products.install,
    dropout.install,
)

_lock = threading.Lock()
_handles: dict["PatchHandle", str] = {}  # each with its rounding
_undo = contextlib.ExitStack()


class PatchHandle:
    """What `goptim.patch` returns. As a context manager, it calls `remove` on the way out."""

    def remove(self) -> None:
        """Restores torch's code, once every call of `patch` has been undone. A second call does nothing."""
        with _lock:
            _handles.pop(self, None)
            _choose_rounding()
            if not _handles:
                _undo.close()

    def __enter__(self) -> "PatchHandle":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def patch(rounding: str = "nearest") -> PatchHandle:
    """Makes `torch.optim`'s classes and `torch.nn.utils.clip_grad_norm_` use goptim's kernels, in the whole process.

    It reaches optimizers that exist already, and those that a framework or a subclass makes. The classes, their
    state, their pickles and their hooks stay torch's. A step that no kernel can take runs torch's own code, with no
    warning: `goptim.explain` says which ones do. DeepSpeed's CPU optimizers that are made from now on use them too.
    On a CPU that has no instructions for them, bfloat16 and float16 products compute in float32 and round once.
    Dropout's masks are drawn sooner, with the same bits.

    With `rounding="stochastic"`, 16-bit weights keep their small updates on average, and their state gains no key.
    That holds until this handle is removed, whatever other calls of `patch` ask for.

    Example:
        >>> import goptim, torch
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = torch.optim.AdamW([weight])
        >>> with goptim.patch():
        ...     goptim.explain(optimizer)[0].backend == goptim.info().isa
        True
    """
    global _undo
    if rounding not in options.ROUNDINGS:
        raise ValueError(f"Invalid rounding: {rounding!r}. Use {' or '.join(map(repr, options.ROUNDINGS))}")
    handle = PatchHandle()
    forks.end_team_before_forks()
    with _lock:
        if not _handles:
            with contextlib.ExitStack() as undo:
                for install in _INSTALLERS:
                    undo.callback(install())
                _undo = undo.pop_all()
        _handles[handle] = rounding
        _choose_rounding()
    return handle


def _choose_rounding() -> None:
    options.set_rounding("stochastic" if "stochastic" in _handles.values() else "nearest")
