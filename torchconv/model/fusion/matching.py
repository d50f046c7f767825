"""Gives a captured graph's convolutions the weights that a rehearsal had folded for them.

Such a layer has given up its own weight, and works it out at each call of a graph that goes
another way.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx

from torchconv.model.fusion import affine, epilogues, folding
from torchconv.model.fusion.constants import Constants
from torchconv.model.fusion.sources import Check
from torchconv.model.fusion.tracing import Trace


def absorb(trace: Trace, held: list[Tensor]) -> list[Check]:
    """The graph stays right while those that it gives hold. `held` gains the tensors it reads."""
    graph, checks, constants = trace.graph, [], None
    for node in trace.convolutions:
        recipe = _recipe(node.args[1])
        step: Any = node.target
        if not (recipe and step.activation.name == "none" and recipe["check"].holds()):
            continue
        layer: Any = recipe["layer"]
        constants = constants or Constants(graph, ())
        channels = len(layer.fused_weight_shift)
        links = affine.chain(node, constants, layer.fused_weight, channels)[: recipe["count"]]
        if constants.has(node.args[2]) and _matches(recipe, node, links):
            for index, tensor in enumerate((layer.fused_weight, layer.fused_weight_shift), 1):
                with graph.inserting_before(node):
                    read = graph.create_node("get_attr", f"held_{len(held)}", name="v")
                read.meta["val"] = tensor
                held.append(tensor)
                node.update_arg(index, read)
            _swallow(node, links, recipe["labels"])
            checks.append(recipe["check"])
    # A weight's shape is no reason to work it out.
    for unfolded in graph.find_nodes(op="call_function", target=folding.unfold):
        for user in [*unfolded.users]:
            if user.target is getattr and user.args[1] == "shape":
                user.update_arg(0, unfolded.args[0])
    return checks


def _recipe(weight: Any) -> folding.Recipe | None:
    """That of the layer whose own weight it is, worked out or lent."""
    is_unfolded = weight.target is folding.unfold
    layer, name = (weight.args[0] if is_unfolded else weight).meta.get("tensor") or (None, "")
    if name != ("fused_weight" if is_unfolded else "weight"):
        return None
    recipe = vars(layer).get("_fused_recipe")
    return recipe if recipe and recipe["layer"] is layer else None


def _matches(recipe: folding.Recipe, node: fx.Node, links: list[affine.Link]) -> bool:
    formula, sources = affine.spelled(node, links)
    pairs = zip(sources, recipe["sources"], strict=True)
    return formula == recipe["formula"] and all(getattr(*a) is getattr(*b) for a, b in pairs)


def _swallow(node: Any, links: list[affine.Link], labels: list[str]) -> None:
    node.target.folded, own, last = labels, node.meta["val"], links[-1].node
    dtype = last.meta["val"].dtype
    for link in links if dtype == own.dtype else links[:-1]:
        epilogues.swallow(node, link.node)
    if dtype != own.dtype:  # Under autocast, a constant had widened the result.
        node.meta["val"] = own
        last.op, last.target, last.args, last.kwargs = "call_method", "to", (node, dtype), {}
