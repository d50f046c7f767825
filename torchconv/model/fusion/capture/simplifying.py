"""Removes the operations that change nothing, and the questions about shapes."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from torchconv.model.fusion.capture import nodes, shapes, sizes, vocabulary
from torchconv.model.fusion.capture.steps import Kept, unjoined
from torchconv.model.fusion.steps import Convolution

_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}


def simplify(graph: fx.Graph, assumes: bool) -> None:
    """If it `assumes`, a reshape or slice that changed nothing never will, and paddings stay."""
    known = shapes.Shapes()
    for node in [*graph.nodes]:
        name, source = nodes.name(node), next(iter(node.args), None)
        if name == "stack":
            _stack_by_joining(node, known)
        if not (isinstance(source, fx.Node) and nodes.is_tensor(source)):
            continue
        if nodes.is_query(node):
            _replace(node, known.of(source))
        elif name == "pad" and assumes and len(node.args) > 1:
            node.update_arg(1, [_settled(node, amount) for amount in node.args[1]])  # type: ignore[union-attr]
        elif name == "reshape" and assumes and _is_alike(node, source):
            _drop_reshape(node, source, known)
        elif assumes and (index := shapes.slices(node)) and _is_alike(node, source):
            _drop_slice(node, source, index, known)
        elif _is_neutral(node, name, source):
            _replace(node, source)


def _replace(node: fx.Node, other: Any) -> None:
    for user in [*node.users]:
        user.args, user.kwargs = fx.map_arg(
            (user.args, user.kwargs), lambda x: other if x is node else x
        )
    node.graph.erase_node(node)


def _is_alike(node: fx.Node, source: fx.Node) -> bool:
    new, old = node.meta["val"], source.meta["val"]
    return (new.shape, new.dtype) == (old.shape, old.dtype)


def _settled(node: fx.Node, amount: Any) -> Any:
    if not isinstance(amount, fx.Node) or nodes.is_tensor(amount):
        return amount
    nodes.before(node, sizes.check, (amount, amount.meta["val"]))
    return amount.meta["val"]


def _drop_reshape(node: fx.Node, source: fx.Node, known: shapes.Shapes) -> None:
    wanted: Any = (*node.args[1:], *node.kwargs.values())
    wanted = wanted[0] if wanted and isinstance(wanted[0], (tuple, list)) else wanted
    if not any(map(nodes.is_tensor, wanted)):
        same = nodes.before(node, shapes.is_reshaped_as, (known.of(source), wanted))
        same.meta["val"] = True
        nodes.before(node, sizes.check, (same, True))
        _replace(node, source)


def _drop_slice(node: fx.Node, source: fx.Node, index: Any, known: shapes.Shapes) -> None:
    """One with a fixed bound, as for the last frames, is whole only by chance."""
    ends = [end for part in index for end in (part.start or None, part.stop, part.step)]
    if all(end is None or isinstance(end, fx.Node) for end in ends) and _feeds_steps(node):
        same = nodes.before(node, shapes.is_whole, (known.of(source), index))
        same.meta["val"] = True
        nodes.before(node, sizes.check, (same, True))
        _replace(node, source)


def _stack_by_joining(node: fx.Node, known: shapes.Shapes) -> None:
    """As when frames are interleaved. A concatenation stays channels-last, and a stack does not."""
    given = nodes.bind(node, "tensors", dim=0)
    if not (given and type(given[1]) is int and isinstance(pieces := given[0], (tuple, list))):
        return
    value = node.meta["val"]
    # Next to the channels, the reshape that tends to follow would be a copy.
    if not (nodes.is_float(node) and 3 <= (axis := given[1] % value.dim()) < value.dim() - 1 <= 5):
        return
    sizes_of = [known.of(piece) for piece in pieces]
    joined = nodes.before(node, torch.cat, ([*pieces], axis))
    joined.meta |= node.meta | {"val": value.flatten(axis, axis + 1)}
    node.target, node.args, node.kwargs = unjoined, (joined, axis, sizes_of), {}


def _feeds_steps(node: fx.Node) -> bool:
    """PyTorch's own operations, such as attention, may be faster for it."""
    users = (user for user in node.users if not nodes.is_query(user))
    ours = ("pad", "cat", "interpolate")
    return all(
        isinstance(user.target, Convolution) or nodes.name(user) in ours or vocabulary.spell(user)
        for user in users
    )


def _is_neutral(node: fx.Node, name: str, source: fx.Node) -> bool:
    """A copy stays if the caller gets it, or if its source may yet be changed."""
    if name in ("contiguous", "detach"):
        return name == "detach" or _feeds_steps(node)
    if node.meta.get("is_seen") or isinstance(source.target, Kept) or node.kwargs:
        return False
    if name == "clone":
        return True
    is_number = len(node.args) == 2 and type(node.args[1]) in (int, float)
    return is_number and bool(node.args[1] == _NEUTRAL.get(name)) and _is_alike(node, source)
