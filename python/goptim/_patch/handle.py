"""`goptim.patch`, and the handle that undoes it."""

import contextlib
import threading

from . import clipping, deepspeed, optimizers

_INSTALLERS = (optimizers.install, clipping.install, deepspeed.install)

_lock = threading.Lock()
_handles: set["PatchHandle"] = set()
_undo = contextlib.ExitStack()


class PatchHandle:
    """What `goptim.patch` returns. As a context manager, it calls `remove` on the way out."""

    def remove(self) -> None:
        """Restores torch's code, once every call of `patch` has been undone. A second call does nothing."""
        with _lock:
            _handles.discard(self)
            if not _handles:
                _undo.close()

    def __enter__(self) -> "PatchHandle":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def patch() -> PatchHandle:
    """Makes `torch.optim`'s classes and `torch.nn.utils.clip_grad_norm_` use goptim's kernels, in the whole process.

    It reaches optimizers that exist already, and those that a framework or a subclass makes. The classes, their
    state, their pickles and their hooks stay torch's. A step that no kernel can take runs torch's own code, with no
    warning: `goptim.explain` says which ones do. DeepSpeed's CPU optimizers that are made from now on use them too.

    Example:
        >>> import goptim, torch
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = torch.optim.AdamW([weight])
        >>> with goptim.patch():
        ...     goptim.explain(optimizer)[0].backend == goptim.info().isa
        True
    """
    global _undo
    handle = PatchHandle()
    with _lock:
        if not _handles:
            with contextlib.ExitStack() as undo:
                for install in _INSTALLERS:
                    undo.callback(install())
                _undo = undo.pop_all()
        _handles.add(handle)
    return handle
