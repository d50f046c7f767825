"""Moves zero padding and nearest upsampling into the convolution after them, in Dynamo's graph.

That is before the backward is derived, which so has neither. A plain copy takes the place of each,
in case its operand is changed in place before the convolution runs. Inductor drops needless ones.
"""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor, fx

from torchconv import _torch, config
from torchconv.frontend.arguments import Arguments, hashable
from torchconv.frontend.dispatch import Spelled, convolve
from torchconv.frontend.gradients import layout_of
from torchconv.model import upsampling, zero_padding
from torchconv.model.compiler.nodes import example, hints
from torchconv.problem import Activation, Layout, Shape

# It makes no difference whether these come before or after a padding or an upsampling.
_CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous")
_PASSES = 2  # over the weight, at most, once Inductor has fused its transform


def absorb_into_ours(node: fx.Node) -> None:
    """For a call of torch.ops.torchconv.convolution."""
    if len(node.args) == 4 + len(Arguments._fields):
        call = Arguments._make(hashable(node.args[4:]))
        padding = "same" if call.padding is None else call.padding
        spelled = (call.rank, call.stride, padding, call.dilation, call.groups, call.output_padding)
        absorb(node, node.args[:4], spelled, (call.activation_name, call.slope), call.options)


def absorb(node: fx.Node, tensors: Any, spelled: Any, activation: Any, options: str) -> None:
    """`node` computes the convolution that the other arguments describe."""
    result, rank, inherited = example(node), spelled[0], config.inherit(options)
    is_constant = not any(isinstance(leaf, fx.Node) for leaf in _torch.tree_leaves(spelled))
    if not (is_constant and _is_plain(result) and result.dim() == rank + 2):
        return
    source, absorbed, factors = tensors[0], [], None
    while not factors and len(source.users) == 1 and source.args and source not in tensors[1:]:
        if source.target in (F.pad, _torch.pad) and _has_elements(source.args[0]):
            if not (merged := zero_padding.merged(source.args, source.kwargs, spelled, inherited)):
                break
            spelled = merged
            absorbed.append(source)
        elif source.target is F.interpolate:
            if not (folded := _folded(source, example(tensors[1]), spelled, inherited)):
                break
            spelled, factors = folded
            absorbed.append(source)
        elif source.op != "call_method" or source.target not in _CASTS:
            break
        source = source.args[0]
    if not absorbed:
        return
    for step in absorbed:
        step.op, step.target = "call_method", "to"
        step.args, step.kwargs = (step.args[0], example(step).dtype), {"copy": True}
    chosen = config.decode(inherited).get("layout", "auto")
    layout = layout_of(result) if chosen == "auto" else chosen
    node.target, node.kwargs = absorbing, {}
    node.args = (*tensors, spelled, activation, options, factors, layout)


def absorbing(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    spelled: Spelled,
    activation: tuple[str, float],
    options: str,
    factors: Shape | None,
    layout: Layout,
) -> Tensor:
    """What follows may count on the `layout` that the result had."""
    if factors:
        input, weight = upsampling.operands(input, weight, factors, spelled[4])
    result = convolve(input, weight, bias, residual, spelled, Activation(*activation), options)
    if layout == "nchw":
        return result.contiguous()
    return result.movedim(1, -1).contiguous().movedim(-1, 1)


def _folded(node: fx.Node, weight: Any, spelled: Spelled, options: str) -> Any:
    """The transposed call and its factors, or None."""
    factors = upsampling.factors_of(node.args, node.kwargs, spelled[0])
    if not (factors and _has_elements(node.args[0]) and example(node).is_floating_point()):
        return None
    if not (_is_plain(weight) and all(type(size) is int for size in weight.shape)):
        return None
    # Either way is right, so the sizes of this call decide, without a guard.
    shape = hints(example(node).shape)
    shape[2:] = (size // factor for size, factor in zip(shape[2:], factors, strict=True))
    call = upsampling.transposed(spelled, weight, factors, options)
    return (call, factors) if call and upsampling.pays(shape, weight, factors, _PASSES) else None


def _is_plain(value: Any) -> bool:
    return isinstance(value, _torch.FakeTensor)


def _has_elements(node: Any) -> bool:
    """Whether it is sure to. Dynamo gives an empty tensor a graph of its own."""
    value = example(node)
    return _is_plain(value) and all(hints(value.shape))
