"""Gives norm and upsampling layers our passes, and takes them back."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from torch import nn

from torchconv import config
from torchconv.frontend import classes, norm_layers

# Each of ours, and the method of PyTorch's that it overrides.
_OURS: dict[Any, str] = {
    norm_layers.BatchNorm: "forward",
    norm_layers.InstanceNorm: "_apply_instance_norm",
    norm_layers.GroupNorm: "forward",
    norm_layers.Upsample: "forward",
}
_NAMES = ("_options", "_ours", "_pytorchs")


def convert_layer(module: Any, options: str) -> None:
    if not isinstance(module, tuple(_OURS)):
        ours = next((ours for ours in _OURS if isinstance(module, ours.__base__)), None)
        if ours is None or not _is_convertible(module, ours):
            return
        classes.set_class(module, _mixed(classes.class_of(module), ours))
    module._options = config.merge(module._options, options)


def revert_layer(module: nn.Module) -> None:
    if isinstance(module, tuple(_OURS)):
        classes.remove(module, *_OURS, norm_layers.Rerouting, norm_layers.Lazy)
        vars(module).pop("_options", None)


def _is_convertible(module: nn.Module, ours: Any) -> bool:
    """Not so if we would hide a patch to PyTorch's class, or a name of the layer's own."""
    method = getattr(ours.__base__, _OURS[ours])
    home = sys.modules[ours.__base__.__module__]
    is_stock = method is ours._pytorchs.__wrapped__ and method.__globals__ is vars(home)
    has_names = any(hasattr(module, name) for name in _NAMES)
    return is_stock and not has_names and not isinstance(module, nn.SyncBatchNorm)


def _mixed(own: Any, ours: Any) -> Any:
    if own is ours.__base__:
        return classes.mix(own, ours)
    if issubclass(own, nn.modules.lazy.LazyModuleMixin) and own.cls_to_become:
        return classes.mix(own, norm_layers.Lazy, ours)
    methods = (vars(cls).get("forward") for cls in own.__mro__ if cls not in ours.__mro__)
    codes = (getattr(inspect.unwrap(method), "__code__", None) for method in methods if method)
    names = [name for code in codes if code for name in code.co_names]
    # A wrong guess costs speed and nothing else.
    calls_it = any(name.endswith(norm_layers.NAMES) for name in names)
    return classes.mix(own, norm_layers.Rerouting if calls_it else None, ours)
