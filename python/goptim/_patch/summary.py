"""The table of what ran where, and the advice that follows from it."""

import os
from collections.abc import Iterator

from .._runtime import sizes
from . import allocator, findings, options, tally

_HEADER = ("what", "calls", "time", "share", "state", "where")
_LEAST_UNMOVED = 0.1  # of the sampled 16-bit weights
_LEAST_STEP_SHARE, _LEAST_TABLE_SHARE = 0.2, 0.5  # of the loop's time, and of the optimizer's weights


class Text(str):
    """A notebook and the interpreter's prompt show it as it would print."""

    def __repr__(self) -> str:
        return str.__str__(self)


def summary() -> str:
    """What has run where under `patch` in this process so far, as `goptim run` prints it at exit.

    Example:
        >>> import goptim, torch
        >>> weight = torch.ones(2, requires_grad=True)
        >>> weight.sum().backward()
        >>> with goptim.patch():
        ...     torch.optim.Adamax([weight]).step()
        >>> "torch.optim.Adamax" in goptim.summary()
        True
    """
    return Text(text("goptim"))


def text(speaker: str) -> str:
    """Each line names the speaker, since the lines of several processes may meet."""
    if "RANK" in os.environ:
        speaker = f"goptim (rank {os.environ['RANK']})"
    findings.measure_states()
    return "\n".join(f"{speaker}: {line}" for line in (*_table(), _memory(), *_advice()))


def _table() -> Iterator[str]:
    rows = list(_rows())
    if not rows:
        yield "No optimizer stepped in this process while goptim.patch() was on."
        return
    widths = [max(map(len, column)) for column in zip(_HEADER, *rows, strict=True)]
    for what, *numbers, where in (_HEADER, *rows):
        yield "  ".join([what.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), where])
    if _has_loop():
        yield f"Shares are of the {_duration(tally.loop.seconds())} from the first of these calls to the last."


def _rows() -> Iterator[tuple[str, ...]]:
    counts, seconds = dict(tally.counts), dict(tally.seconds)
    names = list(dict.fromkeys(entry.what for entry in counts))
    for name in sorted(names, key=lambda name: name not in findings.by_name):  # optimizers first
        state = findings.by_name[name].state_bytes if name in findings.by_name else None
        for entry in sorted((entry for entry in counts if entry.what == name), key=lambda entry: -counts[entry]):
            time = _duration(seconds[entry]) if entry in seconds else ""
            share = _percent(seconds[entry] / tally.loop.seconds()) if entry in seconds and _has_loop() else ""
            size = "" if state is None else sizes.in_words(state)
            calls = f"{counts[entry]:,}" if counts[entry] else ""
            yield name, calls, time, share, size, entry.kernel or f"left alone: {entry.reason}"
            state = None
    for name in list(tally.idle):
        if name not in names:
            yield name, "0", "", "", "", "no step, or only steps that torch.compile traced"


def _has_loop() -> bool:
    """Until something has come round again, the time between the calls is not that of an iteration."""
    return tally.loop.seconds() > 0 and max(dict(tally.counts).values()) > 1


def _memory() -> str:
    reused, obstacle = allocator.reused_bytes(), allocator.obstacle()
    if reused is None:
        return f"Freed memory was not reused: {obstacle or 'goptim.reuse_memory() was not called'}."
    amount = f"{sizes.in_words(reused)} of freed memory was reused"
    return f"{amount}, until {obstacle}." if obstacle else f"{amount}."


def _advice() -> Iterator[str]:
    for name, found in list(findings.by_name.items()):
        if found.replacement:
            yield f"{name} was left alone. {found.replacement}"
        if found.share_unmoved() >= _LEAST_UNMOVED:
            unmoved = f"{_percent(found.share_unmoved())} of a sample of its 16-bit weights did not move in a step"
            yield f"{name}: {unmoved}. {_cure(name, found)}"
        if found.tables and found.tables.share_of_weights >= _LEAST_TABLE_SHARE and _share(name) >= _LEAST_STEP_SHARE:
            shape, used = " x ".join(f"{size:,}" for size in found.tables.largest), _percent(found.tables.rows_used)
            yield (
                f"{name}: most of its step goes to embeddings (the largest is {shape}), where {used} of the sampled "
                "rows had a gradient. With sparse=True, and goptim's lazy=True or SparseAdam, only those would step."
            )


def _cure(name: str, found: findings.Findings) -> str:
    if found.is_lbfgs:  # neither goptim's class nor the patch has any rounding for it
        return "Those updates are lost to rounding. Keep the weights of LBFGS in float32."
    if found.is_goptims:
        return 'Those updates are lost to rounding. Its default, rounding="auto", keeps them.'
    if any(entry.what == name and entry.kernel for entry in dict(tally.counts)) and options.rounding() == "nearest":
        return 'Those updates are lost to rounding. Use --rounding stochastic, or patch(rounding="stochastic").'
    return "Unless it compensates, those updates are lost to rounding. goptim's own classes keep them."


def _share(name: str) -> float:
    seconds = sum(seconds for entry, seconds in dict(tally.seconds).items() if entry.what == name)
    return seconds / tally.loop.seconds() if _has_loop() else 0


def _duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.1f} ms" if seconds < 0.01 else f"{seconds * 1000:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 100 else f"{seconds:,.0f} s"


def _percent(share: float) -> str:
    return "<1%" if share < 0.005 else f"{share:.0%}"
