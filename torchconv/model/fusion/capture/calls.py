"""Describes a call's arguments and its result, apart from the tensors in them."""

from __future__ import annotations

import dataclasses
import enum
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchconv import _torch, config
from torchconv.model.fusion import references
from torchconv.model.fusion.capture.sizes import Shape, is_number
from torchconv.model.fusion.capture.strides import order_of
from torchconv.model.fusion.hazards import Untraceable
from torchconv.runtime.sites import has_memory

_SCALARS = {type(None), bool, int, str, torch.dtype, torch.device, torch.Size, type(...)}

# Makes a value of a graph's results and of the containers so far, the call's own first.
Maker = Callable[[Sequence[Any], dict[int, Any]], Any]


class Arguments:
    """`key` is equal for calls that differ only in their tensors."""

    __slots__ = ("_seen", "containers", "key", "tensors")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tensors: list[Tensor] = []
        self.containers: list[Any] = []  # the lists and dicts, which the call may change
        self._seen: dict[int, int] = {}
        self.key = self._describe((*args, *kwargs.values())), *kwargs

    def _describe(self, value: Any) -> Any:
        kind = type(value)
        if kind is tuple:
            return (*map(self._describe, value),)
        if kind in _SCALARS or isinstance(value, enum.Enum):
            return kind, value
        if kind is float:
            return kind, value.hex()
        if id(value) in self._seen:
            return self._seen[id(value)]
        self._seen[id(value)] = len(self._seen)
        if kind in (Tensor, nn.Parameter) and has_memory(value) and not vars(value):
            self.tensors.append(value)
            return kind
        if kind not in (list, dict):
            raise Untraceable(f"it is given a {kind.__name__}")
        self.containers.append(value)
        return kind, self._describe((*references.members(value),))


def with_stand_ins(value: Any, copies: dict[int, Any]) -> Any:
    """`copies` has one for each tensor, by its id, and gains those of the containers."""
    if id(value) in copies:
        return copies[id(value)]
    if type(value) is tuple:
        return tuple(with_stand_ins(part, copies) for part in value)
    if type(value) is list:
        copies[id(value)] = [with_stand_ins(part, copies) for part in value]
    elif type(value) is dict:
        copies[id(value)] = {key: with_stand_ins(part, copies) for key, part in value.items()}
    return copies.get(id(value), value)


def kind_of(tensor: Tensor) -> Hashable:
    """All that a graph takes as fixed of an input. Strides tell nothing of an axis of size 1."""
    ones = tuple(size if size < 2 else None for size in tensor.shape)
    return tensor.dtype, tensor.device, ones, order_of(tensor), tensor.is_neg(), tensor.is_conj()


def casting() -> Hashable:
    """What decides how an operation runs, and can be set around it."""
    kinds = ("cuda", "cpu") if _torch.has_autocast() else ()
    dtypes = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in kinds]
    options = config.thread.options, config.process_options
    return any(dtypes) and (*dtypes,), torch.get_default_dtype(), options


class Outcome:
    """What a call returned, and what it left in the containers that it was given."""

    def __init__(
        self, result: Any, containers: list[Any], before: list[Any], old: set[int]
    ) -> None:
        """`before` has copies of the containers. `old` are the ids of what the model holds."""
        self.leaves: list[Any] = []  # the tensors and sizes, which the graph has to return
        self._places = {id(container): place for place, container in enumerate(containers)}
        self._old = old
        self._result = self._maker(result)
        self._refills = [
            (place, self._container(now))
            for place, (now, then) in enumerate(zip(containers, before, strict=True))
            if [*map(id, references.members(now))] != [*map(id, references.members(then))]
        ]
        del self._places, self._old

    @property
    def refills(self) -> bool:
        return bool(self._refills)

    def release(self, containers: list[Any]) -> None:
        """Takes the tensors out of those that `deliver` will fill anew."""
        for container in (containers[place] for place, _ in self._refills):
            for key in [*container] if isinstance(container, dict) else range(len(container)):
                if isinstance(container[key], Tensor):
                    container[key] = None

    def deliver(self, results: Sequence[Any], containers: list[Any]) -> Any:
        made = dict(enumerate(containers))
        result = self._result(results, made)
        for place, make in self._refills:
            references.refill(made[place], make(results, made))
        return result

    def _maker(self, value: Any) -> Maker:
        kind = type(value)
        if isinstance(value, Tensor) or is_number(value):
            place = len(self.leaves)
            self.leaves.append(value)
            return lambda results, _: results[place]
        if isinstance(value, tuple):  # A torch.Size may hold stand-ins too.
            return self._container(value)
        if kind in _SCALARS or kind is float or isinstance(value, enum.Enum):
            return lambda *_: value
        if id(value) in self._old:
            raise Untraceable(f"it returns a {kind.__name__} that the model holds")
        if id(value) in self._places:
            place = self._places[id(value)]
            return lambda _, made: made[place]
        place = self._places[id(value)] = len(self._places)
        make = self._container(value)
        return lambda results, made: made.setdefault(place, make(results, made))

    def _container(self, value: Any) -> Maker:
        kind = type(value)
        if kind in (tuple, list, Shape, torch.Size) or (
            isinstance(value, tuple) and hasattr(kind, "_make")
        ):
            build: Any = torch.Size if kind is Shape else getattr(kind, "_make", kind)
            parts = [*map(self._maker, value)]
            return lambda *given: build([part(*given) for part in parts])
        if kind in (dict, OrderedDict) or _is_record(value):
            return self._record(value)
        raise Untraceable(f"it returns a {kind.__name__}")

    def _record(self, value: Any) -> Maker:
        """None of its class's methods runs, as these have had their say."""
        kind = type(value)
        base: Any = next(base for base in (OrderedDict, dict, object) if isinstance(value, base))
        base.__new__(kind)  # It raises for a class with another compiled base, such as list.
        entries = [] if base is object else [*base.items(value)]
        if any(type(key) not in _SCALARS for key, _ in entries):
            raise Untraceable("it returns a dict whose keys are not plain values")
        attributes = [*getattr(value, "__dict__", {}).items()]
        # A model's output tends to have each value both as an item and as an attribute.
        values = {id(part): part for _, part in (*entries, *attributes)}
        parts = {key: self._maker(part) for key, part in values.items()}
        items, fields = ([(name, id(part)) for name, part in x] for x in (entries, attributes))

        def make(*given: Any) -> Any:
            made, result = {key: part(*given) for key, part in parts.items()}, base.__new__(kind)
            for name, key in items:
                base.__setitem__(result, name, made[key])
            for name, key in fields:
                vars(result)[name] = made[key]
            return result

        return make


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and hasattr(value, "__dict__") and not callable(value)
