"""The checks that name what is wrong with a quantized convolution's arguments."""

from __future__ import annotations

import math
import numbers
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torchconv.errors import UnsupportedError
from torchconv.frontend import arguments
from torchconv.frontend.arguments import Arguments
from torchconv.jit import target
from torchconv.problem import EIGHT_BIT, Inputs, Shape

_WIDE = (torch.float32, torch.float16, torch.bfloat16)
SCALES = ("scale", "residual_scale", "out_scale")
_FLOAT32 = torch.finfo(torch.float32)
_LEAST_SCALE, _MOST_SCALE = _FLOAT32.tiny, _FLOAT32.max


def check(inputs: Inputs, out_dtype: torch.dtype, call: Arguments) -> Shape:
    """Checks all but the tensors' values, and returns the shape of the result."""
    refuse_gradients(inputs)
    check_kinds(inputs, out_dtype)
    weight = inputs.weight
    shape = arguments.check_shapes(inputs.source, weight, inputs.bias, inputs.residual, call)
    if weight.shape[1] == 0:
        raise RuntimeError(f"weight has shape {tuple(weight.shape)}, with no input channels")
    check_scale_shapes(inputs, weight.shape[0])
    return shape


def refuse_gradients(inputs: Inputs) -> None:
    for name, tensor in _named(inputs):
        if tensor.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                f"{name} requires a gradient, but a quantized convolution is for inference only. "
                f"Call it under torch.no_grad(), or detach {name}."
            )
        if forward_ad.unpack_dual(tensor).tangent is not None:
            raise RuntimeError(
                f"{name} has a tangent, but a quantized convolution is for inference only"
            )


def check_kinds(inputs: Inputs, out_dtype: torch.dtype) -> None:
    input = inputs.source
    allowed = {
        "input": EIGHT_BIT,
        "weight": (input.dtype,),
        "bias": _WIDE,
        "residual": (*_WIDE, input.dtype),
    }
    for name, tensor in _named(inputs):
        arguments.check_placement(name, tensor, input)
        dtypes = allowed.get(name, (torch.float32,))
        if tensor.dtype not in dtypes:
            raise RuntimeError(f"{name} has dtype {tensor.dtype}, but must have {_any_of(dtypes)}")
    if out_dtype not in allowed["residual"]:
        raise ValueError(
            f"out_dtype={out_dtype} is not valid for an input of {input.dtype}. "
            f"Use {_any_of(allowed['residual'])}."
        )
    if inputs.residual is None and inputs.residual_scale is not None:
        raise ValueError("residual_scale is given, but there is no residual")


def check_scale_shapes(inputs: Inputs, channels: int) -> None:
    for name in SCALES:
        scale = getattr(inputs, name)
        if scale is not None and scale.numel() != 1 and tuple(scale.shape) != (channels,):
            raise RuntimeError(
                f"{name} has shape {tuple(scale.shape)}, but must hold one value, or have shape "
                f"({channels},) for one per output channel"
            )


def check_number(name: str, scale: object) -> None:
    if isinstance(scale, bool) or not isinstance(scale, (float, numbers.Real, torch.SymFloat)):
        raise TypeError(f"{name} must be a number or a Tensor, not {type(scale).__name__}")
    if not _LEAST_SCALE <= scale <= _MOST_SCALE:  # type: ignore[operator]
        raise ValueError(f"{name}={scale!r} must be positive and finite in float32")


def check_scale_values(inputs: Inputs) -> None:
    """Waits for the device. Zero is the scale of a channel of zeros, but nothing divides by it."""
    for name in SCALES:
        scale, divides = getattr(inputs, name), name == "out_scale"
        for value in () if scale is None else (bound.item() for bound in scale.aminmax()):
            if not (_LEAST_SCALE if divides else 0) <= value < math.inf:
                sign = "positive" if divides else "not negative"
                raise ValueError(f"{name} holds {value}, but must be finite and {sign}")


def require_hardware(dtype: torch.dtype, device: torch.device) -> None:
    """For an NVIDIA GPU."""
    gpu = target.of(device)
    if dtype == torch.float8_e4m3fn and not gpu.has_float8:
        raise UnsupportedError(
            f"float8 needs a GPU of compute capability 8.9 or later, and "
            f"{torch.cuda.get_device_name(device)} has {gpu.capability / 10}. Use int8."
        )


def in_schema_order(inputs: Inputs) -> tuple[Any, ...]:
    """As the operators take them."""
    coefficients = inputs.scale, inputs.bias, inputs.residual_scale, inputs.out_scale
    return inputs.source, inputs.weight, *coefficients, inputs.residual


def _named(inputs: Inputs) -> list[tuple[str, Tensor]]:
    names = ("input", "weight", "scale", "bias", "residual_scale", "out_scale", "residual")
    pairs = zip(names, in_schema_order(inputs), strict=True)
    return [(name, tensor) for name, tensor in pairs if tensor is not None]


def _any_of(dtypes: tuple[torch.dtype, ...]) -> str:
    *others, last = map(str, dtypes)
    return f"{', '.join(others)} or {last}" if others else last
