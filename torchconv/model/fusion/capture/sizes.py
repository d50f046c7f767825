"""Stand-ins for sizes. Arithmetic on one is recorded, and what Python learns from it is checked."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import fx


class Mismatch(Exception):
    """A call does not go the way that the captured one went."""


def check(value: Any, expected: Any) -> None:
    if value != expected:
        raise Mismatch


class Recorder(Protocol):
    def compute(self, function: Callable[..., Any], *operands: Any) -> Any: ...

    def settle(self, number: Number) -> None: ...


class Number:
    """Ask for one with `is_number`: `isinstance` says what its value would."""

    def __init__(self, value: Any, origin: fx.Node, recorder: Recorder) -> None:
        self.value, self.recorder = value, recorder
        self.origin: fx.Node | None = origin  # None once it is settled

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def settled(self) -> Any:
        """Its value, which the graph from now on relies on."""
        if self.origin:
            self.recorder.settle(self)
            self.origin = None
        return self.value

    def __getattr__(self, name: str) -> Any:
        getattr(self.value, name)  # Asking in vain settles nothing.
        return getattr(self.settled(), name)

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        return operator.index(self.settled())

    def __int__(self) -> int:
        return int(self.settled())

    def __float__(self) -> float:
        return float(self.settled())

    def __hash__(self) -> int:
        return hash(self.settled())

    def __repr__(self) -> str:
        return repr(self.settled())

    def __format__(self, form: str) -> str:
        return format(self.settled(), form)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return sys.modules["numpy"].array(self.settled(), dtype)

    def __reduce_ex__(self, _: Any) -> Any:
        return type(self.value), (self.settled(),)


def _method(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(number: Number, *others: Any) -> Any:
        if any(isinstance(other, torch.Tensor) for other in others):
            return NotImplemented
        operands = (*others, number) if reflected else (number, *others)
        if not all(isinstance(other, (int, float)) for other in others):
            # Such as a list that is repeated, or a NumPy scalar.
            return function(*(x.settled() if x is number else x for x in operands))
        live = [x for x in operands if is_number(x) and x.origin]
        if not live:
            return function(*map(plain, operands))
        return live[0].recorder.compute(function, *operands)

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "lshift"):
    setattr(Number, f"__{_name}__", _method(getattr(operator, f"__{_name}__")))
    setattr(Number, f"__r{_name}__", _method(getattr(operator, f"__{_name}__"), reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "rshift"):
    setattr(Number, f"__{_name}__", _method(getattr(operator, _name)))
for _function in (math.ceil, math.floor, math.trunc, round, divmod):
    setattr(Number, f"__{_function.__name__}__", _method(_function))


# PyTorch's functions take these for numbers, and hand them to a mode as they are.
class _Int(Number, torch.SymInt):  # type: ignore[misc]
    pass


class _Float(Number, torch.SymFloat):  # type: ignore[misc]
    pass


class _Spent(Number):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*each(plain, args), **each(plain, kwargs or {}))


def number(origin: fx.Node, recorder: Recorder) -> Number:
    value = origin.meta["val"]
    return (_Int if type(value) is int else _Float)(value, origin, recorder)


def spend(number: Number) -> None:
    """Has one that may outlive its capture, as in a cache, go on as its value."""
    vars(number).update(origin=None, recorder=None)
    vars(object)["__class__"].__set__(number, _Spent)


def is_number(value: Any) -> bool:
    return issubclass(type(value), Number)


class Shape(tuple[Any, ...]):
    """A torch.Size that can hold such numbers."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.Size

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return Shape(part) if isinstance(index, slice) else part

    def __add__(self, other: Any) -> Any:
        return Shape((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        keeps = isinstance(other + torch.Size(), torch.Size)  # as newer versions of PyTorch do
        return (Shape if keeps else tuple)((*other, *self))

    def __repr__(self) -> str:
        return f"torch.Size({[*self]})"

    def numel(self) -> Any:
        return math.prod(self)


def plain(value: Any) -> Any:
    return value.value if is_number(value) else value


def each(function: Callable[[Any], Any], value: Any) -> Any:
    """Maps the leaves of an operation's arguments."""
    if isinstance(value, (tuple, list)):
        return (tuple if isinstance(value, tuple) else list)(each(function, x) for x in value)
    if isinstance(value, dict):
        return {key: each(function, x) for key, x in value.items()}
    if isinstance(value, slice):
        return slice(*each(function, (value.start, value.stop, value.step)))
    return function(value)
