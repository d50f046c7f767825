"""Works shapes out from the operands', so that asking for one keeps no tensor from being fused."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from torch import fx

from torchconv.model.fusion import steps
from torchconv.model.fusion.capture import nodes, sizes, vocabulary

Sizes = tuple[int, ...]


class Shapes:
    def __init__(self) -> None:
        self._known: dict[fx.Node, Any] = {}

    def of(self, node: fx.Node) -> Any:
        """A node that gives it, or the shape itself if that is fixed."""
        pending = [node]
        while pending:  # A deep model would overflow the stack.
            formula = [] if pending[-1] in self._known else _formula(pending[-1])
            unknown = [x for x in formula[1:] if nodes.is_tensor(x) and x not in self._known]
            pending += unknown
            if not unknown and (last := pending.pop()) not in self._known:
                self._known[last] = self._apply(last, formula)
        return self._known[node]

    def _apply(self, node: fx.Node, formula: Sequence[Any]) -> Any:
        shape = tuple(node.meta["val"].shape)
        if node.op == "get_attr":
            return shape
        function, *operands = formula or [None]
        operands = [self._known[x] if nodes.is_tensor(x) else x for x in operands]
        if function is broadcast and len(distinct := {*operands}) == 1:
            return distinct.pop()
        if not function or tuple(function(*nodes.value(operands))) != shape:
            function, operands = getattr, [node, "shape"]
        # After the shapes that it needs, which follow their own tensors.
        result = nodes.after(node, function, tuple(operands))
        result.meta["val"] = shape
        return result


def _formula(node: fx.Node) -> Sequence[Any]:
    """A function and its arguments, among which a tensor stands for its shape."""
    if isinstance(step := node.target, steps.Convolution):
        return steps.convolved_shape, *node.args[:2], step.spelled
    if order := vocabulary.permutation(node):
        return permuted, node.args[0], order
    if joined := vocabulary.concatenation(node):
        return concatenated, joined[1], *joined[0]
    if nodes.name(node) == "pad" and (given := nodes.bind(node, "input", "pad", mode=0, value=0)):
        return () if any(map(nodes.is_tensor, given[1])) else (padded, given[0], *given[1])
    if (index := slices(node)) is not None:
        return sliced, node.args[0], index
    if nodes.name(node) == "interpolate" and (scale := node.kwargs.get("scale_factor")):
        scales = scale if isinstance(scale, (tuple, list)) else [scale] * (_rank(node) - 2)
        return () if any(map(nodes.is_tensor, scales)) else (scaled, node.args[0], *scales)
    if spelling := vocabulary.spell(node):
        if spelling.reduces:
            return ()
        return broadcast, *(node.args[:1] if spelling.frame else spelling.leaves)
    return ()


def slices(node: fx.Node) -> tuple[slice, ...] | None:
    """One for each axis, if all that it does is to slice its operand."""
    if nodes.name(node) != "__getitem__":
        return None
    index: Any = node.args[1] if isinstance(node.args[1], tuple) else node.args[1:]
    if ... in index:
        at, whole = index.index(...), [slice(None)] * (_rank(node) + 1 - len(index))
        index = (*index[:at], *whole, *index[at + 1 :])
    if any(map(nodes.is_tensor, {*node.all_input_nodes[1:]})) or {*map(type, index)} - {slice}:
        return None
    return (*index, *[slice(None)] * (_rank(node) - len(index)))


def _rank(node: fx.Node) -> int:
    return node.meta["val"].dim()


@functools.lru_cache(maxsize=1024)
def broadcast(*shapes: Sizes) -> Sizes:
    rank = max(map(len, shapes))
    axes = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)
    return tuple(next((size for size in axis if size != 1), 1) for axis in axes)


def permuted(shape: Sizes, order: Sizes) -> Sizes:
    return tuple(shape[axis] for axis in order)


def concatenated(axis: int, *shapes: Sizes) -> Sizes:
    return (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])


def padded(shape: Sizes, *amounts: int) -> Sizes:
    sums = [*map(sum, zip(amounts[::2], amounts[1::2], strict=True))][::-1]
    return tuple(map(sum, zip(shape, [0] * (len(shape) - len(sums)) + sums, strict=True)))


def sliced(shape: Sizes, index: Sequence[slice]) -> Sizes:
    return tuple(len(range(size)[part]) for size, part in zip(shape, index, strict=True))


def scaled(shape: Sizes, *scales: float) -> Sizes:
    return (*shape[:2], *(math.floor(n * s) for n, s in zip(shape[2:], scales, strict=True)))


def is_reshaped_as(shape: Sizes, wanted: Sizes) -> bool:
    return all(new in (old, -1) for old, new in zip(shape, wanted, strict=True))


def is_whole(shape: Sizes, index: Sequence[slice]) -> bool:
    return sliced(shape, index) == tuple(shape)


def hoist(graph: fx.Graph) -> None:
    """Puts first the checks that need only the inputs' shapes, so that failing costs nothing."""
    early = dict.fromkeys(graph.find_nodes(op="placeholder"))
    for node in [*graph.nodes]:
        is_size = node.target is sizes.check or isinstance(
            node.meta.get("val"), (int, float, tuple)
        )
        operands = node.all_input_nodes
        if not (is_size and operands and all(operand in early for operand in operands)):
            continue
        if nodes.is_query(node) or not any(map(nodes.is_tensor, operands)):
            next(reversed(early)).append(node)
            early[node] = None
