"""Rounds real values to the dtype of a quantized convolution's result."""

from __future__ import annotations

import torch
from torch import Tensor

from torchconv.problem import EIGHT_BIT


def limits(dtype: torch.dtype) -> tuple[float, float]:
    """The least and the greatest finite value."""
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return info.min, info.max


def saturate(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds half to even. In 8 bits it stops at the type's limits, and int8 has 0 for NaN."""
    if dtype in EIGHT_BIT:
        values = values.clamp(*limits(dtype))
    if dtype == torch.int8:
        values = values.round_().nan_to_num_(0)
    return values.to(dtype)
