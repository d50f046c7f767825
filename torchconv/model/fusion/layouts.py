"""Lets activations stay channels-last until something could tell.

A value is *displaced* if it comes from a convolution by operations that pass a layout on. For each,
the graph can work out whether it was channels-last in the original model, and restore it.
"""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import fx

from torchconv.model.fusion import epilogues, operations, steps
from torchconv.model.fusion.steps import Convolution
from torchconv.problem import Activation


def restore_where_seen(graph: fx.Graph) -> None:
    walk = _Walk(graph)
    for node in list(graph.nodes):
        if not node._erased:
            with graph.inserting_before(node):
                walk.visit(node)
    for node in reversed(walk.added):
        if not node.users:
            graph.erase_node(node)


class _Walk:
    def __init__(self, graph: fx.Graph) -> None:
        self.added: list[fx.Node] = []
        self._graph = graph
        self._options = ""  # of the latest convolution
        # For each displaced value, whether it was channels-last: a bool, or a node that gives one.
        self._was: dict[Any, fx.Node | bool] = {}
        # What has taken a value's place. A displaced tensor so has one name at a time, and whatever
        # changes it in place, or changes its restored copy, is seen by all that follows.
        self._successors: dict[fx.Node, fx.Node] = {}
        # On a CPU, a 3D max pool refuses channels-last images, as when it pools their channels.
        ranks = {x.target.spelled[0] for x in graph.nodes if isinstance(x.target, Convolution)}
        self._unary = operations.UNARY - {"max_pool3d"} if 2 in ranks else operations.UNARY

    def visit(self, node: fx.Node) -> None:
        node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), self._latest)
        displaced = [operand for operand in node.all_input_nodes if operand in self._was]
        kind = operations.name(node)
        if isinstance(node.target, Convolution):
            self._options = node.target.options
            if displaced or "weight_was" in node.meta:
                self._was[node] = self._convolution(node, node.target)
        elif not displaced or kind in operations.BLIND or _permutes_for_the_blind(node):
            return
        elif kind in operations.UNARY | operations.BINARY and operations.is_in_place(node):
            if (target := node.args[0]) in displaced:
                self._was[node], self._successors[target] = self._was[target], node  # type: ignore[index]
        elif (kind in self._unary or _pads_with_a_constant(node)) and displaced == [node.args[0]]:
            self._was[node] = self._was[node.args[0]]
        elif kind in operations.BINARY and len(node.args) == 2:
            self._was[node] = self._combine(*node.args)
        elif node.target is F.group_norm and displaced == [node.args[0]]:
            self._group_norm(node)
        elif kind == "cat" and isinstance(parts := node.args[0], (list, tuple)):
            were = [self._was.get(part) for part in parts]
            alike = len(set(were)) == 1
            self._was[node] = self._was[parts[0]] if alike else self._call(steps.join, parts, were)
        else:
            for operand in displaced:
                restored = self._call(steps.restore, operand, self._was[operand])
                node.replace_input_with(operand, restored)
                if kind not in operations.FRESH:
                    self._successors[operand] = restored

    def _convolution(self, node: fx.Node, step: Convolution) -> fx.Node | bool:
        input, _, _, residual = node.args
        if step.promised in ("nchw", "nhwc"):
            was: Any = step.promised == "nhwc"
        elif node.meta.get("weight_was") or step.spelled[0] == 1:
            # PyTorch makes a 1D input contiguous.
            was = node.meta.get("weight_was", False)
        else:
            was = (
                self._was[input]
                if input in self._was
                else self._call(steps.is_channels_last, input)
            )
        if step.residual_first and self._was.get(residual) is not was:
            was = self._call(steps.combine, residual, self._was.get(residual), None, was)
        return was

    def _group_norm(self, node: fx.Node) -> None:
        input, was = node.args[0], self._was[node.args[0]]
        self._was[node] = self._call(steps.after_group_norm, input, was)
        activation = operations.activation(*node.users) if len(node.users) == 1 else None
        if activation:
            epilogues.swallow(node, *node.users)
        keywords = ("num_groups", "weight", "bias", "eps")
        node.args = (input, was, *(operations.argument(node, *at) for at in enumerate(keywords, 1)))
        node.target, node.kwargs = steps.GroupNorm(activation or Activation(), self._options), {}

    def _combine(self, *operands: Any) -> fx.Node | bool:
        were = [self._was.get(x) if isinstance(x, fx.Node) else None for x in operands]
        known = {was for x, was in zip(operands, were, strict=True) if isinstance(x, fx.Node)}
        if len(known) == 1:
            return known.pop()  # type: ignore[return-value]
        return self._call(steps.combine, operands[0], were[0], operands[1], were[1])

    def _latest(self, node: fx.Node) -> fx.Node:
        while node in self._successors:
            node = self._successors[node]
        return node

    def _call(self, function: Any, *args: Any) -> fx.Node:
        self.added.append(self._graph.call_function(function, args))
        return self.added[-1]


def _pads_with_a_constant(node: fx.Node) -> bool:
    """The other modes drop the layout on some devices."""
    is_pad = operations.name(node) == "pad"
    return is_pad and operations.argument(node, 2, "mode", "constant") == "constant"


def _permutes_for_the_blind(node: fx.Node) -> bool:
    """As between a depthwise layer and its layer norm, where channels-last is what is wanted."""
    if operations.name(node) not in ("permute", "transpose") or len(node.users) != 1:
        return False
    following = next(later for later in operations.between(node) if later.op != "get_attr")
    return following in node.users and operations.name(following) in operations.BLIND
