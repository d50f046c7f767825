"""Puts our steps in the place of fused graphs' convolutions and max pools."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import fx, nn

from torchconv.model.fusion import folding, operations, tracing
from torchconv.model.fusion import steps as fused
from torchconv.model.quantization.steps import Entry, Layer, MaxPool, Readers, Step, Window
from torchconv.model.quantization.weights import Weights, attach
from torchconv.problem import Activation

_READ_LAYOUTS = (fused.is_channels_last, fused.combine, fused.join, fused.restore)


@dataclass
class Rewritten:
    weights: dict[nn.Module, Weights] = field(default_factory=dict)  # by layer
    refused: dict[nn.Module, str] = field(default_factory=dict)  # why a layer has none
    steps: list[Step] = field(default_factory=list)


def rewrite(traces: Sequence[tracing.Trace], selected: Container[nn.Module]) -> Rewritten:
    result = Rewritten()
    calls: dict[Any, list[Any]] = defaultdict(list)
    for trace in traces:
        for node in trace.convolutions:
            # Only a convolution that was given a weight of its own has this.
            if "weight_was" in node.meta:
                calls[node.args[1].meta["tensor"][0]].append(node)  # type: ignore[union-attr]
    owners: dict[fx.Node, Weights] = {}
    for layer, nodes in calls.items():
        if not (isinstance(layer, tracing.Layer) and layer in selected):
            continue
        if reason := _refusal(layer, nodes):
            result.refused[layer] = reason
            continue
        weight, bias = (read and getattr(*read.meta["tensor"]) for read in nodes[0].args[1:3])
        step = nodes[0].target
        # Its description lists the layer, then what is folded into it, then its epilogue.
        folded = str(replace(step, add=None, activation=Activation())).count(" + ")
        weights = Weights(layer.weight, weight, bias, step.spelled[4], folded)
        result.weights[layer] = weights
        owners |= dict.fromkeys(nodes, weights)
        folding.undo(layer)
        attach(layer, weights)
    for trace in traces:
        result.steps += put_steps(trace.graph, owners)
        _mend_reads(trace.graph, result.weights)
    for weights, name in (reader for step in result.steps for reader in step.readers):
        weights.rounds_residual |= name == "residual_scale"
    return result


def _refusal(layer: nn.Module, nodes: list[Any]) -> str | None:
    uses = set()
    for node in nodes:
        reads = node.args[1:3]
        if any(read is not None and "tensor" not in getattr(read, "meta", ()) for read in reads):
            return "its bias is computed"
        if not node.meta["fixed_bias"]:
            return "its bias may change"
        uses.add((*(read and read.meta["tensor"] for read in reads), node.target.spelled[4:]))
    if len(uses) > 1:
        return "it runs with several weights, biases or batch norms"
    if hasattr(layer, "quantized") or layer._parameters.get("weight") is None:
        return "it has no parameter `weight`, or has an attribute `quantized`"
    return None


def _mend_reads(graph: fx.Graph, weights: dict[nn.Module, Weights]) -> None:
    """A weight's shape or dtype is no reason to work it out from its 8 bits."""
    for node in graph.find_nodes(op="get_attr"):
        layer, name = node.meta["tensor"]
        is_weight = layer in weights and (name == "weight" or not hasattr(layer, name))
        if not node.users:
            graph.erase_node(node)
        elif is_weight and all(operations.name(user) == "size" for user in node.users):
            node.meta["tensor"] = weights[layer], "stand_in"


def put_steps(
    graph: fx.Graph, owners: dict[fx.Node, Weights], is_captured: bool = False
) -> list[Step]:
    """`owners` has the convolutions to replace.

    A captured graph rounds no residual that the traced ones leave alone, and so is as accurate.
    """
    steps: dict[fx.Node, Step] = {}
    for node in reversed(graph.nodes):
        convolution: Any = node.target
        if node in owners:
            readers = _readers(node, convolution.spelled[0], steps)
            steps[node] = Layer(convolution, owners[node], readers)
        elif window := _window(node):
            steps[node] = MaxPool(window, _readers(node, len(window.size), steps))
        if is_captured and node in steps and steps[node].readers:
            # A layer that is also called with another residual was not calibrated for that one.
            adders = (user for user in node.users if user in owners and user.args[3] is node)
            if not all(owners[x].rounds_residual and x.meta.get("had_residual") for x in adders):
                steps[node].readers = []
    shared = [_sharing(value, steps) for value in graph.nodes]
    for node, step in steps.items():
        node.args = (node.args[0], node.args[3]) if isinstance(step, Layer) else node.args[:1]
        node.op, node.target, node.kwargs = "call_function", step, {}
    for nodes in filter(None, shared):
        layers: Any = [steps[node] for node in nodes]
        step = Entry(layers[0].rank, [(layer.weights, "input_scale") for layer in layers])
        with graph.inserting_before(nodes[0]):
            entry = graph.create_node("call_function", step, nodes[0].args[:1], name="step")
        steps[entry] = step
        for node in nodes:
            node.update_arg(0, entry)
    return list(steps.values())


def _readers(value: fx.Node, rank: int, steps: dict[fx.Node, Step]) -> Readers:
    readers: Readers = []
    for user in value.users:
        step = steps.get(user)
        if step is None or step.rank != rank or not (isinstance(step, Layer) or step.readers):
            return []
        if isinstance(step, Layer):
            operands = {"input_scale": user.args[0], "residual_scale": user.args[3]}
            readers += [(step.weights, name) for name, x in operands.items() if x is value]
        else:
            readers += step.readers
    return readers


def _sharing(value: fx.Node, steps: dict[fx.Node, Step]) -> list[fx.Node]:
    """The layers whose input it is, if there are several and it cannot change between them."""
    users = (user for user in value.users if isinstance(steps.get(user), Layer))
    nodes = sorted(user for user in users if user.args[0] is value)
    if len(nodes) < 2 or len({steps[node].rank for node in nodes}) > 1:
        return []
    between = operations.between(nodes[0], nodes[-1])
    return nodes if all(operations.is_pure(n) or n.target in _READ_LAYOUTS for n in between) else []


def _window(node: fx.Node) -> Window | None:
    rank = {"max_pool2d": 2, "max_pool3d": 3}.get(operations.name(node) or "")
    if rank is None or node.all_input_nodes != [node.args[0]]:
        return None
    defaults = {"kernel_size": None, "stride": None, "padding": 0, "dilation": 1}
    defaults |= {"ceil_mode": False, "return_indices": False}
    size, stride, padding, dilation, ceil_mode, indices = (
        operations.argument(node, index, *named) for index, named in enumerate(defaults.items(), 1)
    )
    parts = [
        (p,) if isinstance(p, int) else tuple(p) for p in (size, stride or size, padding, dilation)
    ]
    if indices or any(len(part) not in (1, rank) for part in parts):
        return None
    size, stride, padding, dilation = (part * (rank // len(part)) for part in parts)
    return Window(size, stride, padding, dilation, bool(ceil_mode))
