"""The private names of torch's that goptim uses. Only `torch_dispatch` and `torch_isa` have others."""

import ctypes
import dataclasses
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.nn.utils.clip_grad import _clip_grads_with_norm_, _get_total_norm, clip_grad_norm_
from torch.optim import optimizer as _optimizer_module
from torch.optim._adafactor import adafactor
from torch.optim._muon import muon
from torch.optim.optimizer import (
    _get_capturable_supported_devices,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)
from torch.utils._device import DeviceContext

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

EXTENSION_PATH = torch._C.__file__
HAS_OPENMP = torch._C.has_openmp
CLIPPING_FUNCTIONS: tuple[Any, ...] = (clip_grad_norm_, _get_total_norm, _clip_grads_with_norm_)
WRAPS_STEP = "_patch_step_function"  # the method by which each new optimizer has its class's step wrapped for hooks

capturable_devices = _get_capturable_supported_devices
flatten: Callable[[list[Tensor]], Tensor] = torch._utils._flatten_dense_tensors
has_storage = torch._C._has_storage
increment_versions = torch._C._increment_version
is_transform_wrapper = torch._C._functorch.is_functorch_wrapped_tensor
torch_adafactor = adafactor
torch_muon = muon
outside_graph = _disable_dynamo
outside_transforms = torch._C._DisableFuncTorch
queue_backward_callback = torch.autograd.Variable._execution_engine.queue_callback
running_backward_node = torch._C._current_autograd_node
running_backward_task = torch._C._current_graph_task_id

_LBFGS_NAMES = vars(sys.modules["torch.optim.lbfgs"])
_PROXY = torch._C._TorchDispatchModeKey.PROXY
_FAKE = torch._C._TorchDispatchModeKey.FAKE
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


class _Foreach:
    """`foreach.mul_` is `torch._foreach_mul_`: one operator for a whole list of tensors."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, f"_foreach_{name}")


foreach = _Foreach()


def is_tracing() -> bool:
    return bool(
        (torch._C._len_torch_dispatch_stack() and _has_tracing_mode())
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        or torch._C._is_tracing()
    )


def _has_tracing_mode() -> bool:
    return bool(torch._C._get_dispatch_mode(_PROXY) or torch._C._get_dispatch_mode(_FAKE))


def are_operators_watched() -> bool:
    """Whether a profiler, a tracer, a transform or a dispatch mode would see an operator that runs now."""
    return bool(torch._C._len_torch_dispatch_stack() or _is_profiling() or is_tracing() or is_transformed())


def _is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled or torch._C._autograd._profiler_enabled()


def is_observed(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a hook or a profiler watches the optimizer's steps."""
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or _is_profiling()
    )


def check_graph_capture(optimizer: torch.optim.Optimizer) -> None:
    """Raises torch's error if a graph is being captured without `capturable=True`. Newer versions renamed it."""
    check = getattr(optimizer, "_accelerator_graph_capture_health_check", None)
    (check or optimizer._cuda_graph_capture_health_check)()


def set_scales_itself(optimizer: torch.optim.Optimizer, scales: bool) -> bool:
    """Whether GradScaler hands its scale to the step, rather than unscaling first. Returns what held before."""
    before = bool(getattr(optimizer, "_step_supports_amp_scaling", False))
    vars(optimizer)["_step_supports_amp_scaling"] = scales
    return before


def mark_as_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Or schedulers warn that they run before the optimizer."""
    vars(optimizer)["_opt_called"] = True


def is_under_dynamo() -> bool:
    """Whether torch.compile is tracing this code, or would trace what it calls."""
    return torch.compiler.is_compiling() or torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None


def run_while_tracing(function: Callable[..., None]) -> Callable[..., None]:
    """As `torch.compiler.assume_constant_result`, without the seconds that importing the compiler takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def is_transformed() -> bool:
    """Whether vmap, grad or another transform of torch.func is running."""
    return torch._C._are_functorch_transforms_active()


def mode_of_the_program() -> str | None:
    """Names a mode that would see, and might change, the operators that run now. A default device is none."""
    if torch._C._len_torch_dispatch_stack():
        return "a TorchDispatchMode is active"
    for level in range(torch._C._len_torch_function_stack()):
        if not isinstance(torch._C._get_function_stack_at(level), DeviceContext):
            return "a TorchFunctionMode is active"
    return None


def is_lazy_zero(tensor: Tensor) -> bool:
    return tensor._is_zerotensor()


def is_locked_by_inference_mode(tensor: Tensor) -> bool:
    """Whether torch would refuse to write it in place: it was made in inference mode, which has since ended."""
    if not tensor.is_inference() or torch.is_inference_mode_enabled():
        return False
    try:
        return tensor._version < 0  # one that was only given such a tensor's data keeps its version counter
    except RuntimeError:
        return True


def preserves_dtypes_on_load() -> bool:
    """Whether `torch.optim.preserve_state_dtype_on_load` is in force. Older versions of torch lack it."""
    setting = getattr(_optimizer_module, "_preserve_state_dtype_on_load", None)
    return setting is not None and bool(setting.get())


def forget_accumulate_hooks(param: Tensor) -> None:
    """After `swap_tensors`, new hooks would go into a table that autograd no longer reads."""
    param._post_accumulate_grad_hooks = None  # type: ignore[assignment]


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and the values of a COO tensor, which the public methods give only once it is coalesced."""
    return tensor._indices(), tensor._values()


def inner_tensors(tensor: Tensor) -> list[Tensor]:
    """What a wrapper, such as a DTensor or a quantised tensor, holds its values in."""
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return [inner for name in names if isinstance(inner := getattr(tensor, name), Tensor)]


def is_fsdp1_shard(param: Tensor) -> bool:
    return "_fsdp_flattened" in param.__dict__


def shard_of(tensor: "DTensor") -> Tensor:
    shard = tensor._local_tensor
    if type(shard) is Tensor:
        return shard
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return shard.wait() if isinstance(shard, AsyncCollectiveTensor) else shard


def is_partial(tensor: "DTensor") -> bool:
    """Whether its shards are terms of a sum."""
    for placement in tensor._spec.placements:  # noqa: SIM110 (a generator would take as long as the rest)
        if placement.is_partial():
            return True
    return False


def shard_like(tensor: Any, model: "DTensor") -> Tensor | None:
    """The tensor's shard, if that holds the same elements of a whole as the model's does."""
    if type(tensor) is not type(model) and not isinstance(tensor, sys.modules["torch.distributed.tensor"].DTensor):
        return None
    spec, wanted = tensor._spec, model._spec
    if spec.placements != wanted.placements or not (spec.mesh is wanted.mesh or spec.mesh == wanted.mesh):
        return None
    shard = tensor._local_tensor
    return shard if type(shard) is Tensor else shard_of(tensor)


def with_shard(model: "DTensor", shard: Tensor, whole: Tensor) -> Tensor:
    """A DTensor with the model's placements. `from_local` would move a shard that is offloaded to the mesh's device."""
    from torch.distributed.tensor._dtensor_spec import TensorMeta

    spec = dataclasses.replace(model._spec, tensor_meta=TensorMeta(whole.shape, whole.stride(), shard.dtype))
    return type(model)(shard, spec, requires_grad=False)


def sharding_of(tensor: "DTensor") -> Any:
    """A hashable description with the `mesh`, the `placements` and the whole `shape`."""
    return tensor._spec


class FlatMethods(NamedTuple):
    """Those by which torch's LBFGS sees its parameters as one vector."""

    gradient: Callable[[], Tensor]
    copy: Callable[[], list[Tensor]]
    move: Callable[[Any, Tensor], None]  # by a length, along a direction
    evaluate_along: Callable[..., tuple[float, Tensor]]  # the closure, after such a move from a copy, which it restores


def flat_methods(of: torch.optim.LBFGS) -> FlatMethods:
    return FlatMethods(of._gather_flat_grad, of._clone_param, of._add_grad, of._directional_evaluate)


def replaces_flat_methods(optimizer: torch.optim.LBFGS) -> bool:
    methods = (*flat_methods(optimizer), optimizer._set_param, optimizer._numel)
    return any(getattr(method, "__globals__", None) is not _LBFGS_NAMES for method in methods)


def lbfgs_params(optimizer: torch.optim.LBFGS) -> list[Tensor]:
    """Those that it steps. A copy or a pickle of torch's class has lost them."""
    return getattr(optimizer, "_params", [])


def restore_lbfgs_params(optimizer: torch.optim.LBFGS) -> None:
    optimizer._params, optimizer._numel_cache = optimizer.param_groups[0]["params"], None


def strong_wolfe() -> Callable[..., tuple[float, Tensor, Any, int]]:
    """Torch's line search, or what a program has put in its place."""
    return _LBFGS_NAMES["_strong_wolfe"]  # type: ignore[no-any-return]


class Layout(NamedTuple):
    """Where torch keeps three things that its stable C shim does not show."""

    impl_offset: int  # in a tensor's Python object: the address of its TensorImpl
    negative_offset: int  # in a TensorImpl: the byte that marks a lazily negated view
    negative_mask: int
    tracked_offset: int  # likewise: the byte with bits that an inference tensor lacks
    tracked_mask: int


_WORD = ctypes.sizeof(ctypes.c_void_p)
_FURTHEST_FLAG = 512


def probe_layout() -> Layout | None:
    """Finds the layout by experiment, rather than by assuming a version's. None if the experiment fails."""
    probe = torch.empty(1, device="cpu")
    try:
        impl_offset, negative_bit = _impl_offset(probe), _negative_bit(probe)
    except AttributeError:
        return None
    if impl_offset is None or negative_bit is None:
        return None
    tracked_bits = _tracked_bits(negative_bit[0])
    return None if tracked_bits is None else Layout(impl_offset, *negative_bit, *tracked_bits)


def _tracked_bits(negative_offset: int) -> tuple[int, int] | None:
    """They are dispatch keys, and so lie in the same word as the negative bit."""
    with torch.inference_mode(False):
        tracked = torch.empty(1, device="cpu")
    with torch.inference_mode():
        untracked = torch.empty(1, device="cpu")
    word = negative_offset - negative_offset % _WORD
    for offset in range(word, word + _WORD):
        with_bits, without = (ctypes.c_ubyte.from_address(probe._cdata + offset) for probe in (tracked, untracked))
        mask = with_bits.value & ~without.value
        if mask:
            return offset, mask
    return None


def _impl_offset(probe: Tensor) -> int | None:
    for offset in range(0, Tensor.__basicsize__, _WORD):
        if ctypes.c_void_p.from_address(id(probe) + offset).value == probe._cdata:
            return offset
    return None


def _negative_bit(probe: Tensor) -> tuple[int, int] | None:
    for offset in range(_FURTHEST_FLAG):
        byte = ctypes.c_ubyte.from_address(probe._cdata + offset)
        torch._C._set_neg(probe, False)
        plain = byte.value
        torch._C._set_neg(probe, True)
        mask = byte.value & ~plain
        if mask.bit_count() == 1:
            return offset, mask
    return None
