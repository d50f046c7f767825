"""Recognises an activation after Inductor has decomposed it into arithmetic."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from torchconv import _torch, activations
from torchconv.model.compiler.nodes import CAST, value
from torchconv.problem import Activation

_LONGEST = 16  # nodes, casts included


def after(start: fx.Node, dtype: torch.dtype) -> tuple[Activation, list[fx.Node]] | None:
    """The activation that is all that is done with `start`, and its nodes, the result last."""
    formulas, nodes, found = {start: "x"}, list[fx.Node](), None
    while len(nodes) < _LONGEST:
        ready = (
            user
            for node in formulas
            for user in node.users
            if user not in formulas and user.op == "call_function"
            if all(operand in formulas for operand in user.all_input_nodes)
        )
        if (node := min(ready, default=None)) is None:
            break
        if node.target is CAST and node.args[1] not in (dtype, torch.float32):
            break
        closed = all(user in formulas or user is node for n in formulas for user in n.users)
        formulas[node] = _formula(node, formulas)
        nodes.append(node)
        if closed and getattr(value(node), "dtype", None) == dtype:
            activation = _recognise(formulas[node], nodes)
            found = (activation, nodes.copy()) if activation else found
    return found


def _recognise(formula: str, nodes: list[fx.Node]) -> Activation | None:
    names = (*activations.NAMES, "gelu_tanh")
    known = [Activation(name) for name in names if name != "leaky_relu"]
    factors = (n.args[1] for n in nodes if n.target is torch.ops.aten.mul.Tensor)
    known += [Activation("leaky_relu", x) for x in factors if isinstance(x, float)][:1]
    return next((activation for activation in known if _formula_of(activation) == formula), None)


def _formula(node: fx.Node, formulas: dict[fx.Node, Any]) -> str:
    if node.target is CAST:
        return formulas[node.all_input_nodes[0]]
    parts = fx.map_arg((*node.args, *node.kwargs.items()), formulas.__getitem__)
    numbers = (float(part) if type(part) is int else part for part in parts)
    return f"{node.target}({', '.join(map(str, numbers))})"


@functools.cache
def _formula_of(activation: Activation) -> str:
    with _torch.without_fake_mode(), _torch.FakeTensorMode():
        function = lambda x: activations.apply(activation, x)  # noqa: E731
        graph = make_fx(function, _torch.inductor_decompositions())(
            torch.empty(2, device="cpu")
        ).graph
    start, *nodes, output = graph.nodes
    formulas = {start: "x"}
    for node in nodes:
        formulas[node] = _formula(node, formulas)
    return formulas[output.all_input_nodes[0]]
