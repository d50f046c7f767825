"""Gives a model PyTorch's layers back."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from torchconv import nn as layers
from torchconv.frontend import arguments, classes, rerouting
from torchconv.model import norms, selection
from torchconv.model.convert import REPLACEMENTS, SETTINGS, Model
from torchconv.model.fusion import holders, rebuilding, region
from torchconv.model.quantization import weights
from torchconv.problem import Activation

_ORIGINALS = {ours: theirs for theirs, ours in REPLACEMENTS.items()}
_MODULES = {"relu": nn.ReLU, "relu6": nn.ReLU6, "silu": nn.SiLU, "hardswish": nn.Hardswish}


def revert(model: Model) -> Model:
    """Undoes `convert`, `fuse` or `quantized.convert` in place, and returns the model.

    A layer's own activation becomes its child `activation`, which a forward hook applies, so that
    parameters keep their names.
    """
    selection.check_model(model)
    unfuse(model)
    for module in list(model.modules()):
        if isinstance(module, layers._Configured):
            _revert_layer(module)
    return model


def unfuse(model: nn.Module) -> None:
    """Leaves only its convolutions converted."""
    for module in list(model.modules()):
        rebuilding.undo(module)
        region.remove(module)
        holders.undo(module)
        weights.undo(module)
        norms.revert_layer(module)


def _revert_layer(layer: Any) -> None:
    classes.remove(layer, rerouting.Patched)
    own, activation = classes.class_of(layer), Activation(*layer._activation)
    original = _ORIGINALS.get(own) or classes.unmixed(own)
    if original is None or issubclass(original, layers._Configured):
        classes.set_class(layer, classes.mix(original or own, rerouting.Reverted))
        return
    classes.set_class(layer, original)
    for name in SETTINGS:
        vars(layer).pop(name, None)
    if arguments.has_pairs(layer.padding) and layer.padding_mode == "zeros":
        layer.padding_mode = "constant"  # PyTorch's layer hands any other mode to `F.pad`.
    if activation.name != "none":
        layer.activation = _module(activation).train(layer.training)
        layer.register_forward_hook(activate, prepend=True)


def _module(activation: Activation) -> nn.Module:
    if activation.name == "leaky_relu":
        return nn.LeakyReLU(activation.slope)
    if activation.name in ("gelu", "gelu_tanh"):
        return nn.GELU("tanh" if activation.name == "gelu_tanh" else "none")
    return _MODULES[activation.name]()


def activate(layer: Any, input: tuple[Tensor], output: Tensor) -> Tensor:
    return layer.activation(output)
