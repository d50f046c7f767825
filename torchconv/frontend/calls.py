"""Reads a call of one of PyTorch's convolution functions as a call of ours."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchconv.frontend.dispatch import Spelled, convolve

# The rank of each, and whether it is transposed. torch.nn.functional has the same objects.
CONVOLUTIONS: dict[Any, tuple[int, bool]] = {
    getattr(torch, f"conv{'_transpose' * transposed}{rank}d"): (rank, transposed)
    for rank in (1, 2, 3)
    for transposed in (False, True)
}
# An exported program calls ATen's operators, which take the same arguments.
CONVOLUTIONS |= {
    getattr(getattr(torch.ops.aten, function.__name__), overload): (rank, transposed)
    for function, (rank, transposed) in CONVOLUTIONS.items()
    for overload in (["input" if rank > 1 else "default"] if transposed else ["default", "padding"])
}
_PLAIN = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_TRANSPOSED = (*_PLAIN[:5], "output_padding", "groups", "dilation")
_DEFAULTS = {"bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}


def read(function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any, Spelled]:
    """The input, the weight, the bias and the rest."""
    rank, transposed = CONVOLUTIONS[function]
    positional = zip(_TRANSPOSED if transposed else _PLAIN, args, strict=False)
    given = {**_DEFAULTS, **dict(positional), **kwargs}
    input, weight, bias, stride, padding, dilation, groups = (given[name] for name in _PLAIN)
    extra = given.get("output_padding", 0) if transposed else None
    return input, weight, bias, (rank, stride, padding, dilation, groups, extra)


def general(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> Tensor:
    """Our convolution, with the arguments of `torch.convolution`."""
    extra = output_padding if transposed else None
    spelled = (weight.dim() - 2, stride, padding, dilation, groups, extra)
    return convolve(input, weight, bias, None, spelled, None, "")
