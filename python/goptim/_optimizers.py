"""The names under which optimizers pickled by earlier releases look for their classes."""

from ._optim.adam import Adam, AdamW, CPUAdam
from ._optim.adamax import Adamax

__all__ = ["Adam", "AdamW", "Adamax", "CPUAdam"]
