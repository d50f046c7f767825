"""Reads and changes the calls of our norms in a graph of ATen operators.

One that updates running statistics is wrapped in `auto_functionalized`, and has only keywords.
"""

from __future__ import annotations

from typing import Any

from torch import fx

from torchconv import _torch
from torchconv.model.compiler.nodes import evaluate, operator_of
from torchconv.runtime.memory_passes import MemoryPass


def arguments(node: fx.Node) -> dict[str, Any]:
    if node.target is not operator_of(node):
        return dict(node.kwargs)
    names = (argument.name for argument in _torch.schema_of(node.target).arguments)
    return dict(zip(names, node.args, strict=True))


def spec_of(node: fx.Node) -> MemoryPass:
    return MemoryPass.read(arguments(node)["spec"])


def result_of(node: fx.Node) -> fx.Node | None:
    """The node of its large output."""
    found = [user for user in node.users if user.args[1] == 0]
    return found[0] if len(found) == 1 else None


def change(node: fx.Node, spec: MemoryPass, **tensors: fx.Node) -> None:
    """The nodes of its outputs keep their fake values."""
    changed = arguments(node) | tensors | {"spec": spec.text()}
    if node.target is operator_of(node):
        node.args = (*changed.values(),)
    else:
        node.kwargs = changed
    evaluate(node)
