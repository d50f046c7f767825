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
from torchconv.model.fusion import affine, epilogues, operations, steps
from torchconv.model.fusion.constants import Constants, Place
from torchconv.model.fusion.steps import Convolution
from torchconv.model.fusion.tracing import NORMS, Layer, Trace
from torchconv.problem import packed_strides

_PREFIX = "fused_"
# Under a smaller scale, a folded weight in float16 is too coarse to give the original back.
_LEAST_SCALE = 2**-6


@dataclass
class _Folded:
    weight: Place
    bias: Place | None
    scale: Tensor | None  # what each element of the weight was multiplied by, broadcast
    computed: bool  # from the parameter, as by weight standardisation


class Folder:
    def __init__(self, model: nn.Module) -> None:
        self._names = {module: name for name, module in model.named_modules()}
        self._uses = Counter(id(t) for module in self._names for t in module._parameters.values())
        self._folded: dict[Place, dict[Any, _Folded | None]] = {}
        self._norms: set[nn.Module] = set()

    def fold(self, trace: Trace, may_add_weights: bool) -> bool:
        """False if that would take weights that no earlier graph has, and it may not add any."""
        constants = Constants(trace.graph)
        for node in trace.convolutions:
            sources = constants.sources(node.args[1]) if constants.has(node.args[1]) else []
            dtypes = {getattr(*place).dtype for place in sources}
            foldable = len(dtypes) == 1 and dtypes.pop().is_floating_point
            if foldable and not self._give_weights(node, sources[0], constants, may_add_weights):
                return False
        constants.erase_unused()
        for node in trace.graph.find_nodes(op="get_attr"):
            # Its shape and dtype are no reason to work a weight out again.
            folded = self._invertible(node.meta["tensor"])
            if folded and all(operations.name(user) == "size" for user in node.users):
                node.meta["tensor"] = folded.weight
        return True

    def _invertible(self, place: Place) -> _Folded | None:
        folded = next(filter(None, self._folded.get(place, {}).values()), None)
        return folded if folded and not folded.computed else None

    def _give_weights(
        self, node: fx.Node, source: Place, constants: Constants, may_add: bool
    ) -> bool:
        step: Any = node.target
        original = constants.value(node.args[1], getattr(*source).dtype)
        if original.dim() != step.spelled[0] + 2:
            return True
        bare = not node.args[3] and step.activation.name == "none" and constants.has(node.args[2])
        links = affine.chain(node, constants, original, _channels(step, original)) if bare else []
        variants = self._folded.setdefault(source, {})
        while True:
            after = links and (node.args[2], [(x.kind, x.operands) for x in links])
            key = (constants.formula((node.args[1], after)), step.spelled[4:], _layout(step))
            if key not in variants:
                if not may_add:
                    return False
                variants[key] = _fold(node, source, links, constants, f"{len(variants) or ''}")
            if folded := variants[key]:
                break
            links.pop()

        node.meta["weight_was"] = steps.is_channels_last(
            original.unsqueeze(2) if original.dim() == 3 else original
        )
        for index, place in ((1, folded.weight), (2, folded.bias)):
            if place:
                with node.graph.inserting_before(node):
                    node.update_arg(index, read := node.graph.create_node("get_attr", "tensor"))
                read.meta["tensor"] = place
        if rank := max((link.rank for link in links), default=0):
            step = node.target = steps.ScaledConvolution(**vars(step), constant_rank=rank)
        for link in links:
            module = link.node.meta["caller"]
            if link.kind == "batch_norm":
                step.norms.append(self._names.get(module) or "batch_norm")
                step.folded.append(step.norms[-1])
                self._norms.add(module)
            else:
                is_leaf = module in self._names and not module._modules
                name = self._names[module] if is_leaf and self._names[module] else "constant"
                step.folded += [] if name in (step.name, *step.folded[-1:]) else [name]
            epilogues.swallow(node, link.node)
        return True

    def release_originals(self) -> None:
        for layer, name in self._folded:
            folded = self._invertible((layer, name))
            if not (folded and isinstance(layer, Layer) and name == "weight"):
                continue
            if self._uses[id(layer.weight)] != 1 or folded.weight[1] != f"{_PREFIX}weight":
                continue
            scale = folded.scale
            if scale is None or scale.is_meta or scale.abs().min() >= _LEAST_SCALE:
                layer.register_buffer(f"{_PREFIX}scale", folded.scale)
                vars(layer)["_weight_strides"] = layer._parameters.pop("weight").stride()  # type: ignore[union-attr]
                classes.set_class(layer, classes.mix(classes.class_of(layer), Unfolding))
        for norm in self._norms:
            if type(norm) in NORMS:
                vars(norm)["_unfolded_class"], norm.__class__ = type(norm), FoldedNorm


def _channels(step: Convolution, weight: Tensor) -> int:
    return weight.shape[0] if step.spelled[5] is None else weight.shape[1] * step.spelled[4]


def _layout(step: Convolution) -> Any:
    return "nchw" if config.decode(step.options).get("layout") == "nchw" else "nhwc"


def _fold(
    node: fx.Node, source: Place, links: list[affine.Link], constants: Constants, suffix: str
) -> _Folded | None:
    """None if the result doesn't fit the dtype."""
    step: Any = node.target
    owner, name = source
    dtype = getattr(owner, name).dtype
    wide = torch.promote_types(dtype, torch.float32)
    weight = constants.value(node.args[1], wide)
    exact, scale = {name: weight}, None
    if links:
        bias = constants.value(node.args[2], wide)
        shift = weight.new_zeros(_channels(step, weight)) if bias is None else bias
        scale, shift = affine.compose(links, constants, shift, wide)
        if step.spelled[5] is not None:
            groups = step.spelled[4]
            scale = scale.view(groups, -1).repeat_interleave(len(weight) // groups, 0)
        scale = scale.view(*scale.shape, *[1] * (weight.dim() - scale.dim()))
        exact = {name: weight * scale, f"{name}_shift": shift}
    values = {key: value.to(dtype) for key, value in exact.items()}
    if links and not weight.is_meta:
        # A small scale can push a whole float16 weight among the subnormal numbers.
        coarse = (values[name] - exact[name]).norm() > torch.finfo(dtype).eps * exact[name].norm()
        if coarse or not all(value.isfinite().all() for value in values.values()):
            return None
    places = []
    for key, value in values.items():
        laid_out = value.new_empty_strided(value.shape, packed_strides(value.shape, _layout(step)))
        places.append((owner, f"{_PREFIX}{key}{suffix}"))
        owner.register_parameter(places[-1][1], nn.Parameter(laid_out.copy_(value)))
    vars(owner)["_fused_names"] = (*vars(owner).get("_fused_names", ()), *(n for _, n in places))
    computed = node.args[1].op != "get_attr"  # type: ignore[union-attr]
    return _Folded(places[0], places[1] if links else None, scale, computed)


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
