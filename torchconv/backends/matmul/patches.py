"""Copies between an image and the matrix that has one row for each position of the filter."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchconv import kernels
from torchconv.errors import Refusal
from torchconv.problem import ALIGNMENT, Geometry, Layout, Operand, packed_strides

Copy = Callable[[Tensor, Tensor], object]  # (image, patches)


def shape(geometry: Geometry) -> tuple[int, int]:
    return geometry.input[0] * math.prod(geometry.output[2:]), math.prod(geometry.weight[1:])


def pitch(device: torch.device, geometry: Geometry, dtype: torch.dtype) -> int:
    """How long a row of the matrix is. cuBLAS's fast kernels need aligned ones."""
    window = shape(geometry)[1]
    return (
        window + -window % (ALIGNMENT // dtype.itemsize) if _has_kernel(device, dtype) else window
    )


def of_weight(geometry: Geometry) -> Geometry:
    """The geometry in which the weight is the image, and each filter is its one patch."""
    weight, rank = geometry.weight, geometry.rank
    return Geometry(weight, weight, geometry.filter, (0,) * rank, (1,) * rank, 1)


def overlap(geometry: Geometry) -> bool:
    axes = zip(
        geometry.filter, geometry.dilation, geometry.stride, geometry.output[2:], strict=True
    )
    return any(positions > 1 and d * (k - 1) >= s for k, d, s, positions in axes)


def prepare(
    device: torch.device, geometry: Geometry, layout: Layout, matrix: Operand, scatter: bool
) -> Copy:
    """A row is ordered as a filter is in `layout`. Only patches that don't overlap may scatter."""
    copy = _copy(device, geometry, layout, matrix, scatter)
    covered = not any(geometry.padding) and math.prod(shape(geometry)) == math.prod(geometry.input)
    if covered or not scatter:
        return copy
    return lambda image, patches: copy(image.zero_(), patches)


def _has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    try:
        kernels.require(device)
    except Refusal:
        return False
    return dtype in kernels.DTYPES


def _copy(
    device: torch.device, geometry: Geometry, layout: Layout, matrix: Operand, scatter: bool
) -> Copy:
    if _has_kernel(device, matrix.dtype):
        from torchconv.kernels.copy import patches

        return patches.prepare(device, geometry, layout, matrix.dtype, scatter, matrix.shape[1])
    if any(geometry.padding):
        raise Refusal("only its Triton kernel gathers patches that take in padding")

    sample, channel, *steps = packed_strides(geometry.input, layout)
    positions = zip(geometry.output[2:], geometry.stride, steps, strict=True)
    taps = zip(geometry.filter, geometry.dilation, steps, strict=True)
    axes = [(geometry.input[0], sample), *((n, a * b) for n, a, b in (*positions, *taps))]
    axes.insert(len(axes) if layout == "nhwc" else -geometry.rank, (geometry.input[1], channel))
    sizes, strides = zip(*axes, strict=True)
    if scatter:
        return lambda image, patches: image.as_strided(sizes, strides).copy_(patches.view(sizes))
    return lambda image, patches: patches.view(sizes).copy_(image.as_strided(sizes, strides))
