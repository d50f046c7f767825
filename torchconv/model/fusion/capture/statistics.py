"""Has a convolution take the statistics for the group or instance norm that reads its result."""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from torchconv import config
from torchconv.frontend import measured, memory_calls
from torchconv.model.fusion.capture import nodes, steps
from torchconv.model.fusion.steps import Convolution


class MeasuredConvolution(Convolution):
    """Returns its result, and that one's mean and rstd or, if it did not take them, nothing."""

    def __init__(self, step: Convolution, groups: float, eps: float) -> None:
        vars(self).update(vars(step))
        self.groups, self.eps = int(groups), eps

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None, residual: Any) -> Any:
        if (
            memory_calls.is_ours(input)
            and input.dim() == weight.dim()
            and (self.add is None or self._fits(input, weight, residual))
        ):
            shape = input.shape[0], self.groups or self.result_shape(input, weight)[1]
            mean = input.new_empty(shape, dtype=torch.float32)
            moments = mean, torch.empty_like(mean)
            call = self.spelled, self.activation, config.moved(self.options), self.eps
            result = measured.convolve(input, weight, bias, residual, *moments, *call)
            if result is not None:
                return result, moments
        return super().__call__(input, weight, bias, residual), ()

    def __str__(self) -> str:
        return f"{super().__str__()} + statistics"


class GivenStatistics(steps.Chained):
    """Its last argument has those of the `norms`, each as its convolution returned them."""

    def __init__(self, step: steps.Chained, norms: tuple[int, ...]) -> None:
        super().__init__(replace(step.chain, measured=norms), step.options, step.label)
        self._measuring = step

    def __call__(self, *arguments: Any) -> Tensor:
        *tensors, given = arguments
        if not all(given):
            return self._measuring(*tensors)
        return super().__call__(*tensors, *(moment for pair in given for moment in pair))


def absorb(graph: fx.Graph) -> None:
    # What convolutions have given since anything was last written to, and their statistics.
    intact: set[fx.Node] = set()
    taken: dict[tuple[Any, ...], fx.Node] = {}
    for node in [*graph.nodes]:
        if node.meta.get("writes"):
            intact, taken = set(), {}
        elif type(node.target) is Convolution:
            intact.add(node)
        elif type(node.target) is steps.Chained:
            chain, given = node.target.chain, {}
            for norm in chain.named(["group_norm"], chain.needed(*chain.pieces)):
                _, at, *settings = chain.op(norm)
                if node.args[at] in intact:
                    intact.remove(source := node.args[at])  # type: ignore[arg-type]
                    result, moments = _measure(source, *settings)  # type: ignore[arg-type]
                    taken[(result, *settings)] = moments
                if found := taken.get((node.args[at], *settings)):
                    given[norm] = found
            if given:
                node.target = GivenStatistics(node.target, (*given,))
                node.args = (*node.args, (*given.values(),))


def _measure(node: Any, groups: float, eps: float) -> tuple[fx.Node, fx.Node]:
    """Gives the nodes of a convolution's result and of its statistics."""
    node.target = MeasuredConvolution(node.target, groups, eps)
    result, moments = (nodes.after(node, operator.getitem, (node, at)) for at in range(2))
    result.meta["val"] = node.meta.pop("val")
    node.replace_all_uses_with(result, lambda user: user not in (result, moments))
    return result, moments
