"""Tells whether the parameters and buffers that were folded into a graph are still as they were."""

from __future__ import annotations

import operator
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_version = operator.attrgetter("_version")
_is_void = operator.attrgetter("is_void")


class _Seen(NamedTuple):
    tensor: Tensor | None
    version: int | None
    # Of a small one, on the CPU. A model's buffers are often swapped for equal ones.
    values: Tensor | None


class Sources:
    """Those of one module."""

    def __init__(self, module: nn.Module, names: Iterable[str]) -> None:
        self.seen: dict[str, _Seen] = {}
        self.is_void = False  # once the module's folds are undone
        self.note(module, names)

    def note(self, module: nn.Module, names: Iterable[str]) -> None:
        seen = dict(self.seen)  # Other threads may be reading it.
        for name in names:
            tensor, values = home(module, name).get(name), None
            is_small = tensor is not None and tensor.numel() == max(tensor.shape, default=1)
            if tensor is not None and not tensor.is_meta and (is_small or name in module._buffers):
                values = tensor.detach().to("cpu", copy=True)
            seen[name] = _Seen(tensor, _version_of(tensor), values)
        self.seen = seen

    def changed(self, module: nn.Module) -> list[str]:
        return [name for name in self.seen if not self._stands(module, name)]

    def _stands(self, module: nn.Module, name: str) -> bool:
        now, seen = home(module, name).get(name), self.seen[name]
        if now is seen.tensor and _version_of(now) == seen.version:
            return True
        if now is None or now.is_meta or seen.values is None or now.dtype != seen.values.dtype:
            return False
        if equal := torch.equal(now.cpu(), seen.values.cpu()):
            self.seen[name] = _Seen(now, _version_of(now), seen.values)
        return equal

    def __getstate__(self) -> dict[str, Any]:
        """A copy's tensors count their versions anew."""
        edited = [name for name, s in self.seen.items() if _version_of(s.tensor) != s.version]
        seen = {name: (s.tensor, name in edited, s.values) for name, s in self.seen.items()}
        return vars(self) | {"seen": seen}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.seen = {
            name: _Seen(tensor, -1 if edited else _version_of(tensor), values)
            for name, (tensor, edited, values) in state["seen"].items()
        }


def home(module: nn.Module, name: str) -> dict[str, Any]:
    return module._buffers if name in module._buffers else module._parameters


def _version_of(tensor: Tensor | None) -> int | None:
    return None if tensor is None or tensor.is_inference() else tensor._version


class Check:
    """Of all the sources of one graph. While none changes, it runs no Python for any of them."""

    def __init__(self, modules: Iterable[nn.Module], traced: Container[nn.Module]) -> None:
        """The graph's region notices by itself when a module that it `traced` loses its folds."""
        self._sources: list[tuple[nn.Module, Sources]] = [
            (m, vars(m)["_fused_sources"]) for m in modules
        ]
        self._outer = [sources for module, sources in self._sources if module not in traced]
        self._last: tuple[list[Any], ...] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last": None}

    def forget(self) -> None:
        """Lets go of the tensors, which a move is about to replace."""
        self._last = None

    def holds(self) -> bool:
        if (last := self._last) and not any(map(_is_void, self._outer)):
            homes, names, tensors, versioned, versions = last
            same = all(map(operator.is_, map(dict.get, homes, names), tensors))
            if same and [*map(_version, versioned)] == versions:
                return True
        if any(sources.is_void or sources.changed(module) for module, sources in self._sources):
            return False
        entries = [(m, *entry) for m, sources in self._sources for entry in sources.seen.items()]
        counted = [seen for _, _, seen in entries if seen.version is not None]
        self._last = (
            [home(module, name) for module, name, _ in entries],
            [name for _, name, _ in entries],
            [seen.tensor for _, _, seen in entries],
            [seen.tensor for seen in counted],
            [seen.version for seen in counted],
        )
        return True
