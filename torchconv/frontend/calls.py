"""Reads a call of one of PyTorch's convolution functions as a call of ours."""

from __future__ import annotations

from typing import Any

import torch

from torchconv.frontend.dispatch import Spelled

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


def read(function: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any, Spelled]:
    """The input, the weight, the bias and the rest."""
    rank, transposed = CONVOLUTIONS[function]
    return (_transposed if transposed else _plain)(rank, *args, **kwargs)


def _plain(
    rank: int,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> tuple[Any, Any, Any, Spelled]:
    return input, weight, bias, (rank, stride, padding, dilation, groups, None)


def _transposed(
    rank: int,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> tuple[Any, Any, Any, Spelled]:
    return input, weight, bias, (rank, stride, padding, dilation, groups, output_padding)
