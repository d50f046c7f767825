"""Tells torch.compile about torchconv once it is loaded, which takes seconds, and no sooner."""

from __future__ import annotations

import importlib.util
import logging
import sys
import warnings
from collections.abc import Callable
from typing import Any

from torchconv import _torch
from torchconv.frontend import memory_ops  # noqa: F401 (a graph from Inductor's cache calls them)

_logger = logging.getLogger("torchconv")


def _name_the_backend(registry: Any) -> None:
    """The package's own entry point does this too, but only where the package is installed."""
    from importlib.metadata import EntryPoint

    entry = EntryPoint("torchconv", "torchconv.model.compiler:backend", "torch_dynamo_backends")
    _torch.add_backend(registry, entry)


class _JointPass:
    """Inductor's custom-pass settings belong to the user, so this joins its own list of passes."""

    def apply(self, graph: Any) -> int:
        # Every graph in the process comes here, and most are none of our business.
        # An operator that writes to a tensor is the first argument of a wrapper.
        targets = (target for node in graph.nodes for target in (node.target, *node.args[:1]))
        if not any(getattr(target, "namespace", None) == "torchconv" for target in targets):
            return 0
        try:
            from torchconv.model import compiler

            return compiler.optimise(graph)
        except (ImportError, _torch.MissingError) as error:
            # Each rewrite leaves a graph that is right.
            warnings.warn(f"torchconv cannot optimise this graph: {error}", stacklevel=1)
            return 0


_ACTIONS: dict[str, Callable[[Any], None]] = {
    _torch.BACKEND_REGISTRY: _name_the_backend,
    _torch.JOINT_PASSES: lambda module: module.pass_patterns.append(_JointPass()),
}


def _act(name: str, module: Any) -> None:
    """This runs inside torch's own import, which a failure of ours must not end."""
    try:
        _ACTIONS[name](module)
    except Exception as error:
        _logger.warning("torchconv cannot add itself to %s: %s", name, error)


class _AfterImport:
    """An import finder that finds nothing itself."""

    def __init__(self) -> None:
        self._asking: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _ACTIONS or name in self._asking:
            return None
        self._asking.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._asking.remove(name)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: Any) -> None:
                execute(module)
                if module.__name__ == name:
                    _act(name, module)

            spec.loader.exec_module = execute_and_act
        return spec


def register() -> None:
    for name in _ACTIONS.keys() & sys.modules.keys():
        _act(name, sys.modules[name])
    sys.meta_path.insert(0, _AfterImport())
