"""Tells whether all that a captured call's Python read, besides its arguments, is as it was."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from torchconv.model.fusion import guards, references, region, tracing
from torchconv.model.fusion.capture.dry_run import DryRun
from torchconv.model.fusion.hazards import Untraceable
from torchconv.model.fusion.sources import Check
from torchconv.runtime import fingerprints

_LISTS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_TENSORS = (nn.ParameterList, nn.ParameterDict)


class Premises:
    def __init__(self, run: DryRun, folds: list[Check], fixed: list[Tensor]) -> None:
        """The graph takes the values of the tensors in `fixed` as known."""
        self._held, self._regions = run.recorder.held, [*run.regions]
        called = [*run.watcher.modules]
        others = {x for x in run.reached if isinstance(x, nn.Module)} - {*called}
        self._state = region.state_of(called, run.module)
        known = {*map(id, self._state)}
        children = (x._modules for x in others if x._modules or isinstance(x, _LISTS))
        self._state += [x for x in children if isinstance(x, dict) and id(x) not in known]
        self._contents = [{}, {}, *map(dict, self._state[2:])]
        self._objects = guards.Guard(called, run.names)
        read = {*map(id, self._held)}
        places: list[Any] = [
            (home, name)
            for module in {*run.scope.names, *called, *others}
            for home in (module._parameters, module._buffers)
            for name in home
            if id(home[name]) in read
            or (
                home[name] is None
                and module in run.watcher.modules
                and not isinstance(module, tracing.Layer)
            )
        ]
        self._homes, self._keys = [home for home, _ in places], [name for _, name in places]
        self._tensors = [*map(dict.get, self._homes, self._keys)]
        plain = (x for module in called for x in vars(module).values())
        if read - {*map(id, (*self._tensors, *run.reached, *plain))}:
            raise Untraceable("it uses a tensor that the model does not hold")
        self._kinds = fingerprints.of(*self._held)
        self._readers = [
            *filter(_needs_no_arguments, run.watcher.readers.values()),
            *_definitions(run, called, others),
            *(check.holds for check in folds),
        ]
        self._readers += [functools.partial(_versions, fixed)] if fixed else []
        self._fixed = fixed
        self._memory = [x.detach() for x in fixed]  # so that no later `.data` gets its address
        self._readings = [read() for read in self._readers]

    def has_written_constant(self) -> bool:
        return bool(self._fixed) and _versions(self._fixed) != self._readings[-1]

    def hold(self) -> bool:
        try:
            return (
                region.is_same(self._state, self._contents)
                and all(map(operator.is_, map(dict.get, self._homes, self._keys), self._tensors))
                and fingerprints.of(*self._held) == self._kinds
                and self._objects.holds()
                and all(inner.is_unchanged() for inner in self._regions)
                and [read() for read in self._readers] == self._readings
            )
        except (RuntimeError, ValueError):  # An attribute is now another tensor or array.
            return False


def _versions(tensors: list[Tensor]) -> list[tuple[int, int]]:
    return [(x._version, x.data_ptr()) for x in tensors]


def _definitions(
    run: DryRun, called: list[nn.Module], others: set[nn.Module]
) -> Iterator[Callable[[], Any]]:
    """Readers of what a `Guard` leaves out: classes, functions, and attributes yet to be added."""
    # PyTorch's own layers ask for nothing that they lack.
    own = (x for x in (*called, *others) if references.namespaces(type(x)) or type(x) in _TENSORS)
    tables = [home for module in own for home in (module._parameters, module._buffers)]
    tables += map(vars, others)
    functions = {}
    for value in run.reached:
        if isinstance(value, CellType) and callable(references.referent(value)):
            yield functools.partial(references.referent, value)
    kinds = (FunctionType, ModuleType, type)
    for home in {x if isinstance(x, kinds) else type(x) for x in run.reached}:
        if isinstance(home, type) and issubclass(home, nn.Module):
            tables += references.namespaces(home)
        for space in references.namespaces(home):
            for name in references.named(space, references.usable(home, run.names)):
                if callable(space[name]):
                    functions[name, id(space[name])] = functools.partial(space.get, name)
    yield from functions.values()
    yield lambda: (*map(type, called), *map(len, tables))


def _needs_no_arguments(read: Callable[[], Any]) -> bool:
    try:
        read()
    except TypeError:
        return False
    return True
