"""The rule for whether a scale may be folded into a weight, for `fuse` and for torch.compile."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

# Trained networks have channels that their batch norm has all but switched off, so that the shift
# is their whole result. What such a channel loses must not show for inputs of this typical size.
_TYPICAL_INPUT = 128


class Fold(NamedTuple):
    weight: Tensor  # before it is scaled, with a row for each output channel
    scale: Tensor
    shift: Tensor


def may_fold(dtype: torch.dtype, fold: Fold | None, per_channel: bool = True) -> bool:
    """Whether the scaled weight, in `dtype`, neither overflows nor loses more than a rounding.

    `fold` is None if the values are not known. Only float16 is then refused: its normal numbers
    end at 6e-5, and those of the other types at 1e-38 or less.
    """
    info = torch.finfo(dtype)
    if fold is None:
        return info.tiny <= torch.finfo(torch.float32).tiny
    if fold.weight.is_meta:
        return True
    weight, scale, shift = (t.cpu() if t.is_mps else t for t in fold)
    if not shift.to(dtype).isfinite().all():
        return False
    if per_channel and weight.numel():
        # Most rows pass by their largest element, beside which all subnormal numbers are small.
        peak = torch.maximum(weight.amax(1), -weight.amin(1)).double() * scale.abs()
        doubtful = ~((peak >= info.tiny * weight.shape[1] ** 0.5) & (peak <= info.max))
        weight, scale, shift = weight[doubtful], scale[doubtful], shift[doubtful]
    exact = weight.double() * scale[:, None]
    rounded = exact.to(dtype)
    if not rounded.isfinite().all():
        return False
    lost, size = (rounded - exact).norm(dim=1), exact.norm(dim=1)
    if not per_channel:
        return bool(lost.norm() <= info.eps * size.norm())
    return bool((lost <= info.eps * (size + shift.double().abs() / _TYPICAL_INPUT)).all())


def rows(weight: Tensor, groups: int, transposed: bool) -> Tensor:
    """A convolution's weight as `Fold` has it."""
    if transposed:
        weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    return weight.flatten(1)
