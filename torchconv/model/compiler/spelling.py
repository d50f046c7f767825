"""Spells the nodes of a graph of ATen operators in the operations of a chain."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from torchconv import kernels
from torchconv.chain import OPS
from torchconv.frontend.memory_ops import NORM
from torchconv.model.compiler import activations, norm_nodes
from torchconv.model.compiler.nodes import CAST, has_shape, hints, name_of, value
from torchconv.problem import Activation

aten = torch.ops.aten

# A node, a number, or a tuple of an operation's name and its operands.
Term = Any
_SYNONYMS = {"clamp_min": "maximum", "clamp_max": "minimum"}
_REDUCTIONS: dict[Any, str] = {aten.sum.dim_IntList: "channel_sum", aten.mean.dim: "channel_mean"}


class Spelling(NamedTuple):
    term: Term
    inner: Sequence[fx.Node] = ()  # the further nodes that it covers, which nothing else uses


def walk(term: Term) -> list[Term]:
    operands = term[1:] if isinstance(term, tuple) else ()
    return [term, *(part for operand in operands for part in walk(operand))]


def is_large(node: Any) -> bool:
    """Whether it has positions. What has none is left to Inductor, which may fold it."""
    return _is_float(node) and 3 <= value(node).dim() <= 5 and size(node, 2) > 1


def size(node: fx.Node, first_axis: int = 0) -> int:
    return math.prod(hints(value(node).shape[first_axis:]))


def _is_float(node: Any) -> bool:
    tensor = value(node)
    return (
        isinstance(tensor, Tensor) and tensor.dtype in kernels.DTYPES and all(hints(tensor.shape))
    )


def activations_of(graph: fx.Graph) -> dict[fx.Node, Spelling]:
    """By their last nodes. Our kernels have quicker formulas than Inductor's decompositions."""
    found = {}
    for node in filter(is_large, graph.nodes):
        if after := activations.after(node, value(node).dtype):
            found[after[1][-1]] = Spelling(_activated(after[0], node), after[1])
    return found


def _activated(activation: Activation, x: Term) -> Term:
    return {
        "none": x,
        "relu": ("maximum", x, 0),
        "relu6": ("minimum", ("maximum", x, 0), 6),
        "leaky_relu": ("leaky_relu", x, activation.slope),
    }.get(activation.name, (activation.name, x))


def spell(node: fx.Node) -> Spelling | None:
    found = is_large(node) and (copy(node) or _norm(node) or _sum(node) or _arithmetic(node))
    if not found:
        return None
    for term in walk(found.term):
        is_tensor = _is_float(term) and value(term).device == value(node).device
        if not (is_tensor or type(term) in (tuple, int, float)):
            return None
    return found


def copy(node: Any) -> Spelling | None:
    """One that may change the layout or the dtype. As in Inductor's kernels, it does not round."""
    if node.target in (CAST, aten.clone.default):
        return Spelling(node.args[0]) if is_large(node.args[0]) else None
    if node.target is not aten.permute.default or node.args[0].target is not aten.clone.default:
        return None
    packed = node.args[0]
    moved = packed.args[0]
    if moved.target is not aten.permute.default or len(packed.users) + len(moved.users) > 2:
        return None
    order = [moved.args[1][axis] for axis in node.args[1]]
    return Spelling(moved.args[0], (packed, moved)) if order == [*range(len(order))] else None


def padding(node: Any) -> tuple[tuple[int, int], ...] | None:
    """Zeros before and after each spatial axis."""
    if node.target is not aten.constant_pad_nd.default or node.args[2:] not in ((), (0,)):
        return None
    amounts, rank = [*node.args[1]], value(node).dim() - 2
    if len(amounts) > 2 * rank or not all(type(n) is int and n >= 0 for n in amounts):
        return None
    amounts += [0] * (2 * rank - len(amounts))
    return tuple(zip(amounts[::2], amounts[1::2], strict=True))[::-1]


def _norm(node: Any) -> Spelling | None:
    if node.target is not operator.getitem or (call := node.args[0]).target is not NORM:
        return None
    given, settings = norm_nodes.arguments(call), norm_nodes.spec_of(call).settings
    if settings.spans_batch or len(call.users) > 1:
        return None
    x: Term = "group_norm", given["source"], settings.groups, settings.eps
    for name, vector in (("mul", given["weight"]), ("add", given["bias"])):
        x = (name, x, ("channels", vector)) if vector else x
    x = ("add", x, given["residual"]) if given["residual"] else x
    return Spelling(_activated(settings.activation, x), (call,))


def _sum(node: Any) -> Spelling | None:
    if node.target not in _REDUCTIONS or node.args[2:] != (True,):
        return None
    axes = [axis % value(node).dim() for axis in node.args[1] or ()]
    return Spelling((_REDUCTIONS[node.target], node.args[0])) if axes == [1] else None


def _arithmetic(node: Any) -> Spelling | None:
    name = _SYNONYMS.get(name_of(node) or "", name_of(node))
    if name not in OPS or node.kwargs or torch.Tag.pointwise not in node.target.tags:
        return None
    is_binary = name in ("add", "sub", "mul", "div", "pow", "maximum", "minimum")
    if len(node.args) != 1 + is_binary or name in ("softplus", "elu", "leaky_relu"):
        return None
    if is_binary and _is_spread(node.args[1], node.args[0]):
        return Spelling((name, node.args[0], node.args[1].args[0]), node.args[1:])
    return Spelling((name, *node.args))


def _is_spread(operand: Any, other: Any) -> bool:
    """Whether it is expanded only to where broadcasting against the other would take it."""
    return (
        getattr(operand, "target", None) is aten.expand.default
        and len(operand.users) == 1
        and operand is not other
        and is_large(other)
        and has_shape(value(operand), value(other).shape)
    )
