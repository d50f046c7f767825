"""Folds a nearest upsampling into the convolution after it, for `fuse` and for torch.compile.

Along an axis that is repeated f times, f neighbouring taps of k read the same element. Their sums
are the k + f - 1 taps of a transposed convolution with stride f, on the tensor as it was. For a 3x3
filter and a factor of 2, that is 4 products for each result in place of 9.

An infinite input reaches the same results as before, but may stay infinite where taps of opposite
signs made a NaN of it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchconv import config
from torchconv.frontend import arguments
from torchconv.frontend.dispatch import Spelled
from torchconv.frontend.gradients import layout_of
from torchconv.problem import Activation, Shape, sides
from torchconv.tuning import predictor

# PyTorch multiplies each index by a rounded reciprocal, which for some larger factors falls short.
_FACTORS = range(1, 9)
# These were chosen for the convolution as it was written.
_BINDING = ("algorithm", "accumulate", "tensor_cores", "workspace_limit")


def factors_of(args: Sequence[Any], kwargs: Any, rank: int) -> Shape | None:
    """How often a call of `F.interpolate` repeats each axis, if that is what it does."""
    given = dict(zip(("input", "size", "scale_factor", "mode"), args, strict=False)) | kwargs
    if given.get("mode", "nearest") not in ("nearest", "nearest-exact"):
        return None
    scale = given.get("scale_factor")
    scales = scale if isinstance(scale, (tuple, list)) else [scale] * rank
    if len(scales) != rank or not all(type(s) in (int, float) and s in _FACTORS for s in scales):
        return None
    return tuple(map(int, scales)) if max(scales) > 1 else None


def transposed(spelled: Spelled, weight: Tensor, factors: Shape, options: str) -> Spelled | None:
    """The call that takes the place of the upsampling and of `spelled`, if one may."""
    call, chosen = arguments.parse(*spelled, Activation(), ""), config.decode(options)
    if any(name in chosen for name in _BINDING) or chosen.get("precision") == "float16":
        return None
    if call.output_padding is not None or {*call.stride, *call.dilation} != {1}:
        return None
    before, after = arguments.ends(weight, call)
    padding = tuple(taps - 1 - p for taps, p in zip(weight.shape[2:], before, strict=True))
    saves = any(taps > 1 and f > 1 for taps, f in zip(weight.shape[2:], factors, strict=True))
    if before != after or min(padding) < 0 or not (saves and weight.is_floating_point()):
        return None
    return call.rank, factors, padding, 1, call.groups, 0


def pays(input: Sequence[int], weight: Tensor, factors: Shape, passes: int) -> bool:
    """Whether an input of this shape saves more than so many `passes` over the weight cost."""
    size = _computed_in(weight).itemsize
    if not weight.is_cuda:
        return size > 2  # PyTorch's transposed convolution may add up its taps in 16 bits there.
    outputs, inputs, *filter = weight.shape
    taps = math.prod(k + f - 1 for k, f in zip(filter, factors, strict=True))
    repeats = math.prod(factors)
    spared = (repeats * math.prod(filter) - taps) * outputs * inputs * math.prod(input) // input[1]
    saved = predictor.seconds_for(2 * repeats * math.prod(input) * size, spared * size)
    # Each reads and writes float32.
    return saved > passes * predictor.seconds_for(8 * outputs * inputs * taps, 0)


def operands(input: Tensor, weight: Tensor, factors: Shape, groups: int) -> tuple[Tensor, Tensor]:
    """Those of the transposed convolution. Its weight has the layout and dtype of this one."""
    dtype, channels_last = weight.dtype, layout_of(weight) == "nhwc"
    taps = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    # In the order of memory, which each step then keeps.
    taps, first = (taps.movedim(1, -1), 1) if channels_last else (taps, 2)
    wide = torch.promote_types(dtype, torch.float32)
    taps = taps.to(wide, memory_format=torch.contiguous_format, copy=True)
    axes, margins = range(first, first + len(factors)), [f - 1 for f in factors]
    taps = F.pad(taps.flip([*axes]), [0, 0] * channels_last + sides(margins, margins))
    for axis, factor in zip(axes, factors, strict=True):
        shifted = [taps.narrow(axis, at, taps.shape[axis] - factor + 1) for at in range(factor)]
        taps = sum(shifted[1:], shifted[0])
    if torch.float16 in (dtype, _computed_in(weight)):
        input, taps = _within_float16(input, taps, math.prod(factors))
    return input, (taps.movedim(-1, 1) if channels_last else taps).to(dtype)


def _within_float16(input: Tensor, taps: Tensor, terms: int) -> tuple[Tensor, Tensor]:
    """An input channel whose sums would overflow takes a power of two over from them."""
    peak = torch.linalg.vector_norm(taps.detach(), math.inf, [*range(1, taps.dim())], keepdim=True)
    overflows = peak > torch.finfo(torch.float16).max
    scale = torch.ones_like(peak, dtype=input.dtype).masked_fill(
        overflows, 2 ** (terms - 1).bit_length()
    )
    return input * scale.transpose(0, 1), taps / scale


def _computed_in(weight: Tensor) -> torch.dtype:
    kind = weight.device.type
    casts = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return (
        torch.get_autocast_dtype(kind) if casts and weight.dtype != torch.float64 else weight.dtype
    )
