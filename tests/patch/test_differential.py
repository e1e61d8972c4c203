"""Seeded programs end the same under `patch` as without it: in weights, state, groups and exceptions."""

import copy
import inspect
import math
import random
import warnings

import numpy as np
import pytest
import torch
from patched import CLASSES, class_named, examples, made, steps_taken

import goptim
from support import Subclass, params_of, through_disk

STEPS = 4
DTYPES = [torch.float32] * 4 + [torch.float64, torch.bfloat16, torch.float16, torch.complex64]
LAYOUTS = [
    lambda values: values,
    lambda values: values.t().contiguous().t() if values.dim() == 2 else values,
    lambda values: torch.stack([values, values], -1)[..., 0],
]


def plain(base):
    return base


def inheriting(base):
    return type("Inheriting", (base,), {})


def counting_in_the_state(base):
    class Counting(base):
        def step(self, closure=None):
            loss = super().step(closure)
            for state in filter(None, self.state.values()):
                state["compensation"] = state.get("compensation", 0) + 1
            return loss

    return Counting


def with_attributes_of_its_own(base):
    return type("Attributes", (base,), {"rounding": "up", "max_grad_norm": 1e-9, "grad_scale": 4.0})


SUBCLASSES = [plain] * 4 + [inheriting, counting_in_the_state, with_attributes_of_its_own]


class Program:
    def __init__(self, name, seed):
        self.name, self.choose = name, random.Random(seed).choice
        self.generator = torch.Generator().manual_seed(seed)
        cls, options = class_named(name), dict(self.choose(examples(name)))
        speeds = [{}, {}, *({key: True} for key in ("foreach", "fused") if key in inspect.signature(cls).parameters)]
        options |= self.choose(speeds)
        # Torch's fused kernels take neither complex numbers nor gaps.
        self.dtypes, self.layouts = (DTYPES[:-1], LAYOUTS[:1]) if "fused" in options else (DTYPES, LAYOUTS)
        dtype = self.choose(self.dtypes)
        self.dtypes = [dtype.to_real() if name == "torch.SparseAdam" else dtype] * 5
        if name != "timm.Lamb":  # its own step raises for a scalar weight beside a wider one, where ours goes on
            self.dtypes.append(torch.float32)
        if not options.get("relative_step", "relative_step" in inspect.signature(cls).parameters):
            options.setdefault("lr", 0.01)
        groups = [{"params": [self.new_param() for _ in range(count)]} for count in self.choose([[3], [2, 1]])]
        self.optimizer = made(self.choose(SUBCLASSES)(cls), groups, **options)
        self.arguments, self.log = (), []

    def drawn(self, shape, dtype):
        """Far from 0, so that nothing underflows in 16 bits."""
        sizes = 0.5 + torch.rand(shape, generator=self.generator, dtype=torch.promote_types(dtype, torch.float32))
        return (sizes * (2 * torch.randint(2, shape, generator=self.generator) - 1)).to(dtype)

    def new_param(self):
        shapes = [(3, 5), (6, 2)] + [(), (7,), (2, 3, 4)] * (self.name != "torch.Muon")
        values = self.drawn(self.choose(shapes), self.choose(self.dtypes))
        return torch.nn.Parameter(self.choose(self.layouts)(values))

    @property
    def group(self):
        return self.optimizer.param_groups[-1]

    @property
    def param(self):
        return params_of(self.optimizer)[-1]

    @property
    def state(self):
        return self.optimizer.state[self.param]

    def set_grads(self):
        for param in params_of(self.optimizer):
            grad = self.choose(self.layouts)(self.drawn(param.shape, param.dtype))
            param.grad = grad.to_sparse() if self.name == "torch.SparseAdam" else grad

    def step(self, event):
        self.set_grads()
        self.arguments = ()
        try:
            if event:
                event(self)
            outcome = self.optimizer.step(*self.arguments)
        except Exception as error:
            outcome = (type(error), str(error))
        params, states = params_of(self.optimizer), self.optimizer.state
        groups = [{**group, "params": None} for group in self.optimizer.param_groups]
        tensors = [(param.data, states.get(param) or None) for param in params]
        return {"outcome": outcome, "log": self.log, "groups": groups, "tensors": tensors}


def converted(convert, *keys):
    def event(program):
        for key in keys:
            if isinstance(value := program.group.get(key), float | tuple):
                program.group[key] = convert(value)

    return event


def updated(**items):
    return lambda program: program.group.update(items)


def foreign(**items):
    return lambda program: program.group.update(items | program.group)


def with_grad(make):
    return lambda program: setattr(program.param, "grad", make(program.param.grad))


def without_a_key(program):
    del program.group[program.choose(sorted(program.group.keys() & {"eps", "weight_decay", "maximize", "lr"}))]


def without_some_state(program):
    program.state.pop(program.choose([*sorted(program.state), "absent"]), None)


def with_python_counters(program):
    if "step" in program.state:
        program.state["step"] = float(program.state["step"])


def with_a_later_count(program):
    if "step" in program.state:
        program.state["step"] += 5000


def with_a_closure(program):
    def closure():
        program.log.append(torch.is_grad_enabled())
        program.set_grads()
        return 7

    program.arguments = (closure,)


def with_a_failing_closure(program):
    program.arguments = (lambda: 1 / 0,)


def with_hooks(program):
    program.optimizer.register_step_pre_hook(lambda *_: program.log.append("before"))
    program.optimizer.register_step_post_hook(lambda *_: program.log.append("after"))


def with_an_eps_for_each_element(program):
    if isinstance(program.group.get("eps"), float):
        program.optimizer.add_param_group({"params": [param := program.new_param()]})
        program.group["eps"] = torch.full(param.shape, 1e-3)
        program.set_grads()


def with_a_new_group(program):
    program.optimizer.add_param_group({"params": [program.new_param()]})
    program.set_grads()


def with_a_tensor_subclass(program):
    program.group["params"].append(program.new_param().detach().as_subclass(Subclass).requires_grad_())
    program.set_grads()


def with_a_wider_gradient(program):
    if program.param.dtype == torch.bfloat16 and not program.state and not program.param.grad.is_sparse:
        program.param.grad_dtype = None
        program.param.grad = program.param.grad.float()


EVENTS = {
    "nothing": None,
    "a rate of 0": updated(lr=0),
    "a negative rate": updated(lr=-0.01),
    "a rate that is text": updated(lr="0.01"),
    "numpy numbers": converted(np.float64, "lr", "weight_decay", "momentum"),
    "numpy arrays": converted(np.array, "betas", "etas"),
    "lists": converted(list, "betas", "etas", "ns_coefficients"),
    "a tensor for a rate": converted(lambda rate: torch.tensor(rate, dtype=torch.float64), "lr"),
    "a rate that requires grad": converted(lambda rate: torch.tensor(rate, requires_grad=True), "lr"),
    "an eps for each element": with_an_eps_for_each_element,
    "more state is needed": updated(amsgrad=True, centered=True, momentum=0.5),
    "no momentum": converted(lambda _: 0, "momentum"),
    "another rule's keys": foreign(maximize=True, decoupled_weight_decay=True, betas=None, fused=True, beta1=0.0),
    "goptim's keys": foreign(rounding="up", state_dtype=torch.int8, bias_correction=False, lazy=True, offload=True),
    "odd names": foreign(param_names=None, note=object),
    "a missing key": without_a_key,
    "parameters in a tuple": lambda program: program.group.update(params=tuple(program.group["params"])),
    "a weight listed twice": lambda program: program.group["params"].append(program.param),
    "a new group": with_a_new_group,
    "a tensor subclass": with_a_tensor_subclass,
    "new memory for a weight": lambda program: setattr(program.param, "data", program.param.data.clone()),
    "no gradient": with_grad(lambda _: None),
    "a sparse gradient": with_grad(torch.Tensor.to_sparse),
    "a gradient of NaN": with_grad(lambda grad: grad * math.nan),
    "a wider gradient": with_a_wider_gradient,
    "clipping": lambda program: torch.nn.utils.clip_grad_norm_(params_of(program.optimizer), 3.0),
    "a checkpoint": lambda program: program.optimizer.load_state_dict(copy.deepcopy(program.optimizer.state_dict())),
    "a file": lambda program: program.optimizer.load_state_dict(through_disk(program.optimizer.state_dict())),
    "no state": lambda program: program.optimizer.state.clear(),
    "state in a plain dict": lambda program: setattr(program.optimizer, "state", dict(program.optimizer.state)),
    "a key of the program's": lambda program: program.state.update(exp_avg_scale="mine", compensation=3),
    "some state is missing": without_some_state,
    "Python's numbers as counters": with_python_counters,
    "a later count": with_a_later_count,
    "a closure": with_a_closure,
    "a failing closure": with_a_failing_closure,
    "hooks": with_hooks,
}


def assert_alike_then_equal(got, want, tolerance, where):
    """Both then go on from the same values, or differences in the last place would add up."""
    assert type(got) is type(want), where
    if isinstance(want, dict):
        assert got.keys() == want.keys(), where
        for key in want:
            assert_alike_then_equal(got[key], want[key], tolerance, f"{where}, {key}")
    elif isinstance(want, list | tuple):
        assert len(got) == len(want), where
        for index, pair in enumerate(zip(got, want, strict=True)):
            assert_alike_then_equal(*pair, tolerance, f"{where}, {index}")
    elif isinstance(want, torch.Tensor):
        assert (got.dtype, got.shape, got.layout) == (want.dtype, want.shape, want.layout), where
        bound = max(tolerance, 8 * torch.finfo(want.dtype).eps) if want.is_floating_point() else tolerance + 1e-6
        dense = got.detach().to_dense(), want.detach().to_dense()
        assert torch.allclose(*dense, rtol=bound, atol=bound, equal_nan=True), where
        if not got.is_sparse:
            got.detach().copy_(want)
    elif isinstance(want, float):
        assert got == pytest.approx(want, rel=1e-6, nan_ok=True), where
    else:
        assert np.array_equal(got, want), where


def tolerance_of(program, title):
    """Beyond that of each tensor's own dtype."""
    if title == "clipping":  # the original rounds each gradient's norm to its dtype
        return 8 * max(torch.finfo(dtype).eps for dtype in program.dtypes) + 2e-3 * (program.name == "torch.Muon")
    return 2e-3 if program.name == "torch.Muon" else 1e-9  # it orthogonalises in bfloat16


def schedule(event, seed):
    """One event in any step, which may be the first."""
    events = [None] * STEPS
    events[random.Random(seed).randrange(STEPS - 1)] = event
    return events


@pytest.mark.parametrize("name", CLASSES)
def test_a_program_ends_the_same(name):
    cases = {title: 100 * CLASSES.index(name) + number for number, title in enumerate(EVENTS)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        records = {}
        for title, seed in cases.items():
            program = Program(name, seed)
            records[title] = [copy.deepcopy(program.step(event)) for event in schedule(EVENTS[title], seed)]
        with goptim.patch(), steps_taken() as taken:
            for title, seed in cases.items():
                program = Program(name, seed)
                tolerance = tolerance_of(program, title)
                for number, (event, want) in enumerate(zip(schedule(EVENTS[title], seed), records[title], strict=True)):
                    assert_alike_then_equal(program.step(event), want, tolerance, f"{title}, step {number}")
    assert taken.on_kernels > len(cases) * STEPS / 3
