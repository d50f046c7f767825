"""Gives our generated kernels the chains that Inductor would run slowly.

For a sum over channels or a norm it takes further passes. Its sine takes longer than memory does.
It concatenates channels with a launch for each piece, and memory is slow to take a part of each
pixel. A chain ends in a tensor that has to be stored anyway, and grows backwards, taking in each
operand that nothing else needs.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from torchconv import _torch, config
from torchconv.chain import REDUCTIONS, Chain
from torchconv.errors import Refusal
from torchconv.frontend import memory_calls
from torchconv.frontend.memory_ops import CHAIN, CHAIN_TENSORS, NORM
from torchconv.kernels.chain import launches
from torchconv.memory_problem import ChainInputs, ChainProblem
from torchconv.model.compiler import layouts, spelling
from torchconv.model.compiler.nodes import hints, insert, is_ours, name_of, value
from torchconv.model.compiler.spelling import Spelling, Term, walk
from torchconv.problem import Operand

aten = torch.ops.aten

# With fewer, a launch takes longer than either kernel, and Inductor's needs no check.
LEAST_ELEMENTS = 2**18
_MOST_NODES, _MOST_PIECES = 48, 8
_SLOW = (*REDUCTIONS, "group_norm", "sin", "cos")
_SIGNS = (aten.sum.dim_IntList, aten.mean.dim, NORM, aten.sin.default, aten.cos.default)


def absorb(graph: fx.Graph, trains: bool) -> None:
    """In training it takes no arithmetic, which the partitioner may choose to compute again."""
    if _torch.inductor_config.emulate_precision_casts:
        return
    computes = not trains and any(node.target in _SIGNS for node in graph.nodes)
    activated = spelling.activations_of(graph) if computes else {}

    def spell(node: fx.Node) -> Spelling | None:
        return (activated.get(node) or spelling.spell(node)) if computes else None

    for node in reversed([*graph.nodes]):
        if not node._erased and _may_end(node):
            for shares in (True, False):
                group = _Group(node, spell, shares)
                if group.pays() and (chain := group.chain()):
                    group.replace(chain)
                    break


def _may_end(node: fx.Node) -> bool:
    return (
        any(is_ours(user) or user.op == "output" for user in node.users)
        and "recompute" not in node.meta
        and spelling.is_large(node)
        and (value(node).is_cuda or memory_calls.ON_CPU)
        and spelling.size(node) >= LEAST_ELEMENTS
        and layouts.is_channels_last(value(node))
    )


def _is_stored(node: Any) -> bool:
    """Any other tensor Inductor can write straight into a concatenation."""
    if node.target is operator.getitem or getattr(node.target, "is_view", False):
        return _is_stored(node.args[0])
    return node.op == "placeholder" or is_ours(node)


def _dependents(nodes: list[fx.Node], end: fx.Node) -> set[fx.Node]:
    """Those before `end` that are, or follow from, one of these."""
    found, pending = set[fx.Node](), [*nodes]
    while pending:
        if (node := pending.pop()) not in found and node < end:
            found.add(node)
            pending += node.users
    return found


class _Group:
    def __init__(self, last: fx.Node, spell: Callable[[fx.Node], Any], shares: bool) -> None:
        """If it `shares`, a concatenation's last piece may have other users, as a video's cache is.

        They then read it from the result.
        """
        self._last = last
        self._members: set[fx.Node] = set()
        self._terms: dict[fx.Node, Term] = {}
        self._pieces: list[fx.Node] = []
        self._axis = 1
        self._padding: tuple[tuple[int, int], ...] = ()
        self._shared: fx.Node | None = None
        self._take_end(last, shares)
        pending, stored = {*self._pieces}, set[fx.Node]()
        while pending and len(self._members) < _MOST_NODES:
            pending.remove(node := max(pending))
            if node in stored or not self._is_private(node):
                continue
            if (found := spell(node)) and value(node).dim() == value(last).dim():
                self._terms[node] = found.term
                self._members |= {node, *found.inner}
                terms = walk(found.term)
                pending |= {term for term in terms if isinstance(term, fx.Node)}
                stored |= {x[1] for x in terms if type(x) is tuple and x[0] == "group_norm"}
        terms = [term for whole in (*self._pieces, *self._terms.values()) for term in walk(whole)]
        self._names = {term[0] for term in terms if isinstance(term, tuple)}
        operands = (x for x in terms if isinstance(x, fx.Node) and x not in self._terms)
        self._leaves = [*dict.fromkeys(operands)]
        shared: Any = self._shared
        users = shared.users if shared in self._terms else ()
        self._readers = [user for user in users if user not in self._members]
        self._waiting = _dependents(self._readers, last)

    def _take_end(self, node: Any, shares: bool) -> None:
        """Copies, a zero padding and a concatenation."""
        self._pieces = [node]
        if not self._is_private(node):
            return
        if copy := spelling.copy(node):
            self._members |= {node, *copy.inner}
            self._take_end(copy.term, shares)
        elif not self._padding and (padding := spelling.padding(node)):
            self._members.add(node)
            self._padding = padding
            self._take_end(node.args[0], shares=False)
        elif node.target is aten.cat.default:
            pieces, axis = node.args[0], node.args[1] if len(node.args) > 1 else 0
            if len(pieces) <= _MOST_PIECES and all(map(spelling.is_large, pieces)):
                self._members.add(node)
                self._pieces, self._axis = [*pieces], axis % value(node).dim()
                piece = value(pieces[-1])
                is_fixed = type(piece.shape[self._axis]) is int
                if shares and is_fixed and piece.dtype == value(self._last).dtype:
                    self._shared = pieces[-1]

    def _is_private(self, node: fx.Node) -> bool:
        return node in (self._last, self._shared) or self._members.issuperset(node.users)

    def pays(self) -> bool:
        """Not for a lone norm, nor if Inductor would have to store an operand only for it."""
        large = [*filter(spelling.is_large, self._leaves)]
        if not self._terms:
            return len(self._pieces) > 1 and self._axis == 1 and all(map(_is_stored, large))
        work = (x for x in self._members if not spelling.copy(x) and name_of(x) != "permute")
        is_lone_norm = [x.target for x in sorted(work)] == [NORM, operator.getitem]
        computed = (x for x in large if name_of(x) and not x.target.is_view)  # type: ignore[union-attr]
        needs_a_pass = any(self._members.issuperset(x.users) for x in computed)
        return not (self._names.isdisjoint(_SLOW) or is_lone_norm or needs_a_pass)

    def chain(self) -> Chain | None:
        """None if our kernels would not take it, or it would need its own result."""
        leaves, ops = self._leaves, dict[str, tuple[int, Any]]()
        if len(leaves) > CHAIN_TENSORS or not self._waiting.isdisjoint(leaves):
            return None
        known: dict[fx.Node, Any] = {leaf: at for at, leaf in enumerate(leaves)}

        def number(term: Term) -> Any:
            if isinstance(term, tuple):
                op = (term[0], *map(number, term[1:]))
                return ops.setdefault(repr(op), (len(leaves) + len(ops), op))[0]
            if not isinstance(term, fx.Node):
                return float(term)
            if term not in known:
                known[term] = number(self._terms[term])
            return known[term]

        result, pieces = value(self._last), (*map(number, self._pieces),)
        listed = tuple(op for _, op in ops.values())
        chain = Chain(len(leaves), listed, pieces, result.dtype, self._axis, self._padding)
        operands = ChainInputs(
            Operand((*hints(t.shape),), (*hints(t.stride()),), t.dtype) for t in map(value, leaves)
        )
        try:
            launches.require(ChainProblem.of(chain, operands, result.device))
        except (Refusal, ValueError):
            return None
        return chain

    def replace(self, chain: Chain) -> None:
        slots = [*self._leaves, *[None] * (CHAIN_TENSORS - len(self._leaves))]
        result = insert(self._last, CHAIN, *slots, chain.text, config.inherit(""))
        if self._shared and self._readers:
            for node in sorted(self._waiting):
                self._last.prepend(node)
            self._redirect_readers(self._shared, result)
        self._last.replace_all_uses_with(result)
        for node in sorted(self._members, reverse=True):
            node.graph.erase_node(node)

    def _redirect_readers(self, piece: fx.Node, result: fx.Node) -> None:
        """To a copy with the strides that they had, of which Inductor makes the part they read."""
        old, (first, *others), place = value(piece), self._readers, result.next
        view = insert(place, aten.slice.Tensor, result, self._axis, -old.shape[self._axis])
        is_cache = first.target is aten.slice.Tensor and {x.op for x in first.users} == {"output"}
        if is_cache and not others and first.all_input_nodes == [piece]:
            # As a view of the copy, it would have all of that made and kept.
            part = insert(place, first.target, view, *first.args[1:])
            first.replace_all_uses_with(layouts.restore(part, value(first)))
            first.graph.erase_node(first)
            return
        copy = layouts.restore(view, old)
        for reader in self._readers:
            reader.replace_input_with(piece, copy)
