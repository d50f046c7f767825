"""Keeps other libraries' "same" padding as one step of a graph.

It branches on the input's size, which would leave the convolution after it untraced.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import fx, nn

from torchconv.model.fusion.steps import Padding

# By name, the package that each comes from. All pad their first argument with a constant.
_FUNCTIONS = {"pad_same": "timm.", "apply_tf_padding": "transformers."}


@contextmanager
def recorded(module: nn.Module) -> Iterator[None]:
    """Stands in for those that `module.forward` can name, as torch.fx does for its own leaves."""
    names = getattr(module.forward, "__globals__", {})
    found = {
        name: names[name]
        for name, package in _FUNCTIONS.items()
        if str(getattr(names.get(name), "__module__", "")).startswith(package)
    }
    names.update({name: partial(_record, function) for name, function in found.items()})
    try:
        yield
    finally:
        names.update(found)


def _record(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not args or not isinstance(args[0], fx.Proxy):
        return function(*args, **kwargs)
    # A graph cannot hold a layer as an operand.
    layers = args[1:2] if args[1:] and isinstance(args[1], nn.Module) else ()
    operands = (args[0], *args[1 + len(layers) :])
    return args[0].tracer.create_proxy("call_function", Padding(function, layers), operands, kwargs)
