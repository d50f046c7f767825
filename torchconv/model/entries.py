"""Ways into a model other than calling it, such as `vae.decode`."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

_DEEPEST = 3


def method_of(entry: Any) -> tuple[Any, str]:
    """The module that `entry` is a method of, and the method's name. Anything else is called."""
    owner = getattr(entry, "__self__", None)
    if isinstance(entry, nn.Module) or not isinstance(owner, nn.Module):
        return entry, "__call__"
    # A decorator may have left it another `__name__`.
    for name in dir(owner):
        found = inspect.getattr_static(owner, name, None)
        if found is entry or found is getattr(entry, "__func__", entry):
            return owner, name
    raise TypeError(f"{entry.__name__} is not among the methods of its {type(owner).__name__}")


def model_of(entry: Any, arguments: Iterable[Any]) -> nn.Module:
    """The module that a callable refers to or is given. Several are put in a new one."""
    if isinstance(entry, nn.Module):
        return entry
    given = ((type(value).__name__, value) for value in arguments if isinstance(value, nn.Module))
    names = {module: name for name, module in (*given, *_modules("", entry, _DEEPEST))}
    if not (names and callable(entry)):
        raise TypeError(
            "model must be a torch.nn.Module, one of its methods, or a function that refers to "
            f"one, not {type(entry).__name__}"
        )
    inner = {part for module in names for part in module.modules() if part is not module}
    roots = [module for module in names if module not in inner]
    if len(roots) == 1:
        return roots[0]
    group = nn.ModuleDict()
    for place, root in enumerate(roots):
        group._modules[names[root] if names[root] not in group else f"{names[root]}_{place}"] = root
    group.training = any(root.training for root in roots)
    return group


def _modules(name: str, value: Any, depth: int) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(value, nn.Module):
        yield name or type(value).__name__, value
    elif depth:
        for inner, part in _parts(value):
            yield from _modules(inner or name, part, depth - 1)


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """What a callable or an object refers to, with the names that it has for them."""
    if inspect.ismethod(value):
        yield "", value.__self__
    elif isinstance(value, functools.partial):
        yield from (("", part) for part in (value.func, *value.args))
        yield from value.keywords.items()
    elif inspect.isfunction(value):
        code, names = value.__code__, value.__globals__
        for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                yield name, cell.cell_contents
        yield from ((name, names[name]) for name in code.co_names if name in names)
        yield from (("", part) for part in value.__defaults__ or ())
    elif isinstance(value, (list, tuple)):
        yield from (("", part) for part in value)
    elif not (inspect.ismodule(value) or inspect.isclass(value)):
        yield from [*getattr(value, "__dict__", {}).items()]
