"""Gathers the patches under a filter into the rows of a matrix, or scatters them back.

A block moves a tile of the matrix, in vectors as long as the runs that a patch has in the image.
Memory bandwidth bounds it.
"""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from torchconv.jit import launch
from torchconv.kernels.common.sizes import cdiv, next_power_of_2
from torchconv.problem import Geometry, Layout

_ELEMENTS = 4096  # per block


@triton.jit
def _move(
    image: tl.tensor,
    patches: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_depth: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    CHANNELS: tl.constexpr,
    FILTER: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    DILATION: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    SCATTER: tl.constexpr,
    PITCH: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    TAPS: tl.constexpr = FILTER[0] * FILTER[1] * FILTER[2]
    WINDOW: tl.constexpr = TAPS * CHANNELS
    TILES: tl.constexpr = (PITCH + COLUMNS - 1) // COLUMNS
    row = tl.program_id(0) // TILES * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) % TILES * COLUMNS + tl.arange(0, COLUMNS)
    in_matrix = (row < rows)[:, None] & (column < WINDOW)[None, :]

    line = row // out_width
    plane = line // out_height
    sample = plane // out_depth
    d = plane % out_depth * STRIDE[0] - PADDING[0]
    h = line % out_height * STRIDE[1] - PADDING[1]
    w = row % out_width * STRIDE[2] - PADDING[2]
    tap = column // CHANNELS if CHANNELS_LAST else column % TAPS
    tap_d = tap // (FILTER[1] * FILTER[2]) * DILATION[0]
    tap_h = tap // FILTER[2] % FILTER[1] * DILATION[1]
    tap_w = tap % FILTER[2] * DILATION[2]

    in_image = in_matrix
    if PADDING[0] > 0:
        in_image &= _within(d, tap_d, depth, VECTOR)
    if PADDING[1] > 0:
        in_image &= _within(h, tap_h, height, VECTOR)
    if PADDING[2] > 0:
        in_image &= _within(w, tap_w, width, VECTOR)
    corner = (d * height + h) * width + w
    step = (tap_d * height + tap_h) * width + tap_w
    volume = depth * height * width
    if CHANNELS_LAST:
        corner = (sample * volume + corner) * CHANNELS
        step = step * CHANNELS + column % CHANNELS
    else:
        corner += sample * CHANNELS * volume
        step += column // TAPS * volume
    index = corner[:, None] + step[None, :]
    index = tl.max_contiguous(tl.multiple_of(index, (1, VECTOR)), (1, VECTOR))

    patches += row[:, None] * PITCH + column[None, :]
    if SCATTER:
        tl.store(image + index, tl.load(patches, in_matrix), in_image)
    else:
        in_rows = (row < rows)[:, None] & (column < PITCH)[None, :]
        tl.store(patches, tl.load(image + index, in_image, 0.0), in_rows)


@triton.jit
def _within(start: tl.tensor, tap: tl.tensor, size: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    position = start[:, None] + tap[None, :]
    return tl.max_constancy((position >= 0) & (position < size), (1, VECTOR))


def prepare(
    device: torch.device,
    geometry: Geometry,
    layout: Layout,
    dtype: torch.dtype,
    scatter: bool,
    pitch: int,
) -> Callable[..., None]:
    """A function of (image, patches). Scattering leaves alone what no patch covers.

    Zeros fill a row of the matrix up to `pitch` elements.
    """
    geometry = geometry.lifted(3)
    batch, channels, *sizes = geometry.input
    rows = batch * math.prod(geometry.output[2:])
    run = channels if layout == "nhwc" else 1
    if geometry.padding[2] == 0 and geometry.dilation[2] == 1:
        run *= math.gcd(geometry.filter[2], geometry.stride[2], sizes[2])
    columns = min(next_power_of_2(pitch), 64)
    names = ("depth", "height", "width", "out_depth", "out_height", "out_width")
    return launch.prepare(
        _move,
        device,
        [cdiv(rows, _ELEMENTS // columns) * cdiv(pitch, columns)],
        {"image": dtype, "patches": dtype},
        {"rows": rows, **dict(zip(names, (*sizes, *geometry.output[2:]), strict=True))},
        {
            "CHANNELS": channels,
            "FILTER": geometry.filter,
            "STRIDE": geometry.stride,
            "PADDING": geometry.padding,
            "DILATION": geometry.dilation,
            "CHANNELS_LAST": layout == "nhwc",
            "SCATTER": scatter,
            "PITCH": pitch,
            "VECTOR": launch.divisor(run, most=8),
            "ROWS": _ELEMENTS // columns,
            "COLUMNS": columns,
        },
        warps=8,
    )
