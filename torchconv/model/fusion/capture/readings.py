"""Has a graph remember the numbers that it reads from constant tensors and its sizes.

Some models work their padding out with tensors, and each read of one waits for the GPU. A
*constant* is an integer tensor of the model's that its `state_dict` leaves out and that has not
been written to, so that counters and flags are still read at each call. The model's own operations
give the numbers, once a size.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from operator import getitem
from typing import Any

from torch import Tensor, fx

from torchconv import _torch
from torchconv.model.fusion import effects
from torchconv.model.fusion.capture import code, nodes
from torchconv.model.fusion.tracing import Scope

_NUMBERS = (int, float, bool)
_READS = {"item", "tolist", "__bool__", "__int__", "__index__", "__float__"}


def constant_names(scope: Scope) -> tuple[str, ...]:
    """Of a whole model, as a parent may write through `.data`, which no check of a child sees."""
    found = [(name, effects.memory(tensor)) for name, tensor in _candidates(scope)]
    modules = scope.names if any(memory in scope.changing for _, memory in found) else ()
    tensors = (x for module in modules for x in effects.of_call(module).tensors(True))
    hidden = {*map(effects.memory, tensors)}
    changing = {name for name, memory in found if memory in hidden}
    return (*sorted({name for name, _ in found} - changing),)


def remember(graph: fx.Graph, held: Sequence[Tensor], scope: Scope) -> list[Tensor]:
    """Gives the tensors whose values the graph now takes as fixed. It runs after `aliasing`."""
    constants = {id(tensor) for name, tensor in _candidates(scope) if name in scope.constants}
    tensors = {f"held_{at}": tensor for at, tensor in enumerate(held) if id(tensor) in constants}
    sources: dict[fx.Node, set[fx.Node]] = {}  # the tensors that each follows from, and itself
    groups = defaultdict(list)  # of reads, by the numbers that they depend on
    for node in graph.nodes:
        operands = [x for x in node.all_input_nodes if type(x.meta.get("val")) not in _NUMBERS]
        if not (nodes.name(node) or (node.op == "get_attr" and node.target in tensors)):
            continue
        if all(x in sources for x in operands) and not node.meta.get("writes"):
            needed = {node}.union(*map(sources.__getitem__, operands))
            if nodes.is_tensor(node):
                sources[node] = needed
            elif nodes.name(node) in _READS:
                given = frozenset(x for part in needed for x in part.all_input_nodes) - needed
                groups[given].append((node, needed))
    fixed = set()
    for numbers, group in groups.items():
        members = set().union(*(needed for _, needed in group))
        fixed |= {x.target for x in members if x.op == "get_attr"}
        ordered, reads = [x for x in graph.nodes if x in members], [read for read, _ in group]
        values = nodes.before(reads[0], _function(ordered, [*numbers], reads, held), (*numbers,))
        values.meta["val"] = nodes.value((*reads,))
        for at, read in enumerate(reads):
            read.op, read.target = "call_function", getitem
            read.args, read.kwargs = (values, at), {}
    return [tensor for name, tensor in tensors.items() if name in fixed]


def _candidates(scope: Scope) -> Iterator[tuple[str, Tensor]]:
    """One made in inference mode has no version, which would tell of a change."""
    for module in scope.names:
        buffers = ((name, module._buffers.get(name)) for name in _torch.unsaved_buffers(module))
        for name, value in (*buffers, *vars(module).items()):
            if type(value) is Tensor and value.dtype in nodes.INTEGERS and not value.is_inference():
                yield name, value


def _function(
    members: list[fx.Node], numbers: list[fx.Node], reads: list[fx.Node], held: Sequence[Tensor]
) -> Callable[..., tuple[Any, ...]]:
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"number_{at}") for at, node in enumerate(numbers)}
    for node in members:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[read] for read in reads))
    compute = code.generate(graph, held, "numbers")

    @functools.lru_cache(maxsize=1024, typed=True)
    def read(*given: Any) -> tuple[Any, ...]:
        return compute([*given])

    return read
