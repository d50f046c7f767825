"""Makes one step of the elementwise operations, norms and copies that lead to a tensor.

A group grows backwards from its last node, and takes in an operand that nothing else needs. Each
of its values has a *frame*, which says where the channels are among its axes.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from torchconv.chain import Chain
from torchconv.model.fusion.capture import nodes, steps, vocabulary
from torchconv.model.fusion.capture.vocabulary import FIRST, LAST, Term
from torchconv.model.fusion.steps import Convolution

_MOST_NODES, _MOST_PIECES = 48, 8
_MEASURING = ("group_norm", "instance_norm")
_RESHAPES = ("reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
_VIEWS = ("permute", "transpose", "movedim", *_RESHAPES)
_PACKING = ("linear", "matmul", "bmm", "layer_norm", "softmax", "contiguous", "stack", "einsum")

# The name and the options of the module that made a node.
Origin = Callable[[fx.Node], tuple[str, str]]


def absorb(graph: fx.Graph, origin: Origin, is_ours: Callable[[Tensor], bool]) -> None:
    for node in [*graph.nodes]:
        _join_early(node)
    layouts, places, epochs, writes = _layouts(graph), {}, {}, 0
    for place, node in enumerate(graph.nodes):
        writes += bool(node.meta.get("writes"))
        places[node], epochs[node] = place, writes
    for node in reversed([*graph.nodes]):
        if node._erased or not (nodes.is_float(node) and is_ours(value := node.meta["val"])):
            continue
        if nodes.name(node) == "interpolate" and node.kwargs.get("mode") == "nearest":
            node.target = steps.Upsampling(origin(node)[1])
        elif 3 <= value.dim() <= 5 and value.shape[2:].numel() > 1:
            fits = layouts[node].stride(1) == 1 or any(_convolves(x, node) for x in node.users)
            for frame in (FIRST, LAST):
                group = _Group(node, frame, places, epochs)
                if group.pays(fits):
                    step = group.replace(origin)
                    places[step], epochs[step] = places[node], epochs[node]
                    break


def knows(node: fx.Node) -> bool:
    return any(
        read(node) for read in (vocabulary.spell, vocabulary.padding, vocabulary.concatenation)
    )


def _convolves(user: fx.Node, node: fx.Node) -> bool:
    return isinstance(user.target, Convolution) and node not in user.args[1:]


def _layouts(graph: fx.Graph) -> dict[fx.Node, Tensor]:
    """Tensors without data, which lie about as the graph's will. A wrong guess costs only speed."""
    found: dict[fx.Node, Tensor] = {}
    for node in filter(nodes.is_tensor, graph.nodes):
        value, name = node.meta["val"], nodes.name(node)
        operands = [*node.all_input_nodes]
        operands += [
            x for parent in operands if parent not in found for x in parent.all_input_nodes
        ]
        alike = [found[x] for x in operands if x in found and found[x].dim() == value.dim() > 2]
        is_last = any(x.stride(1) == 1 and x.shape[1] > 1 and x.stride(-1) > 1 for x in alike)
        if name in _VIEWS and node.args[0] in found:
            order, source = vocabulary.permutation(node), found[node.args[0]]  # type: ignore[index]
            fits = source.numel() == value.numel() and name in _RESHAPES
            source = source.permute(order) if order else source
            found[node] = source.reshape(value.shape) if fits else source
        elif name == "__getitem__" and node.meta.get("aliases") and len(node.all_input_nodes) == 1:
            found[node] = found[operands[0]][node.args[1]]  # type: ignore[index]
        elif isinstance(node.target, Convolution) or (is_last and name not in _PACKING):
            moved = torch.empty(value.shape[0], *value.shape[2:], value.shape[1], device="meta")
            found[node] = moved.movedim(-1, 1)
        if node not in found or found[node].shape != value.shape:
            found[node] = torch.empty_strided(value.shape, value.stride(), device="meta")
    return found


def _join_early(node: fx.Node) -> None:
    """Has what slices a concatenation's last piece slice the whole, as a cache of frames does."""
    if node.meta.get("is_seen") or not (joined := vocabulary.concatenation(node)):
        return
    (*others, piece), axis = joined
    slices = [user for user in piece.users if user is not node]
    if (
        not (slices and vocabulary.spell(piece))
        or piece.meta["val"].dtype != node.meta["val"].dtype
    ):
        return
    if all(x.op == "placeholder" for x in others) and {*map(nodes.name, slices)} == {"__getitem__"}:
        piece.append(node)
        view = nodes.after(node, steps.last_piece, (node, axis, others))
        view.meta["val"] = piece.meta["val"]
        piece.replace_all_uses_with(view, lambda user: user is not node)


class _Group:
    def __init__(self, last: fx.Node, frame: str, places: Any, epochs: Any) -> None:
        self._last, self._frame, self._rank = last, frame, last.meta["val"].dim()
        self._members: dict[fx.Node, Term] = {}
        self._wanted: dict[fx.Node, set[str | None]] = {last: {frame}}  # None for "in memory"
        self._padding: Any = ((), "constant")
        self._pieces, self._axis = [last], 1
        pending = [(-places[last], last)]
        while pending and len(self._members) < _MOST_NODES:
            _, node = heapq.heappop(pending)
            is_private = node is last or all(user in self._members for user in node.users)
            if is_private and epochs[node] == epochs[last] and len(self._wanted[node]) == 1:
                for operand, wanted in self._take(node, *self._wanted[node]):
                    if operand not in self._wanted:
                        heapq.heappush(pending, (-places[operand], operand))
                    self._wanted.setdefault(operand, set()).add(wanted)

    def _take(self, node: fx.Node, frame: str | None) -> list[tuple[fx.Node, str | None]]:
        """Makes it a member if it can be one, and gives its operands with their frames."""
        is_whole = node.meta["val"].dim() == self._rank
        if frame is None or not (is_whole or frame == FIRST):
            return []
        is_end = self._pieces == [node] and frame == FIRST
        operands: list[tuple[Any, str | None]]
        if is_end and node is self._last and (padding := vocabulary.padding(node)):
            term, self._padding, self._pieces = None, padding, [*node.all_input_nodes]
            operands = [(self._pieces[0], frame)]
        elif (
            is_end and (joined := vocabulary.concatenation(node)) and len(joined[0]) <= _MOST_PIECES
        ):
            term, (self._pieces, self._axis) = None, joined
            operands = [(piece, frame) for piece in self._pieces]
        elif is_whole and vocabulary.permutation(node) == _move_to(frame, self._rank):
            term = node.args[0]
            operands = [(term, _other(frame))]
        elif (spelling := vocabulary.spell(node)) and spelling.frame in (None, is_whole and frame):
            term, terms = spelling.term, vocabulary.walk(spelling.term)
            stored = (
                x[1] for x in terms if type(x) is tuple and x[0] in ("channels", "group_norm")
            )
            operands = [(x, frame) for x in spelling.leaves] + [(x, None) for x in stored]
        else:
            return []
        self._members[node] = term
        return operands

    def pays(self, fits: bool) -> bool:
        """`fits` is whether channels-last is the layout for its result."""
        names = [nodes.name(node) for node in self._members]
        least = self._last.meta["val"].numel() / (2 * _MOST_PIECES)
        moves = [node for node in self._members if vocabulary.permutation(node)]
        passes = sum(x not in moves and x.meta["val"].numel() >= least for x in self._members)
        if self._frame == LAST:
            return bool(moves) and passes > 1 and not fits
        has_copy = "cat" in names or "pad" in names
        return any(name in _MEASURING for name in names) or (fits and (passes > 1 or has_copy))

    def replace(self, origin: Origin) -> fx.Node:
        last, leaves, ops = self._last, dict[Any, int](), dict[str, tuple[int, Any]]()

        def value(term: Term, frame: str) -> Any:
            """A tensor of the call is a negative number for now."""
            if type(term) in (int, float):
                return float(term)
            if isinstance(term, tuple):
                op = (term[0], *(value(operand, frame) for operand in term[1:]))
                return ops.setdefault(repr(op), (len(ops), op))[0]
            if term in self._members:
                if term not in known:
                    inner = _other(frame) if vocabulary.permutation(term) else frame
                    known[term] = value(self._members[term], inner)
                return known[term]
            rank = term.meta["val"].dim()
            if frame == LAST and rank == 1:
                return value(("channels", term), FIRST)
            return -1 - leaves.setdefault((term, frame == LAST and rank > 1), len(leaves))

        known: dict[fx.Node, Any] = {}
        pieces = [value(piece, self._frame) for piece in self._pieces]

        def number(x: Any) -> Any:
            return x if type(x) is not int else len(leaves) + x if x >= 0 else -1 - x

        listed = tuple(tuple(map(number, op)) for _, op in ops.values())
        chain = Chain(
            len(leaves), listed, (*map(number, pieces),), self._dtype(), self._axis, *self._padding
        )
        tensors = (
            nodes.before(last, steps.channels_first, (node, self._rank)) if moves else node
            for node, moves in leaves
        )
        step = steps.Chained(chain, origin(last)[1], self._label(origin))
        result = nodes.before(last, step, (*tensors,))
        if self._frame == LAST:
            result = nodes.before(last, steps.channels_last, (result,))
        result.meta["val"] = last.meta["val"]
        last.replace_all_uses_with(result)
        for node in self._members:
            node.graph.erase_node(node)
        return result

    def _dtype(self) -> torch.dtype:
        """Under autocast, that to which the convolutions that read it would round it."""
        last = self._last
        dtypes = {(x if _convolves(x, last) else last).meta["val"].dtype for x in last.users}
        own = last.meta["val"].dtype
        return dtypes.pop() if len(dtypes) == 1 and own == torch.float32 else own

    def _label(self, origin: Origin) -> str:
        shown = (x for x in reversed(self._members) if not vocabulary.permutation(x))
        words = [origin(node)[0] or nodes.name(node).strip("_") for node in shown]
        return " + ".join(word for at, word in enumerate(words) if word not in words[at - 1 : at])


def _other(frame: str) -> str:
    return FIRST if frame == LAST else LAST


def _move_to(frame: str, rank: int) -> tuple[int, ...]:
    return (0, rank - 1, *range(1, rank - 1)) if frame == FIRST else (0, *range(2, rank), 1)
