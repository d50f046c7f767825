"""torch.compile: a backend that routes convolutions to us, and a pass over Inductor's graphs.

The pass serves every graph with our operator in it, whichever backend was named. It sees forward
and backward together, with nothing done in place, before they are split and before freezing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from torchconv import _torch
from torchconv.frontend import calls
from torchconv.frontend.dispatch import convolve
from torchconv.model.compiler import epilogues, gradients, layouts, prologues, reshapes
from torchconv.model.compiler.nodes import RUN_PASS

# What a decomposed program calls. Left to Inductor, it gets any scale folded into it when frozen.
_GENERAL = (torch.convolution, torch.ops.aten.convolution, torch.ops.aten.convolution.default)


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    """`mode` and `options` are Inductor's."""
    for inner in module.modules():
        if isinstance(inner, fx.GraphModule):
            for node in inner.graph.nodes:
                if node.op == "call_function" and node.target in calls.CONVOLUTIONS:
                    node.args = calls.read(node.target, node.args, node.kwargs)
                    node.target, node.kwargs = routed, {}
                    prologues.absorb(node, (*node.args[:3], None), node.args[3], ("none", 0.0), "")
                elif node.target is torch.ops.torchconv.convolution:
                    prologues.absorb_into_ours(node)
                elif node.op == "call_function" and node.target in _GENERAL:
                    node.target = calls.general
            inner.recompile()
    _guard_on_options()
    return _torch.Inductor(mode, options, None)(module, example_inputs)


def routed(input: Tensor, weight: Tensor, bias: Tensor | None, spelled: Any) -> Tensor:
    return convolve(input, weight, bias, None, spelled, None, "")


def _guard_on_options() -> None:
    """Dynamo has not seen them read, since it traced PyTorch's convolutions."""
    config = _torch.current_trace().import_source("torchconv.config")
    of_thread = _torch.AttrSource(_torch.AttrSource(config, "thread"), "options")
    for source in (of_thread, _torch.AttrSource(config, "process_options")):
        _torch.install_guard(source.make_guard(_torch.GuardBuilder.EQUALS_MATCH))


def optimise(graph: fx.Graph) -> int:
    """Returns how many convolution passes the graph has."""
    passes = graph.find_nodes(op="call_function", target=RUN_PASS)
    if passes:
        for node in passes:
            epilogues.absorb(node)
        if not any(map(layouts.needs_the_original, graph.nodes)):
            reshapes.unflatten(graph)
            layouts.keep_channels_last(graph)
            gradients.share(graph)
    return len(passes)
