"""Tells whether the Python objects that a trace read still hold what they held.

These are helper objects, containers, class attributes, globals and closures' variables. `Region`
compares the traced modules' own attributes.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence, Set
from types import CellType, FunctionType, MappingProxyType, ModuleType
from typing import Any

from torch import nn

from torchconv.model.fusion import references
from torchconv.model.fusion.effects import ANY_NAME, Effects


class Guard:
    def __init__(self, modules: Sequence[nn.Module], names: Set[str]) -> None:
        """`names` are those in the code that was traced for `modules`."""
        self._modules, self._names = list(modules), names
        self._view: _View | None = _View(self._modules, names)
        self._digest = self._view.digest()

    def __getstate__(self) -> dict[str, Any]:
        """Much of what it watches cannot be pickled, and a copy finds its own at its first call."""
        return vars(self) | {"_view": None}

    def holds(self) -> bool:
        if self._view is None:
            view = _View(self._modules, self._names)
            if view.digest() != self._digest:
                return False
            self._view = view
        return self._view.is_unchanged()


class _View:
    def __init__(self, modules: Sequence[nn.Module], names: Set[str]) -> None:
        self._containers: list[Any] = []
        self._readers: list[Callable[[], Any]] = []
        self._labels: list[str] = []
        own = {id(space) for module in modules for space in (vars(module), module._modules)}
        self._watched: set[tuple[int, str]] = set()
        biases = ((module._parameters, "bias") for module in modules)
        tensors = [(home, name) for home, name in biases if home.get(name, True) is None]
        for value in references.reached(modules, names):
            if isinstance(value, nn.Module):
                tensors += _named_tensors(value, names)
                own |= {id(value._parameters), id(value._buffers)}
            elif isinstance(value, references.MUTABLE):
                self._containers.append(value)
            elif isinstance(value, CellType) and _is_data(references.referent(value)):
                self._watch("cell", references.referent, value)
            elif references.is_array(value):
                self._watch("array", value.tobytes)
            self._watch_attributes(value, names, own)
        self._copies = [container.copy() for container in self._containers]
        self._values = [read() for read in self._readers]
        # A graph reads a parameter or buffer as it runs, but has settled whether there is one.
        tensors = [
            (home, name) for home, name in tensors if isinstance(home, dict) and name in home
        ]
        self._homes, self._keys = [home for home, _ in tensors], [name for _, name in tensors]
        self._absent = self._find_absent()

    def _watch(self, label: str, read: Callable[..., Any], *operands: Any) -> None:
        self._labels.append(label)
        self._readers.append(functools.partial(read, *operands))

    def _watch_attributes(self, value: Any, names: Set[str], own: set[int]) -> None:
        for space in references.namespaces(value):
            if id(space) in own:
                continue
            is_code = isinstance(value, (FunctionType, ModuleType))
            is_code |= isinstance(space, MappingProxyType)  # a class's
            for name in references.named(space, references.usable(value, names)):
                if (id(space), name) not in self._watched and (
                    not is_code or _is_data(space[name])
                ):
                    self._watched.add((id(space), name))
                    self._watch(name, space.get, name)
            if not (is_code or isinstance(value, nn.Module)):
                self._watch("names", _count, space, names)

    def _find_absent(self) -> list[bool]:
        tensors = map(dict.get, self._homes, self._keys)
        return [*map(operator.is_, tensors, itertools.repeat(None))]

    def is_unchanged(self) -> bool:
        return (
            self._find_absent() == self._absent
            and self._containers == self._copies
            and [read() for read in self._readers] == self._values
        )

    def digest(self) -> str:
        """The same in another process."""
        labelled = (
            *zip(self._labels, self._values, strict=True),
            *zip(self._keys, self._absent, strict=True),
            *self._copies,
        )
        return hashlib.sha256(str(sorted(map(_summary, labelled))).encode()).hexdigest()


def _named_tensors(module: nn.Module, names: Set[str]) -> Iterator[tuple[Any, str]]:
    # A convolution layer may give up its weight for a folded one.
    names = names - {"weight"} if isinstance(module, nn.modules.conv._ConvNd) else names
    for home in (module._parameters, module._buffers):
        if isinstance(home, dict):
            yield from ((home, name) for name in references.named(home, names))


def _is_data(value: Any) -> bool:
    """Libraries patch functions and classes for reasons of their own, and so does a trace."""
    descriptors = (ModuleType, property, staticmethod, classmethod)
    return not (callable(value) or isinstance(value, descriptors))


def _count(space: Any, names: Set[str]) -> int:
    """It changes when an attribute appears that the code may have asked for in vain."""
    return len(names.intersection(space))  # type: ignore[attr-defined]


def _summary(value: Any, depth: int = 3) -> str:
    if isinstance(value, references.SCALARS):
        return repr(value)
    if depth and isinstance(value, (*references.MUTABLE, tuple, frozenset)):
        parts = [_summary(part, depth - 1) for part in references.members(value)]
        return str(sorted(parts) if isinstance(value, (set, frozenset)) else parts)
    return value.__name__ if isinstance(value, (FunctionType, type)) else ""


def disturbs(effects: Effects, modules: Sequence[nn.Module], names: Set[str]) -> bool:
    """Whether a call in the middle of a graph could change what was traced around it."""
    if not (effects.stored or effects.mutates):
        return False
    shared = {id(value) for value in effects.reached}
    for value in references.reached(modules, names):
        if isinstance(value, FunctionType):
            spaces = references.namespaces(value)
            stored = references.usable(value, effects.globals & names)
            if any(references.named(space, stored) for space in spaces):
                return True
        elif id(value) not in shared:
            continue
        elif isinstance(value, (*references.MUTABLE, CellType)) or references.is_array(value):
            is_code = isinstance(value, CellType) and not _is_data(references.referent(value))
            if effects.mutates and not is_code:
                return True
        elif references.namespaces(value):
            read = {*names} if isinstance(value, nn.Module) else {*names, ANY_NAME}
            read |= {*vars(value), ANY_NAME} if any(value is m for m in modules) else set()
            if effects.stored & read:
                return True
    return False
