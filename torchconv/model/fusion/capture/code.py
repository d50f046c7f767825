"""Turns a captured graph into a Python function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx


def generate(graph: fx.Graph, held: Sequence[Tensor], name: str) -> Callable[..., tuple[Any, ...]]:
    """The function empties a list of its inputs, so that each can be freed after its last use."""
    inputs, first = graph.find_nodes(op="placeholder"), next(iter(graph.nodes))
    with graph.inserting_before(first):
        box = graph.placeholder("inputs")
        for node in inputs:
            node.replace_all_uses_with(graph.call_method("pop", (box, 0)))
    for node in inputs:
        graph.erase_node(node)
    objects = SimpleNamespace(**{f"held_{place}": tensor for place, tensor in enumerate(held)})
    for place, node in enumerate([*graph.nodes]):
        if node.op == "call_function":  # fx would write some operators wrongly.
            setattr(objects, f"step_{place}", node.target)
            node.op, node.target = "call_module", f"step_{place}"
    code = graph.python_code("self")
    names: dict[str, Any] = code.globals | {"torch": torch}
    exec(compile(code.src, f"<captured {name}>", "exec"), names)
    return functools.partial(names["forward"], objects)
