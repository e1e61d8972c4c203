"""A strict simulated accelerator: its queues run as late as is legal, or in a seeded random order.

Its tensors say that they are on `lazy:N`, a device type that every build of torch knows and that autograd accepts.
Each operator on them only joins the current stream's queue. Until it runs, its outputs hold poison, and so does
memory that is freed while another stream may still use it.
"""

import collections
import contextlib
import random
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
TYPE = "lazy"


def poison(memory):
    """Every byte set is a NaN in each float format."""
    memory.untyped_storage().fill_(255)


class Event:
    def __init__(self, stream):
        self.stream = stream
        self.position = stream.queued
        self.follows = stream.follows | {stream: stream.queued}

    def synchronize(self):
        self.stream.simulator.host_waits += 1
        self.stream.run_until(self.position)


class Stream:
    def __init__(self, simulator, device):
        self.simulator, self.device = simulator, device
        self.queue = collections.deque()
        self.queued = self.done = 0
        self.follows = {}  # for each other stream, how many of its tasks come before whatever is queued next
        simulator.streams.append(self)

    def submit(self, task):
        self.queue.append(task)
        self.queued += 1
        self.simulator.drift()

    def record_event(self):
        self.simulator.set_device_back()
        return Event(self)

    def wait_event(self, event):
        self.simulator.set_device_back()
        for stream, position in event.follows.items():
            self.follows[stream] = max(position, self.follows.get(stream, 0))
        self.submit(lambda: event.stream.run_until(event.position))

    def run_until(self, position):
        with _disable_current_modes(), torch.no_grad():
            while self.done < position:
                self.queue.popleft()()
                self.done += 1


class Allocation:
    """Lives as long as any tensor on its memory. Queued tasks hold the memory alone, as a real device's do."""

    def __init__(self, memory, stream):
        self.last_use = {}
        simulator = stream.simulator
        simulator.allocated += memory.untyped_storage().nbytes()
        simulator.peak = max(simulator.peak, simulator.allocated)
        weakref.finalize(self, free, memory, stream, self.last_use).atexit = False


def free(memory, owner, last_use):
    """The allocator hands freed memory straight to the stream that allocated it, without regard to any other."""
    owner.simulator.allocated -= memory.untyped_storage().nbytes()
    for stream, position in last_use.items():
        if stream is not owner and position > max(stream.done, owner.follows.get(stream, 0)):
            owner.simulator.freed_in_flight += 1
            with _disable_current_modes():
                poison(memory)


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, memory, device, allocation):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, memory.shape, memory.stride(), memory.storage_offset(), dtype=memory.dtype, device=device
        )
        torch._C._set_conj(tensor, memory.is_conj())
        torch._C._set_neg(tensor, memory.is_neg())
        tensor.memory, tensor.allocation = memory, allocation
        return tensor

    def __repr__(self):
        return f"DeviceTensor({list(self.shape)}, {self.dtype}, {self.device})"

    def __deepcopy__(self, memo):
        twin = self.detach().clone()
        return torch.nn.Parameter(twin, self.requires_grad) if isinstance(self, torch.nn.Parameter) else twin

    def data_ptr(self):
        return self.memory.data_ptr()

    def untyped_storage(self):
        return self.memory.untyped_storage()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return Simulator.active.dispatch(func, args, kwargs or {})


def memory_of(tree):
    return tree_map_only(DeviceTensor, lambda tensor: tensor.memory, tree)


class Simulator(TorchDispatchMode):
    """Stands in for `goptim._step.offload.link.Link`. Inside it, tensors can be made on and moved to the device."""

    active = None

    def __init__(self, seed=None, pinnable=float("inf")):
        """Without a seed, nothing runs until something waits for it. `pinnable` limits pinned memory, in bytes."""
        super().__init__()
        self.random = None if seed is None else random.Random(seed)
        self.pinnable, self.capturing = pinnable, False
        self.streams, self.current, self.operators = [], {}, []
        self.current_device, self.contexts = torch.device(TYPE, 0), set()
        self.pinned_bytes = self.allocated = self.peak = self.host_waits = self.freed_in_flight = 0

    @contextlib.contextmanager
    def running(self):
        lifted = torch._C._only_lift_cpu_tensors()
        torch._C._set_only_lift_cpu_tensors(True)  # or torch.tensor() would ask the real back end for memory
        Simulator.active = self
        try:
            with self:
                yield self
        finally:
            torch._C._set_only_lift_cpu_tensors(lifted)

    def reaches(self, tensor):
        return type(tensor) is DeviceTensor

    def is_capturing(self, device):
        return self.capturing in (True, device)

    def set_device_back(self):
        """Torch's calls on a stream or an event end so, which gives the current device a context."""
        self.contexts.add(self.current_device)

    @contextlib.contextmanager
    def as_current(self, device):
        before, self.current_device = self.current_device, device
        try:
            yield
        finally:
            self.current_device = before

    def pinned(self, size):
        rounded = 1 << (size - 1).bit_length()
        if self.pinned_bytes + rounded > self.pinnable:
            raise RuntimeError("out of pinned memory")
        self.pinned_bytes += rounded
        return torch.full((size,), 255, dtype=torch.uint8)

    def current_stream(self, device):
        if device not in self.current:
            self.current[device] = Stream(self, device)
        return self.current[device]

    def new_stream(self, device):
        return Stream(self, device)

    def copy(self, stream, targets, sources):
        with self.on(stream):
            for target, source in zip(targets, sources, strict=True):
                assert stream.device in (target.device, source.device)
                target.copy_(source, non_blocking=True)
        self.set_device_back()

    @contextlib.contextmanager
    def on(self, stream):
        before = self.current_stream(stream.device)
        self.current[stream.device] = stream
        try:
            yield
        finally:
            self.current[stream.device] = before

    def drift(self):
        """Lets some streams get ahead."""
        while self.random and self.random.random() < 0.4:
            stream = self.random.choice(self.streams)
            stream.run_until(self.random.randint(stream.done, stream.queued))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # DTensor is working out shapes
            return func(*args, **kwargs or {})
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        return self.dispatch(func, args, kwargs or {})

    def dispatch(self, func, args, kwargs):
        leaves = tree_leaves((args, kwargs))
        inputs = [leaf for leaf in leaves if isinstance(leaf, DeviceTensor)]
        target = kwargs.get("device") or (inputs[0].device if inputs else torch.device("cpu"))
        if not inputs and target.type != TYPE:
            return func(*args, **kwargs)
        if target.type == TYPE:
            target = torch.device(TYPE, target.index or 0)
            kwargs = kwargs | {"device": torch.device("cpu")} if "device" in kwargs else kwargs

        def run():
            return func(*plain_args, **plain_kwargs)

        plain_args, plain_kwargs = memory_of((args, kwargs))
        if func.is_view or func is aten._unsafe_view.default:
            return tree_map_only(torch.Tensor, lambda view: DeviceTensor(view, target, args[0].allocation), run())
        if target.type != TYPE and func is not aten._to_copy.default:
            return run()  # like empty_like, it reads no values
        if func not in (aten.copy_.default, aten._to_copy.default, aten._foreach_copy_.default):
            devices = {
                leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor) and (leaf.dim() or not leaf.is_cpu)
            }
            if len(devices) > 1:
                raise RuntimeError(f"{func} expected all tensors to be on the same device, but found {devices}")

        self.operators.append(func)
        stream = self.current_stream(inputs[0].device if inputs else target)
        if func._schema.is_mutable:
            self._submit(stream, run, inputs)
            if self._blocks(func, args, kwargs):
                stream.record_event().synchronize()
            return kwargs.get("out", args[0]) if func._schema.returns else None
        if target.type != TYPE or self._blocks(func, args, kwargs) or torch.Tag.data_dependent_output in func.tags:
            stream.record_event().synchronize()
            if target.type != TYPE:
                return run()
            return tree_map_only(torch.Tensor, lambda out: DeviceTensor(out, target, Allocation(out, stream)), run())
        return self._queue_new_outputs(stream, run, inputs)

    @staticmethod
    def _blocks(func, args, kwargs):
        """A copy between the host and the device, or between devices, waits unless it is told not to."""
        if func is aten._to_copy.default:
            return "device" in kwargs and not kwargs.get("non_blocking")
        if func is aten.copy_.default:
            return args[0].device != args[1].device and not (args[2:] and args[2])
        return False

    def _submit(self, stream, task, tensors):
        for tensor in tensors:
            tensor.allocation.last_use[stream] = stream.queued + 1
        stream.submit(task)

    def _queue_new_outputs(self, stream, run, inputs):
        outputs = run()  # on whatever the memory holds now, and only for the shapes
        memories = [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, torch.Tensor)]
        for memory in memories:
            poison(memory)

        def fill():
            results = [leaf for leaf in tree_leaves(run()) if isinstance(leaf, torch.Tensor)]
            for memory, result in zip(memories, results, strict=True):
                memory.copy_(result)

        wrapped = tree_map_only(torch.Tensor, lambda m: DeviceTensor(m, stream.device, Allocation(m, stream)), outputs)
        self._submit(stream, fill, inputs + [leaf for leaf in tree_leaves(wrapped) if isinstance(leaf, DeviceTensor)])
        return wrapped
