"""The activations that an epilogue can hold: their names, their values and their gradients."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchconv.problem import Activation

NAMES = ("relu", "relu6", "leaky_relu", "gelu", "silu", "hardswish")
_ALIASES = {"leakyrelu": "leaky_relu", "swish": "silu", "hard_swish": "hardswish"}


def parse(activation: str | nn.Module | Activation | None) -> Activation:
    if activation is None:
        return Activation()
    if isinstance(activation, Activation):
        return activation
    if isinstance(activation, str):
        name = _ALIASES.get(activation.lower(), activation.lower())
        if name in NAMES:
            return Activation(name, 0.01 if name == "leaky_relu" else 0.0)
    # Exact types, as a subclass may compute something else.
    elif type(activation) is nn.LeakyReLU:
        return Activation("leaky_relu", float(activation.negative_slope))
    elif type(activation) is nn.GELU:
        return Activation("gelu_tanh" if activation.approximate == "tanh" else "gelu")
    elif type(activation) in (nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish):
        return Activation(type(activation).__name__.lower())
    elif type(activation) is nn.Identity:
        return Activation()
    raise ValueError(
        f"activation={activation!r} is not one of {', '.join(NAMES)}, or the matching module"
    )


def apply(activation: Activation, x: Tensor, inplace: bool = False) -> Tensor:
    name, slope = activation
    if name == "none":
        return x
    if name == "leaky_relu":
        return F.leaky_relu(x, slope, inplace)
    if name in ("gelu", "gelu_tanh"):
        gelu = torch.ops.aten.gelu_ if inplace else F.gelu
        return gelu(x, approximate="tanh" if name == "gelu_tanh" else "none")
    return getattr(F, name)(x, inplace)


def needs_its_input(activation: Activation) -> bool:
    """Whether the gradient needs the value before the activation, which fusing discards."""
    return activation.name not in ("none", "relu", "relu6", "leaky_relu") or activation.slope < 0


def gradient(activation: Activation, grad: Tensor, x: Tensor) -> Tensor:
    """`grad` times the activation's derivative at `x`. It can be differentiated in turn."""
    name, operators = activation.name, torch.ops.aten
    if name == "silu" and torch.is_grad_enabled():
        gate = x.sigmoid()
        return grad * gate * (1 + x * (1 - gate))
    if name == "leaky_relu":
        return operators.leaky_relu_backward(grad, x, activation.slope, False)
    if name in ("gelu", "gelu_tanh"):
        return operators.gelu_backward(grad, x, approximate="none" if name == "gelu" else "tanh")
    if name in ("silu", "hardswish"):
        return getattr(operators, f"{name}_backward")(grad, x)
    return grad if name == "none" else chain(activation, grad, x)


def chain(activation: Activation, grad: Tensor, result: Tensor) -> Tensor:
    """`grad` times the activation's derivative, read off its result."""
    if activation.name == "relu":
        return torch.ops.aten.threshold_backward(grad, result, 0)
    if activation.name == "relu6":
        return torch.ops.aten.hardtanh_backward(grad, result, 0, 6)
    return torch.ops.aten.leaky_relu_backward(grad, result, activation.slope, True)
