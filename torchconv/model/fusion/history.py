"""Undoes what running a model's Python leaves in the model, such as a stream's history."""

from __future__ import annotations

from collections.abc import Sequence
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from torchconv.model.fusion import references


class Snapshot:
    """Of some containers, objects, arrays and tensors."""

    def __init__(self, held: Sequence[Any]) -> None:
        objects = (value for value in held if not isinstance(value, (FunctionType, ModuleType)))
        spaces = [space for value in objects for space in references.namespaces(value, False)]
        kinds = (*references.MUTABLE, references.Slots)
        self._containers = [(c, _contents(c)) for c in (*held, *spaces) if isinstance(c, kinds)]
        self._arrays = [(value, value.copy()) for value in held if references.is_array(value)]
        self._tensors = [(value, value.clone()) for value in held if _is_dense(value)]

    def restore(self) -> list[Any]:
        """Gives those that had changed.

        It puts the same objects back, since a graph runs only while its modules hold those.
        """
        containers = [(a, b) for a, b in self._containers if _ids(_contents(a)) != _ids(b)]
        arrays = [(now, then) for now, then in self._arrays if now.tobytes() != then.tobytes()]
        tensors = [(now, then) for now, then in self._tensors if not torch.equal(now, then)]
        for now, then in containers:
            references.refill(now, then)
        for now, then in arrays:
            now[...] = then
        for now, then in tensors:
            if now.shape != then.shape or 0 in now.stride():  # It cannot be written to if expanded.
                now.data = then
            now.copy_(then)
        return [now for now, _ in (*containers, *arrays, *tensors)]


def _contents(container: Any) -> Any:
    is_mapping = isinstance(container, (dict, references.Slots))
    return dict(container.items()) if is_mapping else list(container)


def _ids(contents: Any) -> list[int]:
    return [*map(id, references.members(contents))]


def _is_dense(value: Any) -> bool:
    is_plain = type(value) in (Tensor, nn.Parameter)
    return is_plain and value.layout == torch.strided and not value.is_meta
