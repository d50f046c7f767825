"""Works out the real values of nodes that follow from parameters which Inductor will freeze."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from torchconv import _torch


def is_frozen() -> bool:
    return bool(_torch.inductor_config.freezing) and not torch.is_grad_enabled()


@contextlib.contextmanager
def for_real() -> Iterator[None]:
    """Inductor's passes run under a mode that makes every result fake."""
    with _torch.without_dispatch_modes(), _torch.without_autocast():
        yield


def values(nodes: Sequence[fx.Node]) -> list[Tensor] | None:
    """None if any of them can differ from call to call."""
    known, needed, pending = _parameters(nodes[0].graph), set[fx.Node](), list(nodes)
    while pending:
        if (node := pending.pop()) in known or node in needed:
            continue
        is_builtin = getattr(node.target, "namespace", None) in ("aten", "prims")
        if not is_builtin or torch.Tag.nondeterministic_seeded in node.target.tags:  # type: ignore[union-attr]
            return None
        needed.add(node)
        pending += node.all_input_nodes
    with for_real():
        for node in sorted(needed):
            args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)
            known[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    return [known[node] for node in nodes]


def _parameters(graph: fx.Graph) -> dict[fx.Node, Any]:
    """They are the first inputs. Those that the graph changes or returns stay inputs."""
    context: Any = _torch.TracingContext.try_get()
    if not (is_frozen() and context and context.fw_metadata):
        return {}
    metadata, tensors = context.fw_metadata, context.params_flat_unwrap_subclasses or []
    live = {output.base_idx for output in metadata.output_info}
    live |= {index for index, input in enumerate(metadata.input_info) if input.mutates_data}
    pairs = enumerate(zip(graph.find_nodes(op="placeholder"), tensors, strict=False))
    # The body of a `cond` or a loop is a graph too, whose inputs have no description.
    return {node: tensor for i, (node, tensor) in pairs if i not in live and "desc" in node.meta}
