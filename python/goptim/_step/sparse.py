"""Which sparse gradients a step takes, and what they hold."""

import torch
from torch import Tensor

from .._runtime.library import Refusal, Row
from .._runtime.rules import COUNTER
from .._runtime.tensors import PLAIN_TYPES, Clear, is_dtensor
from .._runtime.torch_private import sparse_parts
from .._state import formats, slots
from .._state.floats import State, real_view
from .._state.settings import Settings, Sparse

_CPU = torch.device("cpu")
_LAZY = "with lazy=True, a sparse gradient steps only its rows, weight decay included"
_REMEDY = f" ({_LAZY})"


def refusal(param: Tensor, grad: Tensor, settings: Settings) -> str | None:
    """Why a parameter cannot step with a gradient of this layout. The weight stands in for one that is to come."""
    if grad.layout == torch.strided:
        return (grad is not param and settings.family.dense_error) or None
    sparse = settings.sparse()
    if sparse is Sparse.REFUSED:
        offered = settings.rule.lazy and not settings.guest and "lazy" not in settings.family.lacks
        return settings.family.sparse_error + _REMEDY * offered
    if not grad.is_sparse:
        return f"the gradient has layout {grad.layout}, but must be dense or torch.sparse_coo"
    if is_dtensor(param) or is_dtensor(grad):
        return "a DTensor cannot step with a sparse gradient"
    if settings.offloads(param):
        return "offload=True cannot work here: the gradient is sparse"
    if grad.shape != param.shape:
        return f"the gradient has shape {list(grad.shape)}, but the weight has shape {list(param.shape)}"
    if sparse is Sparse.EVERY_ROW and (state_dtype := settings.options.state_dtype) not in (None, param.dtype):
        return f"state_dtype={state_dtype} needs lazy=True: torch's sparse momentum has the weight's dtype"
    if param.layout != torch.strided and not is_torchs_own(settings):
        return f"the weight has layout {param.layout}, but must be dense"
    return _split_block(param, grad, settings)


def _split_block(param: Tensor, grad: Tensor, settings: Settings) -> str | None:
    block = max((formats.wanted(slot, param, settings).block for slot in settings.rule.slots), default=1)
    if block == 1 or (width := real_view(param).shape[grad.sparse_dim() :].numel()) % block == 0:
        return None
    return (
        f"state_dtype={settings.options.state_dtype} needs rows of a multiple of {block} elements for a sparse "
        f"gradient, not {width}: use bfloat16"
    )


def worded(reason: str, position: int, settings: Settings) -> Refusal:
    """A refusal that torch also makes has exactly its message, and any remedy as the cause."""
    words = reason.removesuffix(_REMEDY)
    if words and words in (settings.family.sparse_error, settings.family.dense_error):
        return Refusal(words, remedy="" if words == reason else _LAZY)
    return Refusal(reason, position)


def torch_reason(param: Tensor, grad: Tensor, settings: Settings) -> str | None:
    """Why no kernel takes a sparse gradient, whatever its values are."""
    if settings.sparse() is Sparse.EVERY_ROW:
        return "with a sparse gradient, momentum moves every row seen so far, unless lazy=True"
    if type(grad) not in PLAIN_TYPES:
        return f"the gradient is a {type(grad).__name__}, a subclass that goptim does not know"
    return "the gradient is sparse, which Metal's kernels do not take" if param.is_mps else None


def is_torchs_own(settings: Settings) -> bool:
    """Whether torch's path hands the sparse gradient itself to torch, rather than the rows that it names."""
    return settings.sparse() is Sparse.EVERY_ROW or not (settings.options.lazy or settings.rule.slots)


def parts(grad: Tensor) -> tuple[Tensor | None, Tensor]:
    """The indices, if the gradient is sparse, and the values, both as they stand."""
    return sparse_parts(grad) if grad.is_sparse else (None, grad)


def split_row(row: Row) -> Row | None:
    """The row with its sparse gradient's values and indices apart, if that is a plain tensor on the CPU."""
    grad = row.grad
    if type(grad) is not Tensor or not grad.is_cpu or grad.shape != row.weight.shape:
        return None
    indices, values = sparse_parts(grad)
    return Row(row.position, row.weight, values, row.state, indices=indices)


def summed(grad: Tensor) -> Tensor:
    """The gradient with each row once. As in the kernels, the sums have at least 32 bits."""
    return grad.to(torch.promote_types(grad.dtype, torch.float32)).coalesce()


def conformed(state: State, param: Tensor, grad: Tensor, settings: Settings, clear: Clear) -> State:
    """`slots.conformed`, except that torch's sparse momentum stays as sparse as the gradients so far."""
    if not (grad.is_sparse and settings.sparse() is Sparse.EVERY_ROW):
        return slots.conformed(state, param, settings, clear=clear)
    (key,) = settings.rule.slot_names
    return state | {key: torch.zeros_like(grad, dtype=param.dtype) if state.get(key) is None else state[key]}


def counted(state: State) -> State:
    """Counts a step in state whose counter is an int. Returns the state that takes the step, with a tensor there."""
    taken = state[COUNTER]
    state[COUNTER] = taken + 1
    return state | {COUNTER: torch.scalar_tensor(taken, dtype=torch.int64, device=_CPU)}
