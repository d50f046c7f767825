"""Gives a graph's convolutions weights of their own: channels-last, with batch norm folded in.

Keeping the original weights too would double a model's memory. So a layer gives up its own, and
works it out again from the folded one if anything outside a graph asks for it.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from torchconv import config
from torchconv.model import classes
from torchconv.model.fusion import epilogues, operations, steps
from torchconv.model.fusion.steps import Convolution
from torchconv.model.fusion.tracing import NORMS, Layer, Trace
from torchconv.problem import packed_strides

_PREFIX = "fused_"
# Under a smaller scale, a folded weight in float16 is too coarse to give the original back.
_LEAST_SCALE = 2**-6

Place = tuple[nn.Module, str]


@dataclass
class _Folded:
    weight: Place
    bias: Place | None
    scale: Tensor | None  # what each element of the weight was multiplied by, broadcast


class Folder:
    def __init__(self, model: nn.Module) -> None:
        self._names = {module: name for name, module in model.named_modules()}
        self._uses = Counter(id(t) for module in self._names for t in module._parameters.values())
        self._folded: dict[Place, dict[Any, _Folded | None]] = {}
        self._norms: set[nn.Module] = set()

    def fold(self, trace: Trace, may_add_weights: bool) -> bool:
        """False if that would take weights that no earlier graph has, and it may not add any."""
        # A tensor that the graph does anything else with might be changed by it.
        busy = {
            node.meta["tensor"]
            for node in trace.graph.find_nodes(op="get_attr")
            if not all(map(_only_reads, node.users))
        }
        for node in trace.convolutions:
            weight, bias = (_place(operand, busy) for operand in node.args[1:3])
            if not weight or not getattr(*weight).is_floating_point():
                continue
            norm = _norm_after(node, busy) if bias is not False else None
            if not self._give_weights(node, weight, bias or None, norm, may_add_weights):
                return False
        for node in trace.graph.find_nodes(op="get_attr"):
            if not node.users:
                trace.graph.erase_node(node)
        return True

    def _give_weights(
        self, node: fx.Node, weight: Place, bias: Place | None, norm: Any, may_add: bool
    ) -> bool:
        step: Any = node.target
        variants = self._folded.setdefault(weight, {})
        key = (norm and (bias, norm[1:], step.spelled[4:]), _layout(step))
        if key not in variants:
            if not may_add:
                return False
            variants[key] = _fold(step, weight, bias, norm and norm[1:], f"{len(variants) or ''}")
        if (folded := variants[key]) is None:
            return self._give_weights(node, weight, bias, None, may_add)

        original = getattr(*weight)
        node.meta["weight_was"] = steps.is_channels_last(
            original.unsqueeze(2) if original.dim() == 3 else original
        )
        for index, place in ((1, folded.weight), (2, folded.bias)):
            if place:
                with node.graph.inserting_before(node):
                    node.update_arg(index, read := node.graph.create_node("get_attr", "tensor"))
                read.meta["tensor"] = place
        if norm:
            module = norm[0].meta["caller"]
            step.norms.append(self._names.get(module) or "batch_norm")
            self._norms.add(module)
            epilogues.swallow(node, norm[0])
        return True

    def release_originals(self) -> None:
        for (layer, name), variants in self._folded.items():
            folded = next(filter(None, variants.values()), None)
            if not (folded and isinstance(layer, Layer) and name == "weight"):
                continue
            if self._uses[id(layer.weight)] != 1 or folded.weight[1] != f"{_PREFIX}weight":
                continue
            if folded.scale is None or folded.scale.abs().min() >= _LEAST_SCALE:
                layer.register_buffer(f"{_PREFIX}scale", folded.scale)
                vars(layer)["_weight_strides"] = layer._parameters.pop("weight").stride()  # type: ignore[union-attr]
                classes.set_class(layer, classes.mix(classes.class_of(layer), Unfolding))
        for norm in self._norms:
            if type(norm) in NORMS:
                vars(norm)["_unfolded_class"], norm.__class__ = type(norm), FoldedNorm


def _only_reads(user: fx.Node) -> bool:
    return isinstance(user.target, Convolution) or operations.name(user) in ("batch_norm", "size")


def _place(operand: Any, busy: set[Place]) -> Any:
    """Where a constant tensor is kept. None for no tensor, and False for one that is computed."""
    if operand is None:
        return None
    place = operand.meta.get("tensor") if isinstance(operand, fx.Node) else None
    return place if place and place not in busy else False


def _norm_after(node: fx.Node, busy: set[Place]) -> tuple[Any, ...] | None:
    """Its node, the places of its mean, variance, weight and bias, and its epsilon."""
    user, step = next(iter(node.users), None), node.target
    assert isinstance(step, Convolution)
    if len(node.users) != 1 or user is None or user.target is not F.batch_norm:
        return None
    keywords = ("running_mean", "running_var", "weight", "bias")
    places = [_place(operations.argument(user, i, k), busy) for i, k in enumerate(keywords, 1)]
    eps = user.kwargs["eps"]
    fixed = user.kwargs["training"] is False and all(places[:2]) and False not in places
    if not fixed or isinstance(eps, fx.Node) or node.args[3] or step.activation.name != "none":
        return None
    return user, *places, eps


def _layout(step: Convolution) -> Any:
    return "nchw" if config.decode(step.options).get("layout") == "nchw" else "nhwc"


def _fold(
    step: Convolution, weight: Place, bias: Place | None, norm: Any, suffix: str
) -> _Folded | None:
    """None if the norm doesn't fit the convolution, or the result doesn't fit the dtype."""
    owner, name = weight
    original = getattr(owner, name)
    wide = torch.promote_types(original.dtype, torch.float32)
    values, scale = {name: original}, None
    if norm:
        widened: list[Any] = [place and getattr(*place).to(wide) for place in (*norm[:4], bias)]
        mean, variance, gamma, beta, offset = widened
        groups, transposed = step.spelled[4], step.spelled[5] is not None
        if mean.shape != (original.shape[1] * groups if transposed else original.shape[0],):
            return None
        scale = (variance + norm[4]).rsqrt() * (1 if gamma is None else gamma)
        shift = ((0 if offset is None else offset) - mean) * scale + (0 if beta is None else beta)
        if transposed:
            scale = scale.view(groups, -1).repeat_interleave(len(original) // groups, 0)
        scale = scale.view(*scale.shape, *[1] * (original.dim() - scale.dim()))
        values = {name: original.to(wide) * scale, f"{name}_shift": shift}
        values = {key: value.to(original.dtype) for key, value in values.items()}
        if not (original.is_meta or all(value.isfinite().all() for value in values.values())):
            return None
    places = []
    for key, value in values.items():
        laid_out = value.new_empty_strided(value.shape, packed_strides(value.shape, _layout(step)))
        places.append((owner, f"{_PREFIX}{key}{suffix}"))
        owner.register_parameter(places[-1][1], nn.Parameter(laid_out.copy_(value)))
    vars(owner)["_fused_names"] = (*vars(owner).get("_fused_names", ()), *(n for _, n in places))
    return _Folded(places[0], places[1] if norm else None, scale)


class Unfolding:
    """A layer whose `weight` is worked out from its folded one."""

    @property
    def weight(self: Any) -> Tensor:
        folded, scale = self.fused_weight, self.fused_scale
        original = folded.new_empty_strided(folded.shape, self._weight_strides)
        return original.copy_(folded if scale is None else folded / scale)


class FoldedNorm(nn.Module):
    """Stands where a batch norm was, for code that calls it outside a graph."""

    def forward(self: Any, input: Tensor) -> Tensor:
        tensors = (self.running_mean, self.running_var, self.weight, self.bias)
        return F.batch_norm(input, *tensors, training=False, eps=self.eps)


def undo(module: Any) -> None:
    if isinstance(module, FoldedNorm):
        module.__class__ = vars(module).pop("_unfolded_class")
    if isinstance(module, Unfolding):
        layer: Any = module
        weight = nn.Parameter(layer.weight.detach(), layer.fused_weight.requires_grad)
        layer.__class__ = classes.unmixed(type(layer))
        del layer.fused_scale, layer._weight_strides
        layer._parameters = {"weight": weight, **layer._parameters}
    for name in vars(module).pop("_fused_names", ()):
        delattr(module, name)
