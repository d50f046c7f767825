"""Has Inductor write a gradient that one of our operators reads once, for all that read it.

It does so for PyTorch's convolutions. Any other operator would get a copy of its own.
"""

from __future__ import annotations

from torch import Tensor, fx

from torchconv import _torch
from torchconv.model.compiler.nodes import has_strides, insert, is_ours, is_static, value
from torchconv.problem import LAYOUTS, packed_strides


def share(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        passes = [user for user in node.users if is_ours(user)]
        if passes and len(node.users) > 1 and _is_a_packed_gradient(node):
            strides = list(value(node).stride())
            stored = insert(min(passes), _torch.force_stride_order, node, strides)
            for later in [user for user in node.users if user > stored]:
                later.replace_input_with(node, stored)


def _is_a_packed_gradient(node: fx.Node) -> bool:
    """Storing a forward value would keep the partitioner from choosing to compute it again."""
    tensor = value(node)
    return (
        node.op == "call_function"
        and node.meta.get("partitioner_tag") == "is_backward"
        and isinstance(tensor, Tensor)
        and is_static(tensor)
        and any(has_strides(tensor, packed_strides(tensor.shape, layout)) for layout in LAYOUTS)
    )
