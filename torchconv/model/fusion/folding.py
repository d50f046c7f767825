"""Gives a graph's convolutions weights of their own: channels-last, with batch norm folded in."""

from __future__ import annotations

import inspect
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from torchconv import _torch, config
from torchconv.frontend import classes
from torchconv.frontend.gradients import layout_of
from torchconv.model import scaling
from torchconv.model.fusion import affine, effects, epilogues, operations, steps
from torchconv.model.fusion.constants import Constants, Place
from torchconv.model.fusion.sources import Check
from torchconv.model.fusion.steps import Convolution
from torchconv.model.fusion.tracing import NORMS, Layer, Trace
from torchconv.problem import Shape, packed_strides

_PREFIX = "fused_"
# Under a smaller scale, a folded weight in float16 is too coarse to give the original back. A
# greater one would not survive a cast to float16.
_LEAST_SCALE, _GREATEST_SCALE = 2**-6, 2**15


@dataclass
class _Folded:
    weight: Place
    bias: Place | None
    scale: Tensor | None  # what each element of the weight was multiplied by, broadcast
    computed: bool  # from the parameter, as by weight standardisation
    fragile: bool  # whether float16 would not hold it


class Recipe(TypedDict):
    """What went into a layer's weight that no traced graph reads. Pickles hold it."""

    layer: nn.Module  # A shallow copy of it has the recipe too, and tensors that nothing checks.
    formula: str  # of the bias and the links, which read `sources` in that order
    sources: list[Place]
    count: int  # of the links
    labels: list[str]
    check: Any  # of the weight and the sources


class Folder:
    def __init__(
        self,
        model: nn.Module,
        per_channel: bool = True,
        spare: Mapping[Place, Tensor] | None = None,
    ) -> None:
        """`per_channel` is for `scaling.may_fold`. `spare` has tensors to fill in place of new."""
        self.sources: dict[nn.Module, set[str]] = defaultdict(set)  # the folded tensors' names
        self._per_channel, self._spare = per_channel, spare or {}
        self._names = {module: name for name, module in model.named_modules()}
        self._uses = Counter(id(t) for module in self._names for t in module._parameters.values())
        self._folded: dict[Place, dict[Any, _Folded | None]] = {}
        self._norms: set[nn.Module] = set()
        self._recipes: list[Recipe] = []

    def fold(self, trace: Trace, changing: Container[Hashable], may_add_weights: bool) -> bool:
        """False if that would take weights that no earlier graph has, and it may not add any."""
        constants = Constants(trace.graph, changing)
        for node in trace.convolutions:
            sources = constants.sources(node.args[1]) if constants.has(node.args[1]) else []
            dtypes = {getattr(*place).dtype for place in sources}
            foldable = len(dtypes) == 1 and dtypes.pop().is_floating_point
            if foldable and not self._give_weights(node, sources[0], constants, may_add_weights):
                return False
            trace.sources.update(node.meta.get("sources", ()))
        constants.erase_unused()
        for node in trace.graph.find_nodes(op="get_attr"):
            # Its shape and dtype are no reason to work a weight out again.
            folded = self._invertible(node.meta["tensor"])
            if folded and all(operations.name(user) == "size" for user in node.users):
                trace.sources.add(node.meta["tensor"])
                node.meta["tensor"] = folded.weight
        return True

    def fold_for_captures(self, graph: fx.Graph, changing: Container[Hashable]) -> None:
        """In a rehearsed graph. Only a layer that can then give up its own weight is folded."""
        constants = Constants(graph, changing)
        for node in graph.nodes:
            step = node.target
            if not (isinstance(step, Convolution) and step.activation.name == "none"):
                continue
            source = constants.has(node.args[1:3]) and node.args[1].meta.get("tensor")
            if not (source and self._may_release(source[0], source[1])) or source in self._folded:
                continue
            if len(node.args[1].users) > 1 or not (weight := getattr(*source)).is_floating_point():
                continue
            links = affine.chain(node, constants, weight, _channels(step, weight))
            while links and not (folded := self._fold(node, source, links, constants, "", True)):
                links.pop()
            if links:
                self._folded[source] = {None: folded}
                formula, sources = affine.spelled(node, links)
                recipe = Recipe(
                    layer=source[0],
                    formula=formula,
                    sources=sources,
                    count=len(links),
                    labels=self._labels(step, links),
                    check=None,
                )
                self._recipes.append(recipe)
                for owner, attribute in (source, *sources):
                    self.sources[owner].add(attribute)

    def note_recipes(self) -> None:
        """Once the modules hold their sources."""
        for recipe in self._recipes:
            recipe["check"] = Check({recipe["layer"], *(x for x, _ in recipe["sources"])}, ())
            vars(recipe["layer"])["_fused_recipe"] = recipe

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
                suffix = str(len(variants) or "")
                variants[key] = self._fold(node, source, links, constants, suffix)
            if folded := variants[key]:
                break
            links.pop()

        node.meta["sources"] = constants.sources((node.args[1], after))
        node.meta["fixed_bias"] = constants.has(node.args[2])
        node.meta["fragile"] = folded.fragile
        for owner, attribute in node.meta["sources"]:
            self.sources[owner].add(attribute)
        node.meta["weight_was"] = step.weight_was = layout_of(original) == "nhwc"
        for index, place in ((1, folded.weight), (2, folded.bias)):
            if place:
                with node.graph.inserting_before(node):
                    node.update_arg(index, read := node.graph.create_node("get_attr", "tensor"))
                read.meta["tensor"] = place
        if rank := max((link.rank for link in links), default=0):
            step = node.target = steps.ScaledConvolution(**vars(step), constant_rank=rank)
        step.folded = self._labels(step, links)
        for link in links:
            if link.kind == "batch_norm":
                step.norms.append(self._names.get(link.node.meta["caller"]) or "batch_norm")
                self._norms.add(link.node.meta["caller"])
            epilogues.swallow(node, link.node)
        return True

    def _labels(self, step: Convolution, links: list[affine.Link]) -> list[str]:
        labels: list[str] = []
        for link in links:
            module = link.node.meta["caller"]
            if link.kind == "batch_norm":
                labels.append(self._names.get(module) or "batch_norm")
            else:
                is_leaf = module in self._names and not module._modules
                name = self._names[module] if is_leaf and self._names[module] else "constant"
                labels += [] if name in (step.name, *labels[-1:]) else [name]
        return labels

    def _fold(
        self,
        node: fx.Node,
        source: Place,
        links: list[affine.Link],
        constants: Constants,
        suffix: str,
        must_invert: bool = False,
    ) -> _Folded | None:
        """None if the result doesn't fit the dtype, or can't give the original back and has to."""
        step: Any = node.target
        owner, name = source
        dtype = getattr(owner, name).dtype
        wide = torch.promote_types(dtype, torch.float32)
        weight = constants.value(node.args[1], wide)
        exact, scale, fragile = {name: weight}, None, False
        if links:
            groups, transposed = step.spelled[4], step.spelled[5] is not None
            bias = constants.value(node.args[2], wide)
            shift = weight.new_zeros(_channels(step, weight)) if bias is None else bias
            scale, shift = affine.compose(links, constants, shift, wide)
            fold = scaling.Fold(scaling.rows(weight, groups, transposed), scale, shift)
            if not scaling.may_fold(dtype, fold, self._per_channel):
                return None
            fragile = not scaling.may_fold(torch.float16, fold, self._per_channel)
            if must_invert and (fragile or not _is_moderate(scale)):
                return None
            if transposed:
                scale = scale.view(groups, -1).repeat_interleave(len(weight) // groups, 0)
            scale = scale.view(*scale.shape, *[1] * (weight.dim() - scale.dim()))
            exact = {name: weight * scale, f"{name}_shift": shift}
        places = [(owner, f"{_PREFIX}{key}{suffix}") for key in exact]
        for place, value in zip(places, exact.values(), strict=True):
            strides = packed_strides(value.shape, _layout(step))
            tensor = value.new_empty_strided(value.shape, strides, dtype=dtype)
            # A CUDA graph that was captured before a load still reads the earlier one.
            if (spare := self._spare.get(place)) is not None and _is_like(spare, tensor):
                tensor = spare
            owner.register_parameter(place[1], nn.Parameter(tensor.copy_(value), False))
        vars(owner)["_fused_names"] = (
            *vars(owner).get("_fused_names", ()),
            *(n for _, n in places),
        )
        computed = node.args[1].op != "get_attr"  # type: ignore[union-attr]
        return _Folded(places[0], places[1] if links else None, scale, computed, fragile)

    def _may_release(self, layer: nn.Module, name: str) -> TypeGuard[Layer]:
        return isinstance(layer, Layer) and name == "weight" and self._uses[id(layer.weight)] == 1

    def release_originals(self) -> None:
        for layer, name in self._folded:
            folded = self._invertible((layer, name))
            is_first = folded and folded.weight[1] == f"{_PREFIX}weight"
            if not (folded and is_first and self._may_release(layer, name)):
                continue
            scale = folded.scale
            if not folded.fragile and (scale is None or scale.is_meta or _is_moderate(scale)):
                layer.register_buffer(f"{_PREFIX}scale", folded.scale)
                vars(layer)["_weight_strides"] = layer.weight.stride()
                layer._parameters["weight"] = None
        for norm in () if effects.asks_for(self._names, "BatchNorm") else self._norms:
            if type(norm) in NORMS:
                vars(norm)["_unfolded_class"], norm.__class__ = type(norm), FoldedNorm


def _is_moderate(scale: Tensor) -> bool:
    return bool(((scale.abs() >= _LEAST_SCALE) & (scale.abs() <= _GREATEST_SCALE)).all())


def _is_like(spare: Tensor, tensor: Tensor) -> bool:
    old, new = ((t.shape, t.stride(), t.dtype, t.device, t.is_inference()) for t in (spare, tensor))
    return old == new


def _channels(step: Convolution, weight: Tensor) -> int:
    return weight.shape[0] if step.spelled[5] is None else weight.shape[1] * step.spelled[4]


def _layout(step: Convolution) -> Any:
    return "nchw" if config.decode(step.options).get("layout") == "nchw" else "nhwc"


def unfolded(layer: Any) -> Tensor:
    """The weight that it gave up, but for rounding."""
    return unfold(layer.fused_weight, layer.fused_scale, layer._weight_strides)


def unfold(folded: Tensor, scale: Tensor | None, strides: Shape) -> Tensor:
    """A capture sees this as one operation, and gives a convolution the folded weight instead."""
    if _torch.has_function_mode() and not torch.compiler.is_compiling():
        return torch.overrides.handle_torch_function(unfold, (folded,), folded, scale, strides)
    original = folded.new_empty_strided(folded.shape, strides)
    return original.copy_(folded if scale is None else folded / scale)


class Unfolding:
    """A layer that has given up its weight, in a model that 0.1.0 pickled."""

    weight = property(unfolded)


class FoldedNorm(nn.Module):
    """Stands where a batch norm was, for code that calls it outside a graph."""

    def forward(self: Any, input: Tensor) -> Tensor:
        if self.training:
            return self._unfolded_class.forward(self, input)
        tensors = (self.running_mean, self.running_var, self.weight, self.bias)
        return F.batch_norm(input, *tensors, training=False, eps=self.eps)

    def __getattr__(self, name: str) -> Any:
        """It has the methods of the class that it had."""
        method = getattr(vars(self).get("_unfolded_class"), name, None)
        return method.__get__(self) if inspect.isfunction(method) else super().__getattr__(name)


def undo(module: Any) -> None:
    vars(module).pop("_fused_recipe", None)
    if isinstance(module, FoldedNorm):
        module.__class__ = vars(module).pop("_unfolded_class")
    if isinstance(module, Unfolding):
        classes.remove(module, Unfolding)  # type: ignore[arg-type]
        module._parameters = {"weight": None, **module._parameters}  # type: ignore[attr-defined]
    if "_weight_strides" in vars(module):
        if module._parameters.get("weight", True) is None:
            trains = module.fused_weight.requires_grad
            module._parameters["weight"] = nn.Parameter(unfolded(module).detach(), trains)
        del module.fused_scale, module._weight_strides
    for name in vars(module).pop("_fused_names", ()):
        delattr(module, name)
