"""Leaves out the taps of a filter that would meet nothing but its uneven zero padding.

A causal layer has those at the start of a stream. For one frame and three taps, that spares two
thirds of the products, and what is left of the padding is even.
"""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor, fx

from torchconv import config
from torchconv.frontend import arguments
from torchconv.frontend.dispatch import Spelled
from torchconv.model.fusion.capture import nodes
from torchconv.model.fusion.steps import Convolution
from torchconv.problem import Activation, Shape


class Trimmed(Convolution):
    """Its fields describe the convolution as it was written. Each call's sizes decide the rest."""

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None, residual: Any) -> Tensor:
        if not (found := _live_taps(input.shape, weight.shape, self.spelled)):
            return super().__call__(input, weight, bias, residual)
        step = Convolution(**vars(self))
        index, step.spelled = found
        return step(input, weight[index].clone(), bias, residual)


def trim(graph: fx.Graph) -> None:
    """Those that had such taps in the captured call. It is the last rewrite."""
    for node in graph.nodes:
        if type(step := node.target) is Convolution:
            input, weight = nodes.value(node.args[:2])
            is_pinned = "algorithm" in config.decode(config.inherit(step.options))
            if _live_taps(input.shape, weight.shape, step.spelled) and not is_pinned:
                node.target = Trimmed(**vars(step))


@functools.lru_cache(maxsize=1024)
def _live_taps(
    input: Shape, weight: Shape, spelled: Spelled
) -> tuple[tuple[slice, ...], Spelled] | None:
    """The part of the weight that is left, and the call that takes it. None if that is all."""
    call = arguments.parse(*spelled, Activation(), "")
    padding: Any = call.padding
    if not arguments.has_pairs(padding):
        return None
    index, pairs = [slice(None)] * 2, []
    axes = zip(input[2:], weight[2:], call.dilation, padding, strict=True)
    for size, taps, dilation, (before, after) in axes:
        # The farthest that a tap can move, whatever the stride.
        reach = before + size + after - (taps - 1) * dilation - 1
        # Dropping a tap takes `dilation` off the padding, which has to be there.
        spare = (min(side - reach + dilation - 1, side) for side in (before, after))
        first, last = (max(0, amount // dilation) for amount in spare)
        if before == after or reach < 0 or first + last >= taps:
            first = last = 0
        index.append(slice(first, taps - last))
        pairs.append((before - first * dilation, after - last * dilation))
    if (*pairs,) == padding:
        return None
    return (*index,), (call.rank, call.stride, (*pairs,), call.dilation, call.groups, None)
