"""Moves the addition and the activation that follow a convolution into it."""

from __future__ import annotations

import operator

from torch import Tensor, fx

from torchconv.model.fusion import operations
from torchconv.model.fusion.steps import Convolution
from torchconv.model.fusion.tracing import Trace


def absorb(trace: Trace) -> None:
    # Activations first, so that fewer in-place operations stand between others and their additions.
    for rewrite in (_activation, _residual, _activation):
        for node in sorted(trace.convolutions, key=_gives_way):
            step = node.target
            assert isinstance(step, Convolution)
            if len(node.users) == 1 and step.activation.name == "none":
                rewrite(node, step, next(iter(node.users)))


def _gives_way(node: fx.Node) -> bool:
    """A sum of two stays with the 8-bit one that had it when traced, and was calibrated for it."""
    return not (node.meta.get("had_residual") and operations.has_8_bits(node))


def swallow(node: fx.Node, user: fx.Node) -> None:
    if "val" in user.meta:
        node.meta["val"] = user.meta["val"]
    user.replace_all_uses_with(node)
    node.graph.erase_node(user)


def _activation(node: fx.Node, step: Convolution, user: fx.Node) -> None:
    if activation := operations.activation(user):
        step.activation = activation
        swallow(node, user)


def _is_private(node: fx.Node) -> bool:
    """Whether its one user is all that could see it change."""
    if len(node.users) != 1:
        return False
    if isinstance(node.target, Convolution):
        return True
    if operations.name(node) not in operations.UNARY | operations.BINARY:
        return False
    target = node.args[0]
    return not operations.is_in_place(node) or (isinstance(target, fx.Node) and _is_private(target))


def _description(node: fx.Node) -> object:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and (value.shape, value.dtype)


def _residual(node: fx.Node, step: Convolution, user: fx.Node) -> None:
    if operations.name(user) != "add" or len(user.args) != 2 or user.kwargs or node.args[3]:
        return
    first = user.args[1] is node
    residual, in_place = user.args[0 if first else 1], operations.is_in_place(user)
    if residual is node or not isinstance(residual, fx.Node):
        return
    if "val" in node.meta and _description(residual) != _description(node):
        return
    if in_place and first and not _is_private(residual):
        return
    # The convolution moves down to the addition, so its operands must not change on the way.
    if not all(map(operations.is_pure, operations.between(node, user))):
        return
    user.prepend(node)
    node.update_arg(3, residual)
    step.add, step.residual_first = operator.iadd if in_place else operator.add, first
    swallow(node, user)
