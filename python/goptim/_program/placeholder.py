"""The tensors that a rule is recorded with. They hold no elements, and note on a tape what is done to them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._runtime.tensors import PLAIN_TYPES
from . import operations
from .operations import OPERATIONS
from .tape import FormError, Tape, Value

_CPU = torch.device("cpu")
_OPERATORS = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "truediv": "div",
    "pow": "pow",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
}
_ONE_SIDED_OPERATORS = {name: name for name in ("neg", "abs", "lt", "le", "gt", "ge", "eq", "ne")}
_ONE_SIDED_OPERATORS["invert"] = "bitwise_not"


class Placeholder(Tensor):
    """A tensor on the meta device, so that it passes for one, and whatever escapes the recording fails."""

    value: Value  # an in-place method replaces it
    blank: Tensor  # a plain meta tensor to make others from

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _FUNCTIONS and args:
            return _FUNCTIONS[func](*args, **kwargs)
        name = torch.overrides.resolve_name(func) or getattr(func, "__name__", repr(func))
        raise _tape_of([args, [*kwargs.values()]]).unrecordable(name.removesuffix(".__get__"))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a placeholder tensor of {self.value.tape.name}>"

    def __hash__(self) -> int:
        raise cannot_tell_apart(self.value.tape.name, "uses a tensor as a key")

    def __getattr__(self, name: str) -> NoReturn:
        if "value" in self.__dict__:
            self.value.tape.missed.add(name)
        raise AttributeError(f"'Tensor' object has no attribute {name!r}")


def cannot_tell_apart(rule: str, deed: str) -> TypeError:
    """Real tensors would be no remedy, since a rule is often given a widened copy."""
    return TypeError(f"{rule} {deed}, but one call of it serves many parameters: tell them apart by groups")


def standing_for(value: Value, blank: Tensor) -> Placeholder:
    placeholder = blank.as_subclass(Placeholder)
    placeholder.value, placeholder.blank = value, blank
    return placeholder


def _placeholders(nested: object) -> list[Placeholder]:
    if isinstance(nested, (list, tuple)):
        return [found for item in nested for found in _placeholders(item)]
    return [nested] if isinstance(nested, Placeholder) else []


def _tape_of(arguments: object) -> Tape:
    return _placeholders(arguments)[0].value.tape


def unwrapped(given: Any, tape: Tape) -> Any:
    """A placeholder's value, the number in a real tensor, or any other argument as it is."""
    if type(given) is Placeholder:
        if given.value.tape is not tape:
            raise RuntimeError(f"{tape.name} uses a tensor that it kept from another call: keep it in a slot")
        return given.value
    if not isinstance(given, Tensor):
        return given
    if type(given) not in PLAIN_TYPES or not given.is_cpu or given.numel() != 1:
        raise tape.unrecordable(
            "a tensor other than its arguments", "but a kernel takes only single numbers on the CPU"
        )
    return given.item() if given.dtype == torch.bool else float(given.detach())


def _result(name: str, operation: Callable[..., Value], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Value:
    tape = args[0].value.tape if type(args[0]) is Placeholder else _tape_of([args, [*kwargs.values()]])
    first, *rest = [unwrapped(given, tape) for given in args]
    # Torch's Python functions pass their defaults on.
    stated = {
        key: unwrapped(given, tape)
        for key, given in kwargs.items()
        if given is not None and not (key == "keepdim" and given is False)
    }
    try:
        return operation(tape.value(first), *rest, **stated)
    except TypeError:
        raise tape.unrecordable(name, "which has no kernel for these arguments") from None


def _giving_new(name: str, operation: Callable[..., Value]) -> Callable[..., Placeholder]:
    def method(*args: Any, **kwargs: Any) -> Placeholder:
        model = args[0] if type(args[0]) is Placeholder else _placeholders([args, [*kwargs.values()]])[0]
        return standing_for(_result(name, operation, args, kwargs), model.blank)

    return method


def _in_place(name: str, operation: Callable[..., Value]) -> Callable[..., Placeholder]:
    def fitted(target: Value, *rest: Any, **keywords: Any) -> Value:
        result = operation(target, *rest, **keywords)
        if result.varies > target.varies or target.is_mask > result.is_mask:
            raise FormError
        return Value(target.tape, result.index, target.varies, target.is_mask)

    def method(self: Placeholder, *args: Any, **kwargs: Any) -> Placeholder:
        self.value = _result(name, fitted, (self, *args), kwargs)
        return self

    return method


def _reflected(operation: Callable[..., Value]) -> Callable[[Value, Any], Value]:
    return lambda x, other: operation(x.tape.value(other), x)


def _to(self: Placeholder, *args: Any, **kwargs: Any) -> Placeholder:
    """As in torch, a tensor that has the dtype already is not copied."""
    cast = _result("to", operations.cast, (self, *args), kwargs)
    return self if cast.is_mask == self.value.is_mask else standing_for(cast, self.blank)


def _shape(self: Placeholder) -> torch.Size:
    return self.value.tape.shape() if self.value.varies else torch.Size()


def _ndim(self: Placeholder) -> int:
    return self.value.tape.ndim() if self.value.varies else 0


def _branch(self: Placeholder) -> NoReturn:
    raise self.value.tape.unrecordable("a tensor as the condition of a Python `if`", "where a kernel needs torch.where")


def _number(self: Placeholder) -> NoReturn:
    raise self.value.tape.unrecordable("a tensor as a Python number", "where a kernel needs it to stay a tensor")


def _itself(self: Placeholder) -> Placeholder:
    return self


def _assign(self: Placeholder, other: Tensor) -> None:
    if other is not self:
        self.value = self.value.tape.value(unwrapped(other, self.value.tape))


_METHODS: dict[str, Any] = {
    "where": _giving_new("where", lambda x, condition, other: operations.where(condition, x, other)),
    "to": _to,
    "type_as": _to,
    "float": functools.partialmethod(_to, torch.float32),
    "double": functools.partialmethod(_to, torch.float64),
    "bool": functools.partialmethod(_to, torch.bool),
    "detach": _itself,
    "data": property(_itself, _assign),
    "shape": property(_shape),
    "size": lambda self, dim=None: _shape(self) if dim is None else _shape(self)[dim],
    "numel": lambda self: _shape(self).numel(),
    "nelement": lambda self: _shape(self).numel(),
    "__len__": lambda self: _shape(self)[0],
    "ndim": property(_ndim),
    "dim": _ndim,
    "ndimension": _ndim,
    "dtype": property(lambda self: torch.bool if self.value.is_mask else self.value.tape.dtype()),
    "device": _CPU,
    "is_sparse": False,
    "is_complex": lambda self: False,
    "__pos__": _itself,
    "__bool__": _branch,
    "__float__": _number,
    "__int__": _number,
    "item": _number,
}
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch.where: _giving_new("where", operations.where),
    torch.linalg.norm: _giving_new("norm", lambda x: operations.norm(x)),
    torch.linalg.vector_norm: _giving_new("vector_norm", lambda x, ord=2: operations.norm(x, ord)),
    torch.numel: _METHODS["numel"],
    torch.is_complex: _METHODS["is_complex"],
}


def _spell_every_way() -> None:
    """Methods of the class's own are much quicker than those that pass through `__torch_function__`."""
    for name, operation in OPERATIONS.items():
        new = _giving_new(name, operation)
        if callable(getattr(torch, name, None)):
            _FUNCTIONS[getattr(torch, name)] = new
        if hasattr(Tensor, name):
            _METHODS[name] = _FUNCTIONS[getattr(Tensor, name)] = new
        if hasattr(Tensor, f"{name}_"):
            _METHODS[f"{name}_"] = _in_place(f"{name}_", operation)
    for operator, name in (_OPERATORS | _ONE_SIDED_OPERATORS).items():
        _METHODS[f"__{operator}__"] = _METHODS[name]
    for operator, name in _OPERATORS.items():
        _METHODS[f"__i{operator}__"] = _METHODS[f"{name}_"]
        _METHODS[f"__r{operator}__"] = _giving_new(name, _reflected(OPERATIONS[name]))
    for name, method in _METHODS.items():
        setattr(Placeholder, name, method)


_spell_every_way()
