"""Has one call cast the convolutions' weights under autocast, and another their gradients.

Inductor launches a kernel for each, which takes the host several times as long as the GPU.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

from torch import fx

from torchconv.frontend import memory_calls
from torchconv.frontend.memory_ops import CAST_ALL
from torchconv.model.compiler.nodes import CAST, RUN_PASS, insert, is_static, spec_of, value

# A call's operands and results are all in memory at once.
_MOST_ELEMENTS, _FEWEST_CASTS = 2**25, 4


def gather(graph: fx.Graph) -> None:
    casts = [
        node
        for node in graph.find_nodes(op="call_function", target=CAST)
        if (value(node).is_cuda or memory_calls.ON_CPU) and "recompute" not in node.meta
        if is_static(value(node))
    ]
    weights, gradients = [*filter(_is_of_a_weight, casts)], [*filter(_is_of_a_gradient, casts)]
    _gather(weights, min)
    _gather(gradients, max)


def _is_of_a_weight(cast: Any) -> bool:
    """Only if it is all that Inductor's kernel would do."""
    users = [user for user in cast.users if user.target is RUN_PASS and cast in user.args[1:3]]
    is_forward = cast.meta.get("partitioner_tag") != "is_backward"
    is_input = cast.args[0].op == "placeholder" and is_forward
    return is_input and 0 < len(users) == len(cast.users)


def _is_of_a_gradient(cast: Any) -> bool:
    source = cast.args[0]
    is_of_weight = source.target is RUN_PASS and spec_of(source).direction == "grad_weight"
    is_backward = cast.meta.get("partitioner_tag") == "is_backward"
    return is_of_weight and is_backward and all(user.op == "output" for user in cast.users)


def _batches(casts: Iterable[fx.Node]) -> list[list[fx.Node]]:
    kinds: dict[Any, list[list[fx.Node]]] = {}
    for cast in sorted(casts):
        kind = value(cast).device, value(cast.args[0]).dtype, value(cast).dtype
        batches = kinds.setdefault(kind, [[]])
        if sum(value(node).numel() for node in (*batches[-1], cast)) > _MOST_ELEMENTS:
            batches.append([])
        batches[-1].append(cast)
    return [batch for batches in kinds.values() for batch in batches]


def _gather(casts: Iterable[fx.Node], choose_place: Callable[..., fx.Node]) -> None:
    for alike in _batches(casts):
        if len(alike) < _FEWEST_CASTS:
            continue
        place, dtype = choose_place(alike), value(alike[0]).dtype
        results = insert(place, CAST_ALL, [cast.args[0] for cast in alike], dtype)
        for at, cast in enumerate(alike):
            cast.replace_all_uses_with(insert(place, operator.getitem, results, at))
        for cast in alike:
            cast.graph.erase_node(cast)
