"""Tells whether a call of a module does only what its class says, so that it can be left out."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any

import torch.nn.functional as F
from torch import nn

from torchconv import _torch, activations
from torchconv.problem import Activation


def unpatched(owner: Any, name: str) -> Any:
    """None for another's function, whatever names it has copied."""
    found = getattr(owner, name, None)
    if inspect.isfunction(found):
        is_pytorchs = found.__globals__.get("__name__", "").startswith("torch.nn.")
        return found if is_pytorchs and name.strip("_") in found.__code__.co_name else None
    return found if inspect.isbuiltin(found) and found.__name__ == name else None


_CALL = unpatched(nn.Module, "__call__"), unpatched(nn.Module, "_call_impl")
_IDENTITY = unpatched(nn.Identity, "forward")
# Each one's `forward`, and the function that it calls, by name and as it should be.
_ACTIVATIONS = {
    kind: (unpatched(kind, "forward"), name, unpatched(F, name))
    for kind, name in {
        nn.ReLU: "relu",
        nn.ReLU6: "hardtanh",
        nn.LeakyReLU: "leaky_relu",
        nn.GELU: "gelu",
        nn.SiLU: "silu",
        nn.Hardswish: "hardswish",
    }.items()
}


def only_method(module: Any, call: Any) -> Any:
    """The function of its class that is all that `call`, its bound `__call__`, runs. Or None.

    The caller has to rule out global hooks.
    """
    try:
        if (call.__func__, module._call_impl.__func__) == _CALL and not _torch.is_hooked(module):
            forward = module.forward
            return forward.__func__ if forward.__self__ is module else None
    except AttributeError:
        pass
    return None


def activation_of(owner: nn.Module, children: Iterable[str]) -> Activation | None:
    """The one that calling these in turn amounts to, provided that nothing could see the calls."""
    found = None
    for child in children:
        module: Any = getattr(owner, child) if child in owner._modules else None
        if type(module) is nn.Identity:
            forward = _IDENTITY
        elif found is None and type(module) in _ACTIVATIONS:
            forward, name, function = _ACTIVATIONS[type(module)]
            has_moved = name == "hardtanh" and (module.min_val, module.max_val) != (0, 6)
            is_unknown = name == "gelu" and module.approximate not in ("none", "tanh")
            if getattr(F, name) is not function or has_moved or is_unknown:
                return None
            found = activations.parse(module)
        else:
            return None
        if forward is None or only_method(module, module.__call__) is not forward:
            return None
    return found
