"""The functions that users call.

Each takes the arguments of its namesake in torch.nn.functional and gives the same result. Besides:

- `padding` may have a `(before, after)` pair in place of any axis's number, unless transposed.
- `padding_mode` is "zeros" or, unless transposed, "reflect", "replicate" or "circular".
- `residual` is added to the result, and must have its shape.
- `activation` is applied last: "relu", "relu6", "leaky_relu", "gelu", "silu", "hardswish", or the
  matching module, such as `nn.LeakyReLU(0.1)`.
- Any other keyword is one of `torchconv.config.Options`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling as is_traced

from torchconv.config import Options
from torchconv.frontend import padding_modes
from torchconv.frontend.arguments import Padding, Sizes
from torchconv.frontend.dispatch import Spelled, routes
from torchconv.frontend.scripting import scriptable

if TYPE_CHECKING:
    from typing_extensions import Unpack


@scriptable
def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    residual: Tensor | None = None,
    activation: str | nn.Module | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """`activation(F.conv1d(...) + residual)`, computed as `options` say."""
    spelled: Spelled = (1, stride, padding, dilation, groups, None)
    if padding_mode != "zeros":
        input, spelled = padding_modes.apply(padding_mode, input, weight, spelled, options)
    return routes[is_traced()](input, weight, bias, residual, spelled, activation, options)


@scriptable
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    residual: Tensor | None = None,
    activation: str | nn.Module | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """`activation(F.conv2d(...) + residual)`, computed as `options` say."""
    spelled: Spelled = (2, stride, padding, dilation, groups, None)
    if padding_mode != "zeros":
        input, spelled = padding_modes.apply(padding_mode, input, weight, spelled, options)
    return routes[is_traced()](input, weight, bias, residual, spelled, activation, options)


@scriptable
def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    residual: Tensor | None = None,
    activation: str | nn.Module | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """`activation(F.conv3d(...) + residual)`, computed as `options` say."""
    spelled: Spelled = (3, stride, padding, dilation, groups, None)
    if padding_mode != "zeros":
        input, spelled = padding_modes.apply(padding_mode, input, weight, spelled, options)
    return routes[is_traced()](input, weight, bias, residual, spelled, activation, options)


@scriptable
def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    padding_mode: str = "zeros",
    residual: Tensor | None = None,
    activation: str | nn.Module | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """`activation(F.conv_transpose1d(...) + residual)`, computed as `options` say."""
    spelled: Spelled = (1, stride, padding, dilation, groups, output_padding or 0)
    if padding_mode != "zeros":
        input, spelled = padding_modes.apply(padding_mode, input, weight, spelled, options)
    return routes[is_traced()](input, weight, bias, residual, spelled, activation, options)


@scriptable
def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    padding_mode: str = "zeros",
    residual: Tensor | None = None,
    activation: str | nn.Module | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """`activation(F.conv_transpose2d(...) + residual)`, computed as `options` say."""
    spelled: Spelled = (2, stride, padding, dilation, groups, output_padding or 0)
    if padding_mode != "zeros":
        input, spelled = padding_modes.apply(padding_mode, input, weight, spelled, options)
    return routes[is_traced()](input, weight, bias, residual, spelled, activation, options)


@scriptable
def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
    *,
    padding_mode: str = "zeros",
    residual: Tensor | None = None,
    activation: str | nn.Module | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """`activation(F.conv_transpose3d(...) + residual)`, computed as `options` say."""
    spelled: Spelled = (3, stride, padding, dilation, groups, output_padding or 0)
    if padding_mode != "zeros":
        input, spelled = padding_modes.apply(padding_mode, input, weight, spelled, options)
    return routes[is_traced()](input, weight, bias, residual, spelled, activation, options)
