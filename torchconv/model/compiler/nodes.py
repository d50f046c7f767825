"""Reads and adds nodes in a graph of ATen operators, where each node has a fake value."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_symbols, statically_known_true, sym_eq

from torchconv import _torch
from torchconv.frontend.memory_ops import NORM, NORM_BACKWARD, TRACKING_NORM
from torchconv.runtime.passes import Pass

RUN_PASS = torch.ops.torchconv.run_pass.default
CAST = torch.ops.prims.convert_element_type.default
NORMS = (NORM, TRACKING_NORM, NORM_BACKWARD)

# These tell the partitioner whether a node is forward or backward, and whether to recompute it.
_INHERITED = ("partitioner_tag", "recompute", "ac_graph_id", "stack_trace")


def value(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, fx.Node) else node


def example(node: Any) -> Any:
    """The fake value of a node in Dynamo's graph."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def hints(shape: Any) -> list[Any]:
    """The sizes in the call that is being compiled, without a guard. None if data decides one."""
    return [size if type(size) is int else size.node.hint for size in shape]


def name_of(node: fx.Node) -> str | None:
    """Of one of PyTorch's operators."""
    is_builtin = getattr(node.target, "namespace", None) in ("aten", "prims")
    return node.target._opname if is_builtin else None  # type: ignore[union-attr]


def operator_of(node: fx.Node) -> Any:
    """Its target, or the one that it wraps because that writes to an argument."""
    is_wrapped = getattr(node.target, "__name__", "").startswith("auto_functionalized")
    return node.args[0] if is_wrapped else node.target


def is_ours(node: fx.Node) -> bool:
    return getattr(operator_of(node), "namespace", None) == "torchconv"


def spec_of(node: fx.Node) -> Pass:
    return Pass._make(node.args[4:])


def is_static(tensor: Tensor) -> bool:
    return not free_symbols(tensor)


def has_shape(tensor: Tensor, shape: Any) -> bool:
    return tensor.dim() == len(shape) and statically_known_true(sym_eq((*tensor.shape,), (*shape,)))


def has_strides(tensor: Tensor, strides: Any) -> bool:
    """Dimensions of size 1 aside."""
    triples = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return all(
        statically_known_true(n == 1) or statically_known_true(a == b) for n, a, b in triples
    )


def evaluate(node: Any) -> None:
    """Works out its fake value from its operands'."""
    args, kwargs = fx.map_arg((node.args, node.kwargs), value)
    mode: Any = _torch.detect_fake_mode(args)
    with mode, _torch.python_dispatcher(), _torch.without_autocast(), torch.no_grad():
        node.meta["val"] = node.target(*args, **kwargs)
    node.meta.pop("tensor_meta", None)
    if is_ours(node):
        # Inductor gives an operator that it does not know exactly these strides.
        node.meta["eager_input_vals"] = (args, kwargs)


def insert(before: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    inherit(node, before)
    evaluate(node)
    return node


def inherit(node: fx.Node, other: fx.Node) -> None:
    for key in _INHERITED:
        node.meta.pop(key, None)
        if key in other.meta:
            node.meta[key] = other.meta[key]
