"""Reads and adds the nodes of a captured graph."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from torchconv.model.fusion.capture import sizes

INTEGERS = (torch.int32, torch.int64)
_SYNONYMS = {"concat": "cat", "concatenate": "cat", "clip": "clamp", "multiply": "mul"}
_SYNONYMS |= {"divide": "div", "true_divide": "div", "subtract": "sub", "negative": "neg"}
_SYNONYMS |= {"moveaxis": "movedim", "swapaxes": "transpose", "linalg_vector_norm": "norm"}


def name(node: fx.Node) -> str:
    """Of one of PyTorch's functions or methods. Anything else has none."""
    found: Any = node.target if node.op == "call_method" else ""
    if node.op == "call_function" and type(node.target).__module__ != "torch._ops":
        home = getattr(node.target, "__module__", None) or ""
        found = getattr(node.target, "__name__", "") if home.split(".")[0] == "torch" else ""
    return _SYNONYMS.get(found, found)


def bind(node: fx.Node, *names: str, **defaults: Any) -> list[Any] | None:
    """Its arguments in the order given. None if it has others."""
    order = [*names, *defaults]
    given = defaults | dict(zip(order, node.args, strict=False)) | dict(node.kwargs)
    if len(node.args) > len(order) or given.keys() != {*order}:
        return None
    return [given[key] for key in order]


def is_tensor(node: Any) -> bool:
    return isinstance(node, fx.Node) and isinstance(node.meta.get("val"), Tensor)


def is_float(node: Any) -> bool:
    dtypes = (torch.float32, torch.float16, torch.bfloat16)
    return is_tensor(node) and node.meta["val"].dtype in dtypes


def is_query(node: fx.Node) -> bool:
    """For a tensor's shape."""
    return node.target is getattr and bool(node.args[1] == "shape")


def value(operand: Any) -> Any:
    """As it was in the captured call."""
    return fx.node.map_arg(operand, lambda node: node.meta["val"])


def after(node: fx.Node, function: Any, args: tuple[Any, ...]) -> fx.Node:
    with node.graph.inserting_after(node):
        added = node.graph.create_node("call_function", function, args, None, "v")
    added.meta |= {"writes": [], "caller": node.meta.get("caller")}
    return added


def before(node: fx.Node, function: Any, args: tuple[Any, ...]) -> fx.Node:
    return after(node.prev, function, args)


def remove_unused(graph: fx.Graph) -> None:
    for node in reversed([*graph.nodes]):
        # Someone else's operator may have effects that its schema does not state.
        matters = node.target is sizes.check or type(node.target).__module__ == "torch._ops"
        matters = matters or node.op in ("placeholder", "output") or node.meta.get("writes")
        if not (node.users or matters):
            graph.erase_node(node)
