"""Leaves a graph in which no value's layout matters, nor whether it is a copy or a view.

A *family* is the nodes that may share memory. One that is changed in place, that an operation reads
the strides of, or that the caller gets several views of, is *kept*: its first member is put back in
the model's own layout, and no rewrite knows the others. Any other result gets its layout last.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from torchconv import _torch
from torchconv.model.fusion import operations
from torchconv.model.fusion.capture import nodes, strides
from torchconv.model.fusion.capture.steps import Kept, restore

_READS_STRIDES = {"as_strided", "as_strided_", "stride", "is_contiguous", "storage_offset"}
_READS_STRIDES |= {"view_as_complex", "new_empty_strided", "is_set_to", "set_", "resize_"}
_WRITTEN, _STRIDES, _RETURNED = "changed in place", "its strides are read", "returned as a view"


def free(graph: fx.Graph) -> None:
    _undo_writes(graph)
    families, results = _families(graph), graph.output_node().all_input_nodes
    reasons: dict[fx.Node, str] = {}
    for node in graph.nodes:
        for changed in node.meta.get("writes", ()):
            reasons[families[changed][0]] = _WRITTEN
        if _reads_strides(node):
            reasons |= {families[operand][0]: _STRIDES for operand in node.all_input_nodes}
    for result in filter(nodes.is_tensor, results):
        family = families[result]
        family[0].meta["is_seen"] = True
        is_alone = sum(other in family for other in results) == 1
        if not (is_alone and strides.is_dense(result.meta["val"]) and _is_made(family[0])):
            reasons.setdefault(family[0], _RETURNED)
    for root, reason in reasons.items():
        _keep(families[root], reason)
    for node in [*graph.nodes]:
        if node.meta.get("excluded") and not isinstance(node.target, Kept):
            _hide(node, "excluded")
        elif node.op == "call_method" and node.target in ("view", "view_as"):
            node.target = node.target.replace("view", "reshape")
            node.kwargs = {"shape" if k == "size" else k: v for k, v in node.kwargs.items()}
    for result in filter(nodes.is_tensor, results):
        if families[result][0] not in reasons:
            graph.output_node().replace_input_with(result, _restored(result))


def _families(graph: fx.Graph) -> dict[fx.Node, list[fx.Node]]:
    """Each in the graph's order. A node shares the memory of at most one earlier family."""
    families: dict[fx.Node, list[fx.Node]] = defaultdict(list)
    for node in graph.nodes:
        if aliases := node.meta.get("aliases"):
            families[node] = families[aliases[0]]
        families[node].append(node)
    return families


def _undo_writes(graph: fx.Graph) -> None:
    """Those whose operand nothing looks at again."""
    families, places = _families(graph), {node: at for at, node in enumerate(graph.nodes)}
    for node, place in places.items():
        if not node.meta.get("writes") or node.meta["writes"] != [*node.args[:1]]:
            continue
        earlier = (member for member in families[node.args[0]] if places[member] < place)
        if any(places[user] > place for member in earlier for user in member.users):
            continue
        if nodes.is_tensor(node) and strides.is_dense(node.meta["val"]) and _out_of_place(node):
            node.meta |= {"writes": [], "aliases": []}


def _out_of_place(node: fx.Node) -> bool:
    """Respells it, if that gives the same dtype and shape."""
    name, value = nodes.name(node), node.meta["val"]
    plain = name.removesuffix("_")
    others = [other.meta["val"] for other in node.all_input_nodes if nodes.is_tensor(other)]
    if "out" in node.kwargs or any(other.dtype != value.dtype for other in others):
        return False
    if name in ("exp_", "pow_") and value.dtype != torch.float32 and _torch.has_autocast():
        return False  # On a GPU, autocast widens them unless they are in place.
    if node.kwargs.get("inplace"):
        node.update_kwarg("inplace", False)
    elif plain == name or plain not in operations.UNARY | operations.BINARY | {"clamp", "pow"}:
        return False
    elif node.op == "call_method":
        node.target = plain
    else:
        node.target = getattr(F, plain, None) or getattr(torch, plain)
    return True


def _reads_strides(node: fx.Node) -> bool:
    name = nodes.name(node)
    if name == "view":
        return any(isinstance(x, torch.dtype) for x in (*node.args, *node.kwargs.values()))
    if name == "max_pool3d":  # On a CPU it refuses channels-last images.
        return bool(node.meta["val"].dim() == 4)
    # Someone else's operator may take a layout for granted.
    home = str(getattr(node.target, "__module__", "")).removeprefix("torch._ops.")
    is_operator = type(node.target).__module__ == "torch._ops"
    return name in _READS_STRIDES or (is_operator and home not in ("aten", "torchconv"))


def _is_made(node: fx.Node) -> bool:
    return node.op not in ("placeholder", "get_attr")


def _keep(family: list[fx.Node], reason: str) -> None:
    root, *others = family
    root.meta["is_seen"] = True
    if _is_made(root) and nodes.is_tensor(root):
        pin = nodes.after(root, Kept(restore, ""), (root, strides.order_of(root.meta["val"])))
        pin.meta["val"] = root.meta["val"]
        root.replace_all_uses_with(pin, lambda user: user is not pin)
    for member in others:
        _hide(member, reason)


def _hide(node: fx.Node, reason: str) -> None:
    function: Any = node.target
    label = "" if function is operator.getitem else f"{nodes.name(node)} ({reason})"
    function = getattr(Tensor, function) if node.op == "call_method" else function
    node.op, node.target = "call_function", Kept(function, label)


def _restored(result: fx.Node) -> fx.Node:
    queries = [*filter(nodes.is_query, result.users)]
    is_copy = nodes.name(result) == "clone" and len(result.users) == 1 + len(queries)
    source = result.args[0] if is_copy else result
    node = nodes.after(result, restore, (source, strides.order_of(result.meta["val"]), is_copy))
    node.meta["val"] = result.meta["val"]
    for query in queries if is_copy else ():
        query.update_arg(0, node)
    return node
