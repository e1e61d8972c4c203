"""Reads the state that bitsandbytes' Adam, AdamW and Lion save, without that package.

Its moments are `state1` and `state2`. An 8-bit one is a code for each element, which indexes a table (`qmap1`), and a
factor for each block of elements in row-major order (`absmax1`).
"""

import warnings

import torch
from torch import Tensor

from .._runtime.rules import COUNTER
from . import formats
from .floats import State, StateError
from .pieces import Values, flat
from .settings import Group, Settings

_NESTED = "__bnb_optimizer_quant_state__"  # where newer releases put the tensors
_RULES = {"adam": ("1", "2"), "lion": ("1",)}  # the numbers of each rule's moments
_BLOCKS = (256, 2048)  # older releases had the larger
_CODES = 256
_MOST_DAMPENING = 0.9  # that a run is likely to have, unless its momentum is higher. Lion's second beta is near 0.99


def _tensors(state: State) -> State:
    tensors: State = state.get(_NESTED, state)
    return tensors


def is_theirs(state: State) -> bool:
    return "state1" in _tensors(state)


def is_8_bit(state: State) -> bool:
    return getattr(_tensors(state).get("state1"), "dtype", None) == torch.uint8


def followed(group: Group) -> Group:
    """Its Adam decouples weight decay, as its AdamW does."""
    return group | {"decoupled_weight_decay": True} if "decoupled_weight_decay" in group else group


def translated(saved: State, param: Tensor, settings: Settings, defaults: Group) -> State:
    """The same moments under our keys, in new tensors of the format that the options ask for."""
    tensors, rule = _tensors(saved), settings.rule
    numbers = tuple(number for number in "12" if f"state{number}" in tensors)
    betas = settings.group.get("betas", ())
    # LAMB and LARS keep a norm, and AdEMAMix has three betas. With one moment, Adagrad and RMSprop have an eps, and
    # SGD without dampening has no second beta.
    is_other = "unorm_vec" in tensors or len(betas) != 2
    is_other = is_other or (len(numbers) == 1 and (betas[1] == 0 or settings.group.get("eps", 0) != 0))
    if is_other or numbers != _RULES.get(rule.name):
        raise StateError(
            f"its state is from a rule of bitsandbytes that is not this {settings.family.name}'s. Only checkpoints of "
            "its Adam, AdamW and Lion load, each into the same rule, and without amsgrad"
        )
    # Its SGD saves the momentum and the dampening as betas, and nothing else that Lion does not.
    if len(numbers) == 1 and betas[1] <= max(betas[0], _MOST_DAMPENING) and betas[1] != defaults["betas"][1]:
        raise StateError(
            f"its state may be from bitsandbytes' SGD, with a dampening of {betas[1]}. If it is Lion's, pass "
            f"betas={tuple(betas)} to this optimizer's constructor"
        )
    state: State = {COUNTER: int(saved[COUNTER])} if rule.counter else {}
    for slot, number in zip(rule.slots, numbers, strict=True):
        state |= formats.wanted(slot, param, settings).encoded(_moment(tensors, number), slot, param)
    return state


def _in_the_weights_order(strided: Tensor) -> Tensor:
    """Its CPU code follows a moment's strides. Its GPU kernels ignore them, and walk the memory as row-major."""
    if not strided.is_cpu:
        return strided.as_strided(strided.shape, torch.empty(strided.shape, device="meta").stride())
    warnings.warn(
        "bitsandbytes' moments of a weight that was not contiguous, as with channels_last, are read as its CPU code "
        "keeps them. If the run was on a GPU, where it keeps another order, load the checkpoint onto a GPU instead",
        stacklevel=2,
    )
    return strided


def _moment(tensors: State, number: str) -> Values:
    codes, table, factors = (tensors.get(name + number) for name in ("state", "qmap", "absmax"))
    if not isinstance(codes, Tensor):
        raise StateError(f"bitsandbytes' state{number} is a {type(codes).__name__}, not a tensor")
    codes = codes if codes.is_contiguous() else _in_the_weights_order(codes)
    if codes.is_floating_point() and table is None:
        return Values.of(codes)
    if not (codes.dtype == torch.uint8 and isinstance(table, Tensor) and isinstance(factors, Tensor)):
        raise StateError(f"bitsandbytes' 8-bit state{number} must be uint8, with qmap{number} and absmax{number}")
    block = next((size for size in _BLOCKS if factors.shape == (-(-codes.numel() // size),)), None)
    if block is None or table.shape != (_CODES,):
        raise StateError(f"bitsandbytes' qmap{number} or absmax{number} has the wrong size for state{number}")
    table, factors = table.to(codes.device, torch.float32), factors.to(codes.device, torch.float32)

    def read(first: int, stop: int) -> Tensor:
        spread = factors[first // block : -(-stop // block)].repeat_interleave(block)
        return table[flat(codes, first, stop).int()] * spread[: stop - first]

    return Values(codes, read)
