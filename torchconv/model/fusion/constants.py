"""Finds the values in a graph that follow from parameters and buffers alone, and works them out."""

from __future__ import annotations

import operator
from collections.abc import Container, Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from torchconv.model.fusion import effects, operations
from torchconv.model.fusion.steps import Convolution

Place = tuple[nn.Module, str]

_NAMES = {"reshape", "reshape_as", "view", "view_as", "unsqueeze", "sqrt", "rsqrt", "var", "std"}
_NAMES |= {"__getitem__"}
_FUNCTIONS = {operator.getitem, *(getattr(torch, name) for name in _NAMES if hasattr(torch, name))}
_ARITHMETIC = operations.BINARY | {"neg", "abs", "exp", "mean", "sum", "batch_norm"}


class Constants:
    def __init__(self, graph: fx.Graph, changing: Container[Hashable]) -> None:
        """`changing` has the memory of tensors that are none. Nor are those of a called module."""
        called = (node.target for node in graph.nodes if isinstance(node.target, nn.Module))
        running = {inner for module in called for inner in module.modules()}
        self._graph = graph
        self._formulas: dict[fx.Node, str] = {}
        for node in graph.nodes:
            if place := node.meta.get("tensor"):
                if effects.memory(getattr(*place)) in changing:
                    # Another module that holds it now may not be given its successor.
                    node.meta["tensor"] = node.meta.get("read_from", place)
                elif place[0] not in running:
                    self._formulas[node] = f"{id(place[0])}.{place[1]}"
            elif _is_computable(node) and self.has(node.all_input_nodes) and _is_only_read(node):
                self._formulas[node] = f"{node.target}{self.formula((node.args, node.kwargs))}"

    def has(self, operands: Any) -> bool:
        return all(node in self._formulas for node in _nodes(operands))

    def formula(self, operands: Any) -> str:
        """The same in every graph of a model."""
        return str(fx.map_arg(operands, self._formulas.__getitem__))

    def sources(self, operands: Any) -> list[Place]:
        places: list[Place] = []
        for node in _nodes(operands):
            read = node.op == "get_attr"
            places += [node.meta["tensor"]] if read else self.sources(node.all_input_nodes)
        return places

    def value(self, operands: Any, dtype: torch.dtype) -> Any:
        """Worked out from the parameters and buffers, with the floating ones cast to `dtype`."""

        def evaluate(node: Any) -> Tensor:
            if node.op == "get_attr":
                tensor = getattr(*node.meta["tensor"])
                return tensor.to(dtype) if tensor.is_floating_point() else tensor
            args, kwargs = fx.map_arg((node.args, node.kwargs), evaluate)
            if node.op == "call_method":
                return getattr(args[0], node.target)(*args[1:], **kwargs)
            return node.target(*args, **kwargs)

        return fx.map_arg(operands, evaluate)

    def erase_unused(self) -> None:
        for node in reversed(self._graph.nodes):
            if not node.users and (node in self._formulas or node.op == "get_attr"):
                self._graph.erase_node(node)


def busy(graph: fx.Graph) -> set[Place]:
    """The tensors that it writes to, or hands to something that might."""
    reads = graph.find_nodes(op="get_attr")
    return {node.meta["tensor"] for node in reads if not _is_only_read(node)}


def _nodes(operands: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(operands, found.append)
    return found


def _is_computable(node: fx.Node) -> bool:
    if node.op == "call_method" and node.target in _NAMES:
        return True
    known = node.target in _FUNCTIONS or operations.name(node) in _ARITHMETIC
    return known and "out" not in node.kwargs and not _writes(node)


def _writes(node: fx.Node) -> bool:
    if node.target is F.batch_norm and node.kwargs["training"] is not False:
        return operations.argument(node, 1, "running_mean") is not None
    return operations.is_in_place(node)


def _is_only_read(node: fx.Node) -> bool:
    for user in node.users:
        kind = operations.name(user)
        if isinstance(user.target, Convolution) or kind == "size":
            continue
        if kind in _ARITHMETIC:
            if _writes(user) and (user.args[0] is node or kind == "batch_norm"):
                return False
        elif not (_is_computable(user) and _is_only_read(user)):  # It may be a view.
            return False
    return True
