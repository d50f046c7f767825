"""Applies weight norm, spectral norm, pruning and parametrisations once, and can undo that.

They give the same weight in every call, and a layer with hooks cannot be traced.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm, SpectralNormLoadStateDictPreHook
from torch.nn.utils.weight_norm import WeightNorm

from torchconv.frontend import classes
from torchconv.model.fusion.references import REGISTRIES

_HOOKS = (WeightNorm, SpectralNorm, prune.BasePruningMethod)
_TABLES = ("_forward_pre_hooks", "_state_dict_hooks", "_load_state_dict_pre_hooks")


class Derivation(nn.Module):
    """What a layer gave up, under the names that it had there."""

    def __init__(self, names: list[str], taken: dict[str, dict[Any, Any]]) -> None:
        super().__init__()
        self.names = names  # of the parameters that the layer got for it
        self.hooks = {table: taken[table] for table in _TABLES}
        for registry in REGISTRIES:
            vars(self)[registry].update(taken[registry])


def ingredients(layer: Any) -> Iterator[Any]:
    """The tensors and modules that it derives a parameter from."""
    for hook in layer._forward_pre_hooks.values():
        if isinstance(hook, _HOOKS):
            prefix = f"{getattr(hook, 'name', None) or hook._tensor_name}_"  # type: ignore[union-attr]
            tensors = (*layer._parameters.items(), *layer._buffers.items())
            yield from (tensor for name, tensor in tensors if name.startswith(prefix))
    if parametrize.is_parametrized(layer):
        inner = layer.parametrizations
        yield from (*inner.modules(), *inner.parameters(), *inner.buffers())


def evaluate(layer: nn.Module) -> Derivation:
    before = {table: dict(vars(layer)[table]) for table in (*REGISTRIES, *_TABLES)}
    _evaluate_hooks(layer)
    _evaluate_parametrizations(layer)
    taken = {
        table: {key: value for key, value in entries.items() if key not in vars(layer)[table]}
        for table, entries in before.items()
    }
    names = [name for name in layer._parameters if name not in before["_parameters"]]
    for name in names:
        layer.get_parameter(name).requires_grad_(False)
    return Derivation(names, taken)


def _evaluate_hooks(layer: nn.Module) -> None:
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
    # `remove_spectral_norm` overlooks this one, which would go on asking for `weight_orig`.
    for key, wrapper in list(layer._load_state_dict_pre_hooks.items()):
        if isinstance(getattr(wrapper, "hook", None), SpectralNormLoadStateDictPreHook):
            del layer._load_state_dict_pre_hooks[key]


def _evaluate_parametrizations(layer: Any) -> None:
    """`remove_parametrizations` would edit a class that the copy shares with the original."""
    if parametrize.is_parametrized(layer):
        values = {name: getattr(layer, name).clone() for name in layer.parametrizations}
        layer.__class__ = classes.class_of(layer)
        del layer.parametrizations
        for name, value in values.items():
            layer.register_parameter(name, nn.Parameter(value))


def restore(layer: Any, derivation: Derivation) -> None:
    chains: Any = derivation._modules.get("parametrizations", {})
    for name, chain in chains.items():
        parametrize.register_parametrization(layer, name, nn.Identity(), unsafe=True)
        layer.parametrizations[name] = chain
        layer.parametrizations.training = layer.training
    for name in derivation.names:
        layer._parameters.pop(name, None)
    layer._parameters.update(derivation._parameters)
    layer._buffers.update(derivation._buffers)
    for table, hooks in derivation.hooks.items():
        for key, hook in reversed(hooks.items()):
            vars(layer)[table][key] = hook
            vars(layer)[table].move_to_end(key, last=False)
    with torch.no_grad():
        for hook in derivation.hooks["_forward_pre_hooks"].values():
            hook(layer, ())
