"""torch.compile: a backend that takes convolutions and norms, and a pass over Inductor's graphs.

The pass serves every graph with an operator of ours, whichever backend was named. It sees forward
and backward together, with nothing done in place, before they are split and before freezing.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from torchconv import _torch
from torchconv.frontend import calls, eager
from torchconv.frontend.dispatch import convolve
from torchconv.model.compiler import (
    casts,
    chains,
    epilogues,
    gradients,
    layouts,
    norm_epilogues,
    norms,
    prologues,
    reshapes,
)
from torchconv.model.compiler.nodes import NORMS, RUN_PASS, operator_of

# What a decomposed program calls. Left to Inductor, it gets any scale folded into it when frozen.
_GENERAL = (torch.convolution, torch.ops.aten.convolution, torch.ops.aten.convolution.default)


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    """`mode` and `options` are Inductor's."""
    modules = [inner for inner in module.modules() if isinstance(inner, fx.GraphModule)]
    takes_norms = all(norms.can_serve(inner.graph) for inner in modules)
    for inner in modules:
        convolutions = {node for node in inner.graph.nodes if _route(node)}
        if takes_norms:
            # An inner graph may be a checkpoint's, which the backward pass runs again.
            runs_once = inner is module and not _may_recompute_ours()
            norms.absorb(inner.graph, convolutions, may_track=runs_once)
        inner.recompile()
    _guard_on_options()
    _count_frozen_graphs_by_module(module)
    compiled = _torch.Inductor(mode, options, None)(module, example_inputs)
    places = [at for at, given in enumerate(example_inputs) if _is_a_dense_subclass(given)]
    return partial(_on_plain_tensors, compiled, places) if places else compiled


def _is_a_dense_subclass(given: Any) -> bool:
    is_subclass = isinstance(given, Tensor) and type(given) is not Tensor
    return is_subclass and not isinstance(given, nn.Parameter) and eager.is_dense(given)


def _on_plain_tensors(compiled: Any, places: list[int], *inputs: Any) -> Any:
    """Dynamo has traced their handlers, and a graph's first run refuses them in any operator."""
    plain = [*inputs]
    # The graph may switch gradients on.
    with _torch.without_torch_function(), torch.enable_grad():
        for at in places:
            plain[at] = plain[at].as_subclass(Tensor)
    return compiled(*plain)


def _may_recompute_ours() -> bool:
    """Whether the partitioner is told to save memory, even by running unknown operators again."""
    told = _torch.partitioner_config
    is_free = told.aggressive_recomputation or not told.ban_recompute_not_in_allowlist
    return is_free or told.activation_memory_budget < 1


def _route(node: fx.Node) -> bool:
    """Returns whether it is a convolution."""
    if node.op == "call_function" and node.target in calls.CONVOLUTIONS:
        node.args = calls.read(node.target, node.args, node.kwargs)
        node.target, node.kwargs = routed, {}
        prologues.absorb(node, (*node.args[:3], None), node.args[3], ("none", 0.0), "")
    elif node.target is torch.ops.torchconv.convolution:
        prologues.absorb_into_ours(node)
    elif node.op == "call_function" and node.target in _GENERAL:
        node.target = calls.general
    else:
        return False
    return True


def routed(input: Tensor, weight: Tensor, bias: Tensor | None, spelled: Any) -> Tensor:
    return convolve(input, weight, bias, None, spelled, None, "")


def _guard_on_options() -> None:
    """Dynamo has not seen them read, since it traced PyTorch's convolutions."""
    config = _torch.current_trace().import_source("torchconv.config")
    of_thread = _torch.AttrSource(_torch.AttrSource(config, "thread"), "options")
    for source in (of_thread, _torch.AttrSource(config, "process_options")):
        _torch.install_guard(source.make_guard(_torch.GuardBuilder.EQUALS_MATCH))


def _count_frozen_graphs_by_module(module: fx.GraphModule) -> None:
    """Dynamo gives up on a method after eight graphs, or after eight for each module, if told.

    After a graph break the blocks of a class are compiled one by one. Frozen, each needs a graph of
    its own, which holds its weights, and the ninth would be left to PyTorch.
    """
    is_frozen = _torch.inductor_config.freezing and not torch.is_grad_enabled()
    owner = _torch.current_trace().f_locals.get("self")
    if is_frozen and isinstance(owner, nn.Module) and [*module.parameters()]:
        _torch.count_graph_for("self", owner)


def optimise(graph: fx.Graph) -> int:
    """Returns how many convolution passes and norms the graph has."""
    passes = graph.find_nodes(op="call_function", target=RUN_PASS)
    normalising = [node for node in graph.nodes if operator_of(node) in NORMS]
    if passes or normalising:
        epilogues.drop_units(graph)
        for node in normalising:
            norm_epilogues.absorb(node)
        for node in passes:
            epilogues.absorb(node)
        trains = any(node.meta.get("partitioner_tag") == "is_backward" for node in graph.nodes)
        if not any(map(layouts.needs_the_original, graph.nodes)):
            reshapes.unflatten(graph)
            layouts.keep_channels_last(graph)
            gradients.share(graph)
            chains.absorb(graph, trains)
            if trains:
                casts.gather(graph)
    return len(passes) + len(normalising)
