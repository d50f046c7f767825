"""Makes a copy of a model for inference."""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from torchconv import config
from torchconv.config import Options
from torchconv.model import classes, selection
from torchconv.model.convert import Model, convert_layer
from torchconv.model.fusion import epilogues, layouts, region, tracing
from torchconv.model.fusion.folding import Folder
from torchconv.model.fusion.hazards import Untraceable
from torchconv.model.revert import unfuse

if TYPE_CHECKING:
    from typing_extensions import Unpack

_log = logging.getLogger("torchconv")


def fuse(
    model: Model,
    exclude: str | Iterable[str] | None = None,
    overrides: Mapping[str, Options] | None = None,
    **options: Unpack[Options],
) -> Model:
    """Returns a copy of `model` for inference, in eval mode. The arguments are `convert`'s.

    Batch norm is folded into the weights, bias, residual and activation run in the convolution,
    and activations stay channels-last from layer to layer. Print the copy to see what was fused.
    """
    return fuse_with(None, model, exclude, overrides, options)


def fuse_with(
    finish: Any,
    model: Model,
    exclude: str | Iterable[str] | None,
    overrides: Mapping[str, Options] | None,
    options: Options,
) -> Model:
    """`finish(copy, scope, found)` takes over the graphs, lone layers' too, and installs them."""
    selection.check_model(model)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("the model has lazy layers without weights yet: run it once, then fuse it")
    with torch.inference_mode(False), torch.no_grad():
        fused = _copy(model)
        selected = selection.select(fused, exclude, overrides, options)
        promised = {m: config.decode(_options(m)).get("layout") for m in selected}
        for module, text in selected.items():
            if isinstance(module, nn.modules.conv._ConvNd) and not module.training:
                _evaluate_weight_hooks(module)
                _evaluate_parametrizations(module)
            convert_layer(module, text)
        _install_regions(fused, tracing.Scope(fused, selected, promised), finish)
    return fused.requires_grad_(False)


def _options(module: nn.Module) -> str:
    return getattr(module, "_options", "") if isinstance(module, tracing.Layer) else ""


def _copy(model: Model) -> Model:
    memo: dict[int, Any] = {}
    for module in model.modules():
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
            # A copy of a hook would report to a copy of whatever the user is watching.
            if not isinstance(getattr(hook, "__self__", hook), nn.Module):
                memo[id(hook)] = hook
        for value in _held(module):
            # Such as the weight that `nn.utils.weight_norm` leaves behind, which deepcopy refuses.
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    duplicate = copy.deepcopy(model, memo)
    unfuse(duplicate)
    # In a model that is in eval mode, a module in training mode was put there on purpose.
    return duplicate.eval() if duplicate.training else duplicate


def _held(module: nn.Module) -> Iterator[Any]:
    """Its attributes, and the members of those that are containers."""
    for value in vars(module).values():
        if isinstance(value, dict):
            yield from value.values()
        else:
            yield from value if isinstance(value, (list, tuple)) else [value]


def _evaluate_weight_hooks(layer: nn.Module) -> None:
    """They give the same weight in every call, and a layer with hooks cannot be traced."""
    for hook in list(layer._forward_pre_hooks.values()):
        if isinstance(hook, WeightNorm):
            nn.utils.remove_weight_norm(layer, hook.name)
        elif isinstance(hook, SpectralNorm):
            nn.utils.remove_spectral_norm(layer, hook.name)
        elif isinstance(hook, prune.BasePruningMethod):
            name = hook._tensor_name
            # `remove` writes into the parameter, which another layer may share.
            setattr(layer, f"{name}_orig", nn.Parameter(getattr(layer, f"{name}_orig").clone()))
            prune.remove(layer, name)


def _evaluate_parametrizations(layer: Any) -> None:
    """`remove_parametrizations` would edit a class that the copy shares with the original."""
    if parametrize.is_parametrized(layer):
        values = {name: getattr(layer, name).clone() for name in layer.parametrizations}
        layer.__class__ = classes.class_of(layer)
        del layer.parametrizations
        for name, value in values.items():
            layer.register_parameter(name, nn.Parameter(value))


def _install_regions(model: nn.Module, scope: tracing.Scope, finish: Any) -> None:
    """Outer modules go first, as they see the most. Inner ones serve calls that bypass them."""
    folder, found, inlined = Folder(model), [], set()
    for name, module in model.named_modules():
        if module not in scope.options or (isinstance(module, tracing.Layer) and not finish):
            continue
        if isinstance(module, (nn.ModuleList, nn.ModuleDict, torch.jit.ScriptModule)):
            continue
        if not any(parameter.dim() > 2 for parameter in module.parameters()):
            continue
        try:
            trace = tracing.trace(module, scope)
        except Untraceable as reason:
            _log.info("fuse cannot trace %s: %s", name or "the model", reason)
            continue
        outermost = module not in inlined
        if trace.convolutions and folder.fold(trace, may_add_weights=outermost):
            epilogues.absorb(trace)
            layouts.restore_where_seen(trace.graph)
            found.append((module, trace, outermost))
            inlined |= set(trace.modules)
    if finish:
        finish(model, scope, found)
        return
    folder.release_originals()
    region.install(found)
