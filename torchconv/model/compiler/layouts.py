"""Has every pass take and give channels-last tensors, as Inductor does for PyTorch's convolutions.

Inductor folds a change of layout into the kernel that makes the tensor, so the copies added here
seldom run. New strides spread through the operators that take any; the rest get the old ones back.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from torchconv import _torch, config
from torchconv.model.compiler import norm_nodes
from torchconv.model.compiler.nodes import (
    CAST,
    NORMS,
    RUN_PASS,
    evaluate,
    has_strides,
    inherit,
    insert,
    is_ours,
    name_of,
    operator_of,
    spec_of,
    value,
)
from torchconv.problem import packed_strides

aten = torch.ops.aten

_TAKE_ANY = {"cat", "constant_pad_nd", "sum", "mean", "var_mean", "amax", "_unsafe_index"}
_TAKE_ANY |= {"avg_pool2d", "avg_pool2d_backward", "_adaptive_avg_pool2d"}
_TAKE_ANY |= {"max_pool2d_with_indices", "max_pool2d_with_indices_backward"}
_TAKE_ANY |= {"_low_memory_max_pool_with_offsets", "_low_memory_max_pool_offsets_to_indices"}
_VIEWS = {"alias", "expand", "permute", "select", "slice", "squeeze", "unsqueeze", "view"}
_READ_MEMORY = {"as_strided", "as_strided_copy", "as_strided_scatter"}
_READ_STRIDES = _READ_MEMORY | {"sym_stride", "sym_storage_offset"}


def needs_the_original(node: fx.Node) -> bool:
    """Whether it counts on more of a layout than a copy gives back, so that none may change."""
    if node.target is aten.view.dtype:
        # Between element sizes, it checks even the strides of dimensions of size 1.
        source = value(node.args[0])
        resizes = source.dtype.itemsize != value(node).dtype.itemsize
        return resizes and any(statically_known_true(size == 1) for size in source.shape)
    if name_of(node) in _READ_MEMORY:
        # Inductor keeps the operand's strides, but not those of a tensor that it is a view of.
        base = _base(node.args[0])
        return base is not node.args[0] and base.op == "call_function"
    return False


def _base(node: Any) -> fx.Node:
    source = node.args[0] if node.target is operator.getitem else node
    return _base(source.args[0]) if getattr(source.target, "is_view", False) else node


def keep_channels_last(graph: fx.Graph) -> None:
    passes = graph.find_nodes(op="call_function", target=RUN_PASS)
    # Depthwise layers alone are as fast in the layout that they are given.
    moves = not all(map(_is_depthwise, passes))
    before: dict[fx.Node, Any] = {}  # the old value of each node whose strides have changed
    restored: dict[fx.Node, fx.Node] = {}
    copies: dict[fx.Node, fx.Node] = {}  # channels-last, of operands
    for node in list(graph.nodes):
        old, moved = value(node), [x for x in node.all_input_nodes if x in before]
        if node.target is RUN_PASS and moves:
            _move(node, copies)
        elif node.target is RUN_PASS:
            evaluate(node)
        elif operator_of(node) in NORMS:
            _move_norm(node, copies, moves)
        elif not moved:
            continue
        elif not _follows(node):
            for operand in moved:
                if operand not in restored:
                    restored[operand] = restore(operand, before[operand])
                node.replace_input_with(operand, restored[operand])
            continue
        pairs = zip(_torch.tree_leaves(old), _torch.tree_leaves(value(node)), strict=True)
        if any(isinstance(a, Tensor) and not has_strides(b, a.stride()) for a, b in pairs):
            before[node] = old


def _is_depthwise(node: fx.Node) -> bool:
    spec = spec_of(node)
    weight = value(node if spec.direction == "grad_weight" else node.args[1])
    return spec.groups > 1 and statically_known_true(weight.shape[1] == 1)


def _move(node: fx.Node, copies: dict[fx.Node, fx.Node]) -> None:
    spec = spec_of(node)
    if _wants_channels_last(node):
        # At the graph's edges there is no kernel to fold a copy into, and a plan may need none.
        if any(user.op != "output" for user in node.users):
            spec = spec._replace(result_layout="nhwc")
        node.args = (*node.args[:4], *spec._replace(options=config.moved(spec.options)))
        weights = () if spec.direction == "grad_weight" else (1,)
        for index in (0, 1, 3):
            operand: Any = node.args[index]
            if operand and (index in weights or operand.op != "placeholder"):
                if operand not in copies:
                    copies[operand] = _channels_last(operand, node)
                node.update_arg(index, copies[operand])
    evaluate(node)


def _move_norm(node: fx.Node, copies: dict[fx.Node, fx.Node], moves: bool) -> None:
    """Its large tensors become channels-last if its source is, or a convolution wants that."""
    given, spec = norm_nodes.arguments(node), norm_nodes.spec_of(node)
    source, result = given["source"], norm_nodes.result_of(node)
    is_wanted = moves and result and any(map(_wants_channels_last, result.users))
    if not (is_wanted or source in copies or is_channels_last(value(source))):
        return evaluate(node)
    large = {name: given[name] for name in ("source", "residual", "grad") if given.get(name)}
    for operand in large.values():
        if operand not in copies:
            copies[operand] = _channels_last(operand, node)
    moved = {name: copies[operand] for name, operand in large.items()}
    norm_nodes.change(node, spec._replace(layout="nhwc"), **moved)


def _wants_channels_last(node: fx.Node) -> bool:
    return node.target is RUN_PASS and config.decode(spec_of(node).options).get("layout") != "nchw"


def is_channels_last(tensor: Tensor) -> bool:
    return has_strides(tensor, packed_strides(tensor.shape, "nhwc"))


def _channels_last(node: fx.Node, user: fx.Node) -> fx.Node:
    tensor = value(node)
    if is_channels_last(tensor):
        return node
    return _copy(node, [0, *range(2, tensor.dim()), 1], user)


def _copy(node: fx.Node, order: list[int], before: fx.Node) -> fx.Node:
    """Packed, with its dimensions in `order` from the outermost."""
    if order == sorted(order):
        return insert(before, aten.clone.default, node, memory_format=torch.contiguous_format)
    packed = _copy(insert(before, aten.permute.default, node, order), sorted(order), before)
    return insert(before, aten.permute.default, packed, [*map(order.index, sorted(order))])


def _follows(node: fx.Node) -> bool:
    """Gives it the strides that its operands' new ones lead to, if it is safe to."""
    name = name_of(node)
    elementwise = name and torch.Tag.pointwise in node.target.tags  # type: ignore[union-attr]
    if node.target is operator.getitem or node.target is CAST or name in _TAKE_ANY:
        safe = True
    elif name in _VIEWS:
        safe = not is_exposed(node)
    else:
        safe = bool(elementwise) and not node.target._schema.is_mutable  # type: ignore[union-attr]
    if not safe or (name in _VIEWS and free_unbacked_symbols(value(node))):
        return False
    if name == "view" and not _can_view(value(node.args[0]), value(node).shape):
        return False
    evaluate(node)
    return True


def _can_view(tensor: Tensor, shape: Any) -> bool:
    """Whether it only splits dimensions, or adds and drops ones of size 1."""
    sizes = [size for size in shape if not statically_known_true(size == 1)]
    for whole in tensor.shape:
        product = 1
        while not statically_known_true(product == whole):
            if not sizes:
                return False
            product *= sizes.pop(0)
    return True


def is_exposed(view: fx.Node) -> bool:
    """Whether it reaches, as a view, something that needs its strides or the memory around it.

    A packed copy of it would not do, so the tensor that it is a view of is restored instead.
    """
    for user in view.users:
        if name_of(user) in _READ_STRIDES:
            return True
        if user.target is operator.getitem or getattr(user.target, "is_view", False):
            if is_exposed(user):
                return True
        elif name_of(user) is None and not is_ours(user):  # an output, or not ATen's
            return True
    return False


def restore(node: fx.Node, old: Tensor) -> fx.Node:
    """Placed right after `node`, so that every later user can share it."""
    following = node.next
    copy = _copy(node, list(old.dim_order()), following)
    added = node.next
    while added is not following:
        inherit(added, node)
        added = added.next
    return copy
