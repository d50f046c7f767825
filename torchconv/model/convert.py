"""Swaps a model's convolutions for torchconv's."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from torchconv import config
from torchconv import nn as layers
from torchconv.config import Options

if TYPE_CHECKING:
    from typing_extensions import Unpack

_Model = TypeVar("_Model", bound=nn.Module)

_REPLACEMENTS: dict[type, type] = {
    getattr(nn, name): getattr(layers, name)
    for kind in ("Conv", "ConvTranspose", "LazyConv", "LazyConvTranspose")
    for name in (f"{kind}1d", f"{kind}2d", f"{kind}3d")
}


def convert(
    model: _Model,
    exclude: str | Iterable[str] | None = None,
    overrides: Mapping[str, Options] | None = None,
    **options: Unpack[Options],
) -> _Model:
    """Makes `model`'s convolution layers torchconv's, in place, and returns it.

    Each layer keeps its identity, so its parameters, hooks and `state_dict` keys stay as they were.

    `exclude` names layers to leave alone, and `overrides` maps names to options that win over
    `options`; where several match, the last wins. A name is a shell pattern, such as "layer4.*",
    and takes in everything inside a module that it matches.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    names: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        names.setdefault(module, []).append(name)

    # Everything is checked before the first layer changes.
    common = config.encode(options)
    patterns = [exclude] if isinstance(exclude, str) else exclude or []
    excluded = {module for pattern in patterns for module in _select("exclude", pattern, names)}
    special = [
        (_select("overrides", pattern, names), config.encode(values))
        for pattern, values in (overrides or {}).items()
    ]

    for module in names.keys() - excluded:
        if replacement := _replacement(module):
            module.__class__ = replacement
        if isinstance(module, layers._Configured):
            matching = [text for selected, text in special if module in selected]
            for text in (common, *matching, module._own_options):
                module._options = config.merge(module._options, text)
    return model


def _replacement(module: nn.Module) -> type | None:
    replacement = _REPLACEMENTS.get(parametrize.type_before_parametrizations(module))
    if replacement is None or not parametrize.is_parametrized(module):
        return replacement
    # Its parametrised tensors are properties of a class made for it, which its copies share.
    return type(type(module).__name__, (replacement,), dict(vars(type(module))))


def _select(argument: str, pattern: str, names: Mapping[nn.Module, list[str]]) -> set[nn.Module]:
    selected = {
        module
        for module, aliases in names.items()
        if any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for name in aliases)
    }
    if not selected:
        raise ValueError(f"{argument} has the pattern {pattern!r}, which matches no layer's name")
    return selected
