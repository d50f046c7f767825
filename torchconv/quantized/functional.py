"""The function that users call."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from torchconv import activations, config
from torchconv.config import Options
from torchconv.frontend import arguments, eager
from torchconv.frontend.arguments import Sizes
from torchconv.problem import Inputs
from torchconv.quantized import checks, dispatch
from torchconv.tuning.memo import Memo

if TYPE_CHECKING:
    from typing_extensions import Unpack

_constants: Memo[Tensor] = Memo()


def conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    scale: Tensor | float = 1.0,
    out_dtype: torch.dtype = torch.float32,
    out_scale: Tensor | float | None = None,
    residual: Tensor | None = None,
    residual_scale: Tensor | float | None = None,
    activation: str | nn.Module | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """A 1D, 2D or 3D convolution of int8 or float8_e4m3fn tensors, for inference:

        activation(scale * conv(input, weight) + bias + residual_scale * residual) / out_scale

    A stored value times its scale is the real one, so `scale` is the input's scale times the
    weight's. Each scale is a number, or a float32 tensor with one value or one per output channel.

    The result and the residual are float32, float16, bfloat16 or of the input's dtype. An 8-bit
    result is rounded to nearest and saturates. It is channels-last if the input or the weight is.
    The other arguments are `torchconv.conv2d`'s.
    """
    if not (isinstance(input, Tensor) and isinstance(weight, Tensor)):
        arguments.check_types(input, weight, bias, residual)
    if not isinstance(scale, Tensor):
        scale = _as_tensor("scale", scale, input)
    if not (residual_scale is None or isinstance(residual_scale, Tensor)):
        residual_scale = _as_tensor("residual_scale", residual_scale, input)
    if not (out_scale is None or isinstance(out_scale, Tensor)):
        out_scale = _as_tensor("out_scale", out_scale, input)
    named: Any = activations.parse(activation) if isinstance(activation, nn.Module) else activation
    if type(stride) is list or type(padding) is list or type(dilation) is list:
        stride, padding, dilation = arguments.hashable((stride, padding, dilation))
    spelled = (stride, padding, dilation, groups, named, config.encode(options))
    inputs = Inputs(input, weight, None, bias, residual, scale, residual_scale, out_scale)
    return dispatch.convolve(inputs, out_dtype, spelled)


def _as_tensor(name: str, number: float, input: Tensor) -> Tensor:
    """Kernels read scales from memory. A number's tensor is kept, which saves a launch a call."""
    checks.check_number(name, number)
    watched = torch.compiler.is_dynamo_compiling() or not eager.is_plain(input)
    # A CUDA graph gets one of its own, as it may outlive any that is kept here.
    if watched or (input.is_cuda and torch.cuda.is_current_stream_capturing()):
        return input.new_ones(1, dtype=torch.float32) * number
    key = number, input.device
    kept = _constants.get(key)
    if kept is None:
        # A copy from the host has landed on return, so any stream may read it.
        kept = _constants.put(key, input.new_tensor([number], dtype=torch.float32))
    return kept
