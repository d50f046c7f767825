"""Moves into a norm what would otherwise take a pass of its own: a residual, or autocast's casts.

An activation after a residual follows it in, if the backward pass needs only its result.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from torchconv.frontend.memory_ops import NORM_BACKWARD
from torchconv.model.compiler import activations, norm_nodes
from torchconv.model.compiler.nodes import CAST, evaluate, has_shape, has_strides, value


def absorb(node: fx.Node) -> None:
    if node.target is NORM_BACKWARD:
        _take_narrow_gradient(node)
    elif result := norm_nodes.result_of(node):
        _add_residual(node, result)
        _give_narrow_result(node, result)


def _add_residual(node: fx.Node, result: Any) -> None:
    spec, total = norm_nodes.spec_of(node), next(iter(result.users), None)
    if total is None or len(result.users) != 1 or spec.settings.activation.name != "none":
        return
    if total.target is not torch.ops.aten.add.Tensor or total.kwargs:
        return
    residual = next((x for x in total.all_input_nodes if x is not result), None)
    if not (residual and _is_like(value(residual), value(result))):
        return
    activation, nodes = activations.after(total, value(result).dtype) or (None, [])
    nodes = [total, *nodes]
    # The norm has to wait for its residual, and what follows may count on the strides.
    is_late = all(reader >= total for output in node.users for reader in output.users)
    if not (is_late and has_strides(value(nodes[-1]), value(result).stride())):
        return
    for moved in (node, *sorted(node.users)):
        total.prepend(moved)
    if activation:
        spec = spec._replace(settings=spec.settings._replace(activation=activation))
    norm_nodes.change(node, spec, residual=residual)
    nodes[-1].replace_all_uses_with(result)
    for absorbed in reversed(nodes):
        node.graph.erase_node(absorbed)


def _is_like(tensor: Any, result: Tensor) -> bool:
    return (
        isinstance(tensor, Tensor)
        and (tensor.dtype, tensor.device) == (result.dtype, result.device)
        and has_shape(tensor, result.shape)
    )


def _give_narrow_result(node: fx.Node, result: fx.Node) -> None:
    """Autocast has a group norm give float32, which the next convolution rounds."""
    given, casts = norm_nodes.arguments(node), [*result.users]
    dtype = value(given["source"]).dtype
    if given["residual"] or not all(x.target is CAST and x.args[1] == dtype for x in casts):
        return
    spec = norm_nodes.spec_of(node)
    norm_nodes.change(node, spec._replace(dtype=str(dtype).removeprefix("torch.")))
    evaluate(result)
    for cast in casts:
        cast.replace_all_uses_with(result)
        node.graph.erase_node(cast)


def _take_narrow_gradient(node: fx.Node) -> None:
    given = norm_nodes.arguments(node)
    cast = given["grad"]
    if cast.target is CAST and cast.args[1] == torch.float32:
        narrow = cast.args[0]
        if value(narrow).dtype == value(given["source"]).dtype:
            norm_nodes.change(node, norm_nodes.spec_of(node), grad=narrow)
