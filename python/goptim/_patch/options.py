"""What `patch` was asked for. The command line reads it before torch is imported."""

ROUNDINGS = ("nearest", "stochastic")

widens_products = False
_rounding = "nearest"


def rounding() -> str:
    """How patched steps round 16-bit results."""
    return _rounding


def set_rounding(rounding: str) -> None:
    global _rounding
    _rounding = rounding
