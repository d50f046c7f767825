"""Moves the zero padding and the nearest upsampling before a convolution into it.

Nodes have the values of one call in `meta["val"]`, of which only ranks, dtypes and devices last.
It runs on captured graphs, after weights are folded and before epilogues are absorbed.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from torchconv import config
from torchconv.frontend import norm_layers
from torchconv.frontend.dispatch import Spelled
from torchconv.model import upsampling, zero_padding
from torchconv.model.fusion import operations
from torchconv.model.fusion.steps import Convolution
from torchconv.model.fusion.tracing import Trace
from torchconv.problem import Shape

_PASSES = 8  # that the weight's transform makes, about


class UpsampledConvolution(Convolution):
    """Takes the upsampling's input. Its fields describe the convolution as it was written.

    On an input too small to repay the weight's transform, it runs the two one after the other.
    """

    def __init__(self, step: Convolution, factors: Shape) -> None:
        vars(self).update(vars(step))
        self.factors = factors
        self._upsample = norm_layers.Upsample(scale_factor=factors)

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None, residual: Any) -> Tensor:
        factors, options = self.factors, config.inherit(self.options)
        pays = input.numel() and upsampling.pays(input.shape, weight, factors, _PASSES)
        if pays and (call := upsampling.transposed(self.spelled, weight, factors, options)):
            operands = upsampling.operands(input, weight, factors, call[4])
            return self._step(call)(*operands, bias, residual)
        return self._step(self.spelled)(self._upsample.forward(input), weight, bias, residual)

    def result_shape(self, input: Tensor, weight: Tensor) -> tuple[int, ...]:
        sizes = (size * factor for size, factor in zip(input.shape[2:], self.factors, strict=True))
        return super().result_shape(torch.empty(*input.shape[:2], *sizes, device="meta"), weight)

    def _step(self, spelled: Spelled) -> Convolution:
        """With the epilogue that it has been given since."""
        step = object.__new__(Convolution)
        vars(step).update(vars(self), spelled=spelled)
        return step


def absorb(trace: Trace) -> None:
    for node in trace.convolutions:
        # Its weight is rounded already, and its plan was chosen for the call as it is written.
        if not operations.has_8_bits(node):
            while _padding(node):
                pass
            _upsampling(node)


def _padding(node: fx.Node) -> bool:
    step: Any = node.target
    pad: Any = node.args[0]
    if pad.target is not F.pad or not _can_skip(node, [pad]):
        return False
    spelled = zero_padding.merged(pad.args, pad.kwargs, step.spelled, step.options)
    if spelled is None:
        return False
    if spelled is not step.spelled and "padding" not in step.folded:
        step.folded = ["padding", *step.folded]
    step.spelled = spelled
    _skip(node, [pad])
    return True


def _upsampling(node: fx.Node) -> None:
    step: Any = node.target
    rank, chain = step.spelled[0], _casts(node.args[0])
    upsample: Any = chain[-1].args[0] if chain else node.args[0]
    if upsample.target is not F.interpolate or not upsample.args:
        return
    factors = upsampling.factors_of(upsample.args, upsample.kwargs, rank)
    if not factors or upsample.meta["val"].dim() != rank + 2:
        return
    weight = node.args[1].meta["val"]  # type: ignore[union-attr]
    if not upsampling.transposed(step.spelled, weight, factors, step.options):
        return
    # As far back as the values stay the same. Under autocast, the result's dtype serves too.
    chain, dtypes = [*chain, upsample], (_dtype(node), _dtype(node.args[0]))
    casts = _casts(upsample.args[0])
    for longer in (chain + casts[:count] for count in range(len(casts), -1, -1)):
        dtype = _dtype(longer[-1].args[0])
        exact = all(torch.promote_types(dtype, _dtype(link)) == _dtype(link) for link in longer)
        if dtype in dtypes and exact and _can_skip(node, longer):
            node.target = folded = UpsampledConvolution(step, factors)
            folded.folded = ["upsampling", *step.folded]
            _skip(node, longer)
            return


def _casts(node: Any) -> list[fx.Node]:
    """Those that lead to it, itself first."""
    return [node, *_casts(node.args[0])] if _is_cast(node) else []


def _is_cast(node: fx.Node) -> bool:
    is_to = node.op == "call_method" and node.target == "to" and not node.kwargs
    return is_to and len(node.args) == 2 and isinstance(node.args[1], torch.dtype)


def _dtype(node: Any) -> torch.dtype:
    return node.meta["val"].dtype


def _can_skip(node: fx.Node, chain: list[fx.Node]) -> bool:
    """Whether only its input comes of `chain`, and what that starts from is unchanged by then."""
    if any(len(link.users) != 1 or not link.args for link in chain) or chain[0] in node.args[1:]:
        return False
    return all(_is_cast(x) or operations.is_pure(x) for x in operations.between(chain[-1], node))


def _skip(node: fx.Node, chain: list[fx.Node]) -> None:
    node.update_arg(0, chain[-1].args[0])
    for link in chain:
        node.graph.erase_node(link)
