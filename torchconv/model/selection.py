"""Which modules `exclude` and `overrides` name, and the options that each gets."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from torch import nn

from torchconv import config
from torchconv.config import Options


def select(
    model: nn.Module,
    exclude: str | Iterable[str] | None,
    overrides: Mapping[str, Options] | None,
    options: Options,
) -> dict[nn.Module, str]:
    """The encoded options of every module that is not excluded."""
    check_model(model)
    names: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        names.setdefault(module, []).append(name)

    selected = dict.fromkeys(names, config.encode(options))
    for pattern, values in (overrides or {}).items():
        special = config.encode(values)
        for module in _matching("overrides", pattern, names):
            selected[module] = config.merge(selected[module], special)
    for pattern in [exclude] if isinstance(exclude, str) else exclude or []:
        for module in _matching("exclude", pattern, names):
            selected.pop(module, None)
    return selected


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def _matching(argument: str, pattern: str, names: Mapping[nn.Module, list[str]]) -> list[nn.Module]:
    matching = [
        module
        for module, aliases in names.items()
        if any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for name in aliases)
    ]
    if not matching:
        raise ValueError(f"{argument} has the pattern {pattern!r}, which matches no layer's name")
    return matching
