"""Moves what follows a forward pass into it: per-channel arithmetic, a residual, an activation.

A value that the backward pass needs has a second user, which ends the chain there.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torchconv.model import scaling
from torchconv.model.compiler import activations, frozen
from torchconv.model.compiler.nodes import (
    CAST,
    RUN_PASS,
    has_shape,
    has_strides,
    insert,
    spec_of,
    value,
)
from torchconv.problem import Activation, user_direction

aten = torch.ops.aten
ADD, SUB, MUL = aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor


@dataclass
class _Chain:
    nodes: list[fx.Node]  # the pass first
    affine: list[tuple[Any, fx.Node]] = field(default_factory=list)  # operator, per-channel operand
    residual: fx.Node | None = None
    activation: Activation | None = None


def drop_units(graph: fx.Graph) -> None:
    """Removes factors of 1, as in diffusers' blocks. Between our operators each would be a pass."""
    for target in (MUL, aten.div.Tensor):
        for node in graph.find_nodes(op="call_function", target=target):
            source, factor = node.args
            if type(factor) not in (int, float) or factor != 1 or not isinstance(source, fx.Node):
                continue
            is_fresh = source.target in (RUN_PASS, ADD) and len(source.users) == 1
            if is_fresh and value(source).dtype == value(node).dtype:
                node.replace_all_uses_with(source)
                graph.erase_node(node)


def absorb(node: fx.Node) -> None:
    spec = spec_of(node)
    if user_direction(spec.direction, spec.transposed) != "forward":
        return
    if spec.activation_name != "none":
        return
    chain = _longest_chain(node, _could_scale(node))
    if any(target is MUL for target, _ in chain.affine) and not _may_fold(node, chain.affine):
        chain = _longest_chain(node, scales=False)
    if len(chain.nodes) == 1:
        return
    last = chain.nodes[-1]
    # What follows may count on the strides of the chain's result.
    if not has_strides(value(last), value(node).stride()):
        return
    weight, bias = _fold(node, chain.affine, last) if chain.affine else node.args[1:3]
    if chain.activation:
        spec = spec._replace(activation_name=chain.activation.name, slope=chain.activation.slope)
    residual = chain.residual or node.args[3]
    last.replace_all_uses_with(insert(last, RUN_PASS, node.args[0], weight, bias, residual, *spec))
    for absorbed in reversed(chain.nodes):
        node.graph.erase_node(absorbed)


def _longest_chain(node: fx.Node, scales: bool) -> _Chain:
    result = value(node)
    best = chain = _Chain([node])
    while True:
        last = chain.nodes[-1]
        if found := activations.after(last, result.dtype):
            return _Chain(chain.nodes + found[1], chain.affine, chain.residual, found[0])
        if len(last.users) != 1 or not (longer := _extend(chain, next(iter(last.users)), scales)):
            return best
        chain = longer
        if value(chain.nodes[-1]).dtype == result.dtype:
            best = chain


def _extend(chain: _Chain, user: fx.Node, scales: bool) -> _Chain | None:
    node, last = chain.nodes[0], chain.nodes[-1]
    result, nodes = value(node), [*chain.nodes, user]
    if user.target is CAST and user.args[1] in (result.dtype, torch.float32):
        widens = result.dtype != torch.float64
        return _Chain(nodes, chain.affine, chain.residual) if widens else None
    if user.target not in (ADD, SUB, MUL) or user.kwargs or len(user.all_input_nodes) != 2:
        return None
    other = next(operand for operand in user.all_input_nodes if operand is not last)
    operand = value(other)
    if chain.residual or node.args[3] or not isinstance(operand, Tensor):
        return None
    if operand.device != result.device or value(user).dtype not in (result.dtype, torch.float32):
        return None
    if user.target is ADD and operand.dtype == result.dtype and has_shape(operand, result.shape):
        return _Chain(nodes, chain.affine, other)
    per_channel = (1, result.shape[1], *[1] * (result.dim() - 2))
    if not any(has_shape(operand, shape) for shape in (per_channel, per_channel[1:])):
        return None
    if (user.target is SUB and user.args[0] is other) or (user.target is MUL and not scales):
        return None
    return _Chain(nodes, [*chain.affine, (user.target, other)])


def _could_scale(node: fx.Node) -> bool:
    """Whether to scale the weight. Unless it is frozen, that is done again in every call."""
    spec = spec_of(node)
    if spec.transposed and spec.groups > 1:
        return False
    is_large = statically_known_true(value(node.args[1]).numel() > value(node).numel())
    return frozen.is_frozen() or not is_large


def _may_fold(node: fx.Node, affine: list[tuple[Any, fx.Node]]) -> bool:
    spec, dtype = spec_of(node), value(node).dtype
    operands: Any = [*(operand for _, operand in affine), *filter(None, node.args[1:3])]
    if (real := frozen.values(operands)) is None:
        return scaling.may_fold(dtype, None)
    with frozen.for_real():
        weight, *bias = real[len(affine) :]
        weight = scaling.rows(weight, spec.groups, spec.transposed)
        scale = weight.new_ones(len(weight), dtype=torch.promote_types(dtype, torch.float32))
        shift = bias[0].to(scale.dtype) if bias else torch.zeros_like(scale)
        for (target, _), operand in zip(affine, real, strict=False):
            shift = target(shift, operand.flatten())
            scale = scale * operand.flatten() if target is MUL else scale
        return scaling.may_fold(dtype, scaling.Fold(weight, scale, shift))


def _fold(node: fx.Node, affine: list[tuple[Any, fx.Node]], before: fx.Node) -> tuple[Any, Any]:
    """The weight and the bias, worked out in at least float32."""
    add = partial(insert, before)
    weight, bias, dtype = node.args[1], node.args[2], value(node).dtype
    wide = torch.promote_types(dtype, torch.float32)

    def cast(tensor: Any, to: torch.dtype) -> fx.Node:
        return tensor if value(tensor).dtype == to else add(CAST, tensor, to)

    scale, shift = None, bias and cast(bias, wide)
    for target, operand in affine:
        vector = cast(add(aten.squeeze.default, operand), wide)
        vector = add(aten.view.default, vector, [-1])
        if target is MUL:
            scale = add(MUL, scale, vector) if scale else vector
            shift = shift and add(MUL, shift, vector)
        elif shift:
            shift = add(target, shift, vector)
        else:
            shift = vector if target is ADD else add(aten.neg.default, vector)
    if scale:
        ones = [1] * (value(weight).dim() - 1 - spec_of(node).transposed)
        scale = add(aten.view.default, scale, [-1, *ones])
        weight = cast(add(MUL, cast(weight, wide), scale), dtype)
    return weight, shift and cast(shift, dtype)
