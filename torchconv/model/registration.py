"""Tells torch.compile about torchconv once it is loaded, which takes seconds, and no sooner."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from typing import Any


def _name_the_backend(registry: Any) -> None:
    """The package's own entry point does this too, but only where the package is installed."""
    from importlib.metadata import EntryPoint

    entry = EntryPoint("torchconv", "torchconv.model.compiler:backend", "torch_dynamo_backends")
    registry._BACKENDS.setdefault(entry.name, entry)


class _JointPass:
    """Inductor's custom-pass settings belong to the user, so this joins its own list of passes."""

    def apply(self, graph: Any) -> int:
        from torchconv.model import compiler

        return compiler.optimise(graph)


_ACTIONS: dict[str, Callable[[Any], None]] = {
    "torch._dynamo.backends.registry": _name_the_backend,
    "torch._inductor.fx_passes.joint_graph": lambda m: m.pass_patterns.append(_JointPass()),
}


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
                    _ACTIONS[name](module)

            spec.loader.exec_module = execute_and_act
        return spec


def register() -> None:
    for name in _ACTIONS.keys() & sys.modules.keys():
        _ACTIONS[name](sys.modules[name])
    sys.meta_path.insert(0, _AfterImport())
