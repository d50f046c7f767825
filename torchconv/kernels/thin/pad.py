"""Copies the thin tensor to channels-last, with its borders and a power of two of channels.

A window can then be gathered with one unmasked vector load for each tap. A thread copies whole
positions. Memory bandwidth bounds it.
"""

import math
from collections.abc import Callable

import triton
import triton.language as tl

from torchconv.errors import Refusal
from torchconv.jit import launch
from torchconv.kernels.common.arithmetic import divide, reciprocal
from torchconv.kernels.common.sizes import cdiv, next_power_of_2
from torchconv.kernels.thin.layer import Layer
from torchconv.problem import Operand

_BLOCK = 512


@triton.jit
def _channels(
    pointer: tl.tensor,
    stride: tl.tensor,
    inside: tl.tensor,
    LEFT: tl.constexpr,
    COUNT: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """COUNT channels, STEP apart, along a new last axis. Only the first LEFT exist."""
    if COUNT > 1:
        even = _channels(pointer, stride, inside, LEFT, COUNT // 2, STEP * 2)
        odd = _channels(pointer + STEP * stride, stride, inside, LEFT - STEP, COUNT // 2, STEP * 2)
        values = tl.join(even, odd).reshape(pointer.shape[0], COUNT)
    elif LEFT > 0:
        values = tl.load(pointer, inside, 0.0)[:, None]
    else:
        values = tl.zeros((pointer.shape[0], 1), pointer.dtype.element_ty)
    return values


@triton.jit
def _pad(
    thin: tl.tensor,
    padded: tl.tensor,
    total: tl.tensor,
    size: tl.tuple,
    strides: tl.tuple,
    padding: tl.tuple,
    planes: tl.tuple,
    rows: tl.tuple,
    columns: tl.tuple,
    CHANNELS: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    rest, x = divide(position, columns)
    rest, y = divide(rest, rows)
    n, z = divide(rest, planes)
    z, y, x = z - padding[0], y - padding[1], x - padding[2]
    inside = (z >= 0) & (z < size[0]) & (y >= 0) & (y < size[1]) & (x >= 0) & (x < size[2])
    source = thin + (n * strides[0] + z * strides[2] + y * strides[3] + x * strides[4])
    values = _channels(source, strides[1], inside & (position < total), CHANNELS, PADDED, 1)
    # Without the hint a thread would store two positions, which it has not loaded.
    target = padded + (position[:, None] * PADDED + tl.arange(0, PADDED))
    tl.store(tl.max_contiguous(target, (1, PADDED)), values, position[:, None] < total)


def padded(layer: Layer) -> Operand:
    """What the copy looks like. It covers just what the windows reach."""
    filter = layer.filter
    axes = zip(layer.wide_size, filter.stride, filter.extent, strict=True)
    size = ((n - 1) * stride + extent for n, stride, extent in axes)
    shape = (layer.batch, next_power_of_2(filter.thin), *size)
    return Operand.packed(shape, "nhwc", layer.dtype)


def prepare(layer: Layer) -> Callable[..., None]:
    """A function of (thin, padded)."""
    target = padded(layer)
    if target.numel > 2**31 - 2**27:
        raise Refusal("its indexes have 32 bits")
    _, channels, planes, rows, columns = target.shape
    total = layer.batch * math.prod(target.shape[2:])
    return launch.prepare(
        _pad,
        layer.device,
        [cdiv(total, _BLOCK)],
        {"thin": layer.dtype, "padded": layer.dtype},
        {
            "total": total,
            "size": layer.thin_size,
            "strides": layer.thin_strides,
            "padding": layer.padding,
            "planes": reciprocal(planes),
            "rows": reciprocal(rows),
            "columns": reciprocal(columns),
        },
        {"CHANNELS": layer.filter.thin, "PADDED": channels, "BLOCK": _BLOCK},
    )
