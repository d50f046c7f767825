"""Follows the references that Python code could follow from an object, without running any."""

from __future__ import annotations

import dis
import enum
import functools
import inspect
import io
import logging
import numbers
import sys
import threading
import weakref
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Set
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import torch
from torch import Tensor, nn

from torchconv.model.fusion.hazards import is_foreign

SCALARS = (numbers.Number, str, bytes, type(None), enum.Enum, torch.dtype, torch.device)
MUTABLE = (dict, list, set, deque)
# These belong to the process, and deepcopy refuses most of them.
SHARED = (ModuleType, io.IOBase, logging.Logger, threading.local)
SHARED += (type(threading.Lock()), type(threading.RLock()))  # type: ignore[assignment]
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
REGISTRIES = ("_parameters", "_buffers", "_modules")

_INDEXED = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_PLAIN = {str, int, float, bool, type(None)}  # quicker to tell than SCALARS, for a vocabulary
_CACHED, _VARIADIC = type(functools.cache(id)), inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_NOT_HELD = (FunctionType, BuiltinMethodType, type, weakref.ref, *weakref.ProxyTypes, *SHARED)


def reached(
    roots: Iterable[Any], names: Set[str] | None = None, stop: Callable[[Any], bool] | None = None
) -> list[Any]:
    """What code that uses only these names of attributes and globals can get at.

    Without names, it is all that the roots hold, as deepcopy sees it. It leaves out scalars, and
    whatever `stop` is true of.
    """
    found: dict[int, Any] = {}
    pending = list(roots)
    while pending:
        value = pending.pop()
        if type(value) in _PLAIN or id(value) in found:
            continue
        if isinstance(value, SCALARS) or (stop and stop(value)):
            continue
        found[id(value)] = value
        if names is None and isinstance(value, _NOT_HELD):
            continue
        pending += members(value)
        if names is not None and _is_singleton(value):
            pending.append(value())
        for space in namespaces(value, inherited=names is not None):
            keys = space if names is None else named(space, usable(value, names))
            pending += map(space.get, keys)
    return list(found.values())


def is_empty_cache(value: Any) -> bool:
    return type(value) is _CACHED and not value.cache_info().currsize


def _is_singleton(value: Any) -> bool:
    """A cached function without parameters, which has its result."""
    code = getattr(value.__wrapped__, "__code__", None) if type(value) is _CACHED else None
    takes = code and (code.co_argcount or code.co_kwonlyargcount or code.co_flags & _VARIADIC)
    return bool(code and not takes and value.cache_info().currsize)


def usable(value: Any, names: Set[str]) -> Set[str]:
    """A function that reads `self.features` does not get at its script's `features`."""
    return names & global_names(value.__code__) if isinstance(value, FunctionType) else names


@functools.lru_cache(maxsize=4096)
def global_names(code: CodeType) -> frozenset[str]:
    return frozenset(step.argval for step in instructions(code) if "GLOBAL" in step.opname)


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """With those of the functions that it defines."""
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from instructions(inner)


def named(space: Mapping[str, Any], names: Set[str]) -> list[str]:
    if len(space) < len(names):
        return [name for name in space if name in names]
    return [name for name in names if name in space]


def members(value: Any) -> Iterable[Any]:
    """What it holds under no name."""
    if type(value) in weakref.ProxyTypes:
        return [referent(value)]
    if isinstance(value, dict):
        return (*dict.keys(value), *dict.values(value))
    if isinstance(value, (*MUTABLE, tuple, frozenset)):
        return tuple(value)
    if issubclass(type(value), (UserDict, UserList, ChainMap)):
        return (vars(value).get("data"), vars(value).get("maps"))
    if isinstance(value, _INDEXED):
        return (*value.children(), *value._parameters.values())
    if isinstance(value, FunctionType):
        return (*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__)
    if isinstance(value, (MethodType, BuiltinMethodType, staticmethod, classmethod)):
        return (getattr(value, "__func__", None), getattr(value, "__self__", None))
    if isinstance(value, functools.partial):
        return (value.func, value.args, value.keywords)
    if isinstance(value, property):
        return (value.fget, value.fset)
    return [referent(value)] if isinstance(value, (CellType, weakref.ref)) else ()


def variables(value: Any) -> dict[str, Any]:
    """Those that a function or a partial has values for before it is called."""
    if isinstance(value, functools.partial) and type(value.func) is FunctionType:
        return dict(zip(value.func.__code__.co_varnames, value.args, strict=False)) | value.keywords
    if type(value) is not FunctionType:
        return {}
    code = value.__code__
    cells = zip(code.co_freevars, map(referent, value.__closure__ or ()), strict=True)
    last = code.co_varnames[: code.co_argcount][::-1]
    return dict(cells) | dict(zip(last, reversed(value.__defaults__ or ()), strict=False))


def referent(reference: Any) -> Any:
    """Of a closure's cell or a weak reference. None if it is empty."""
    try:
        if type(reference) in weakref.ProxyTypes:
            return reference.__repr__.__self__
        return reference.cell_contents if isinstance(reference, CellType) else reference()
    except (ValueError, ReferenceError):
        return None


def namespaces(value: Any, inherited: bool = True) -> list[Any]:
    """The mappings in which its attributes are found, or a function's globals."""
    if type(value) in MUTABLE or type(value) is tuple:
        return []
    if isinstance(value, FunctionType):
        return [value.__globals__] if is_foreign(value.__globals__.get("__name__")) else []
    if isinstance(value, ModuleType):
        return [vars(value)] if is_foreign(vars(value).get("__name__")) else []
    if isinstance(value, (Tensor, logging.Logger, MethodType, *weakref.ProxyTypes)):
        return []
    bases = value.__mro__ if isinstance(value, type) else type(value).__mro__
    of_classes = [vars(base) for base in bases if inherited and is_foreign(base.__module__)]
    if isinstance(value, type):
        return of_classes
    if isinstance(value, nn.Module):
        own = (vars(value), value._parameters, value._buffers, value._modules)
        # A scripted module has views of its C++ object in their place.
        return [*(space for space in own if isinstance(space, dict)), *of_classes]
    if type(value).__module__.startswith("torchconv."):
        return []
    slots = [Slots(value)] if hasattr(type(value), "__slots__") else []
    has_dict = any("__dict__" in vars(base) for base in type(value).__mro__)
    return [*([vars(value)] if has_dict else []), *slots, *of_classes]


class Slots(MutableMapping[str, Any]):
    """The attributes of an object that has `__slots__`."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self._descriptors = {
            name: member
            for base in type(owner).__mro__
            if "__slots__" in vars(base)
            for name, member in vars(base).items()
            if isinstance(member, MemberDescriptorType)
        }

    def __getitem__(self, name: str) -> Any:
        try:
            return self._descriptors[name].__get__(self._owner)
        except AttributeError:
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        self._descriptors[name].__set__(self._owner, value)

    def __delitem__(self, name: str) -> None:
        self._descriptors[name].__delete__(self._owner)

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._descriptors if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def refill(container: Any, contents: Any) -> None:
    container.clear()
    if isinstance(container, (dict, Slots)):
        for key, value in contents.items():  # A Counter's `update` would add.
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)


def is_array(value: Any) -> bool:
    return "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].ndarray)
