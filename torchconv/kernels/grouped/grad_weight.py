"""The weight gradient of any channels-last convolution, bundle by bundle.

A block multiplies a tile of the flattened filter window by a tile of output channels, along its
share of the positions, and keeps the products that lie within a group. Folding makes neighbouring
taps into further output channels, with the output gradient shifted for each, so that a 3x3 filter
reads six tiles where it would read ten. A block whose tile lies within one tap skips the positions
at which that tap sees padding. Traffic from L2 bounds it.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from torchconv.jit import target
from torchconv.kernels.common import reduce, routines
from torchconv.kernels.common.arithmetic import within
from torchconv.kernels.common.pipeline import Loop
from torchconv.kernels.common.products import Form, operand, product, rounded
from torchconv.kernels.common.sizes import cdiv
from torchconv.kernels.grouped.sweep import Sweep
from torchconv.kernels.grouped.tiles import widths
from torchconv.problem import Problem, Routine

_PIXELS = 64  # in one step


@triton.jit
def _gradient_tile(
    grad_output: tl.tensor,
    line: tl.tensor,
    w: tl.tensor,
    in_image: tl.tensor,
    out_width: tl.tensor,
    column: tl.tensor,
    BUNDLES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DILATION: tl.constexpr,
) -> tl.tensor:
    """Columns past the last are further shifts, which are read and then dropped."""
    w = w - (column // OUTPUTS * DILATION[2])[None, :]
    index = (line * out_width + w) * (BUNDLES * OUTPUTS) + (column % OUTPUTS)[None, :]
    return tl.load(grad_output + index, in_image & within(w, out_width), 0.0)


@triton.jit
def _in_bounds(
    tap: tl.tensor, size: tl.tensor, out_size: tl.tensor, STRIDE: tl.constexpr
) -> tl.tuple:
    """The first position at which a tap lies within the input, and how many do: at least one."""
    first = tl.cdiv(tl.maximum(-tap, 0), STRIDE)
    return first, tl.maximum(tl.minimum(tl.cdiv(size - tap, STRIDE), out_size) - first, 1)


@triton.jit
def _write(
    total: tl.tensor,
    target: tl.tensor,
    k: tl.tensor,
    column: tl.tensor,
    BUNDLE: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    FILTER: tl.constexpr,
    FOLD: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
) -> None:
    SPAN: tl.constexpr = (FILTER[2] + FOLD - 1) // FOLD
    TAPS: tl.constexpr = FILTER[0] * FILTER[1] * FILTER[2]
    GROUP: tl.constexpr = INPUTS // BUNDLE
    k, column = k[:, None], column[None, :]
    line, input, output = k // INPUTS // SPAN, k % INPUTS, column % OUTPUTS
    tap_w = k // INPUTS % SPAN * FOLD + column // OUTPUTS
    mask = (line < FILTER[0] * FILTER[1]) & (tap_w < FILTER[2]) & (column < FOLD * OUTPUTS)
    if BUNDLE > 1:
        mask &= input // GROUP == output // (OUTPUTS // BUNDLE)
    tap = line * FILTER[2] + tap_w
    index = tap * GROUP + k % GROUP if CHANNELS_LAST else k % GROUP * TAPS + tap
    tl.store(target + output * (TAPS * GROUP) + index, total, mask)


@triton.jit
def _correlate(
    grad_output: tl.tensor,
    input: tl.tensor,
    target: tl.tensor,
    batch: tl.tensor,
    depth: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_depth: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    BUNDLES: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    FILTER: tl.constexpr,
    PADDING: tl.constexpr,
    DILATION: tl.constexpr,
    STRIDE: tl.constexpr,
    BUNDLE: tl.constexpr,
    FOLD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TAIL: tl.constexpr,
    DEEP: tl.constexpr,
    HIGH: tl.constexpr,
    WIDE: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    SPAN: tl.constexpr = (FILTER[2] + FOLD - 1) // FOLD
    WINDOW: tl.constexpr = FILTER[0] * FILTER[1] * SPAN * INPUTS
    ROW_TILES: tl.constexpr = (WINDOW + ROWS - 1) // ROWS
    TILES: tl.constexpr = (FOLD * OUTPUTS + COLUMNS + TAIL - 1) // (COLUMNS + TAIL)
    block = tl.program_id(0)
    column = block % TILES * (COLUMNS + TAIL) + tl.arange(0, COLUMNS)
    k = block // TILES % ROW_TILES * ROWS + tl.arange(0, ROWS)
    bundle = block // (TILES * ROW_TILES)
    grad_output += bundle * OUTPUTS

    tap = (k // INPUTS)[None, :]
    tap_d = tap // (SPAN * FILTER[1]) * DILATION[0] - PADDING[0]
    tap_h = tap // SPAN % FILTER[1] * DILATION[1] - PADDING[1]
    tap_w = tap % SPAN * (FOLD * DILATION[2]) - PADDING[2]
    # A step takes a box of positions, so that only scalars change from one to the next.
    pixel = tl.arange(0, DEEP * HIGH * WIDE)[:, None]
    pixel_d, pixel_h, pixel_w = pixel // (HIGH * WIDE), pixel // WIDE % HIGH, pixel % WIDE
    if DEEP == 1:
        pixel_d = 0
    reach_h, reach_w = pixel_h * STRIDE[1] + tap_h, pixel_w * STRIDE[2] + tap_w
    reach = (((tap_d + pixel_d) * height + reach_h) * width + reach_w) * (BUNDLES * INPUTS)
    reach += bundle * INPUTS + (k % INPUTS)[None, :]

    top, lines, left, columns = 0, out_height, 0, out_width + (FOLD - 1) * DILATION[2]
    if INPUTS % ROWS == 0 and FOLD == 1:
        only = block // TILES % ROW_TILES // (INPUTS // ROWS)
        only_h = only // SPAN % FILTER[1] * DILATION[1] - PADDING[1]
        top, lines = _in_bounds(only_h, height, out_height, STRIDE[1])
        left, columns = _in_bounds(
            only % SPAN * DILATION[2] - PADDING[2], width, out_width, STRIDE[2]
        )
    across, down = tl.cdiv(columns, WIDE), tl.cdiv(lines, HIGH)
    steps = tl.maximum(tl.cdiv(batch * out_depth, DEEP) * down * across, tl.num_programs(1))
    split, share, extra = tl.program_id(1), steps // tl.num_programs(1), steps % tl.num_programs(1)
    begin = split * share + tl.minimum(split, extra)
    end = begin + share + (split < extra).to(tl.int32)
    # With a path round the loop, ptxas may wait for each product before it starts the next.
    tl.assume(begin < end)

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    if TAIL > 0:
        tail = tl.zeros((ROWS, TAIL), tl.float32)
        tail_column = block % TILES * (COLUMNS + TAIL) + COLUMNS + tl.arange(0, TAIL)
    for step in range(begin, end):
        strip = tl.cast(step, tl.uint32) // across.to(tl.uint32)
        plane = (strip // down.to(tl.uint32)).to(tl.int32)
        strip = strip.to(tl.int32)
        h, w = top + (strip - plane * down) * HIGH, left + (step - strip * across) * WIDE
        plane *= DEEP
        in_image = (h + pixel_h < out_height) & (plane + pixel_d < batch * out_depth)

        mask = in_image & (k < WINDOW)[None, :] & within(w * STRIDE[2] + reach_w, width)
        if FOLD == 1:
            mask &= w + pixel_w < out_width
        if FILTER[1] > 1 or PADDING[1] > 0:
            mask &= within(h * STRIDE[1] + reach_h, height)
        source_plane = plane
        if FILTER[0] * STRIDE[0] > 1 or PADDING[0] > 0:
            d = plane % out_depth * STRIDE[0]
            source_plane = plane // out_depth * depth + d
            mask &= within(d + tap_d, depth)
        corner = (source_plane * height + h * STRIDE[1]) * width + w * STRIDE[2]
        x = rounded(tl.load(input + (corner * (BUNDLES * INPUTS) + reach), mask, 0.0), FORM).T

        line = (plane + pixel_d) * out_height + h + pixel_h
        grad = _gradient_tile(
            grad_output, line, w + pixel_w, in_image, out_width, column, BUNDLES, OUTPUTS, DILATION
        )
        grad = operand(rounded(grad, FORM), FORM)
        # Every load comes before the first product, for the reason that gemm.py gives.
        if TAIL > 0:
            tail_grad = _gradient_tile(
                grad_output, line, w + pixel_w, in_image, out_width, tail_column,
                BUNDLES, OUTPUTS, DILATION,
            )  # fmt: skip
            tail_grad = operand(rounded(tail_grad, FORM), FORM)
        total = product(x, grad, total)
        if TAIL > 0:
            tail = product(x, tail_grad, tail)

    FILTERS: tl.constexpr = OUTPUTS * FILTER[0] * FILTER[1] * FILTER[2] * (INPUTS // BUNDLE)
    target += (split * BUNDLES + bundle) * FILTERS
    _write(total, target, k, column, BUNDLE, INPUTS, OUTPUTS, FILTER, FOLD, CHANNELS_LAST)
    if TAIL > 0:
        _write(tail, target, k, tail_column, BUNDLE, INPUTS, OUTPUTS, FILTER, FOLD, CHANNELS_LAST)


class Tiling(NamedTuple):
    rows: int = 128
    columns: int = 128  # at most
    fold: int = 1  # needs a last axis without stride
    stages: int = 3


def blocks(sweep: Sweep, tiling: Tiling) -> int:
    window = math.prod(sweep.filter[:2]) * cdiv(sweep.filter[2], tiling.fold) * sweep.inputs
    columns = tiling.fold * sweep.outputs
    tiles = cdiv(columns, sum(widths(columns, tiling.columns)))
    return cdiv(window, tiling.rows) * tiles * sweep.bundles


def steps(sweep: Sweep) -> int:
    """About how many steps the splits share."""
    return cdiv(sweep.batch * math.prod(sweep.target), _PIXELS)


def _box(sweep: Sweep, fold: int, pixels: int) -> tuple[int, int, int]:
    """Of a few boxes of so many positions, one that hangs little over the output's edges."""
    depth, height, width = sweep.target
    sizes = (sweep.batch * depth, height, width + (fold - 1) * sweep.dilation[2])
    flat = [(1, 1, pixels), (1, 4, pixels // 4), (1, 8, pixels // 8)]
    planes_apart = sweep.filter[0] == sweep.stride[0] == 1 and sweep.padding[0] == 0
    deep = [(4, 4, pixels // 16), (pixels // 4, 2, 2)] if planes_apart and height > 1 else []
    # Planes lie far apart in memory, so a deep box has to save something.
    return min(
        flat + deep,
        key=lambda box: math.prod(map(cdiv, sizes, box)) * (1.1 if box[0] > 1 else 1),
    )


def prepare(problem: Problem, sweep: Sweep, tiling: Tiling, splits: int, form: Form) -> Routine:
    """Several splits write float32 partial sums."""
    dtype = problem.dtype
    columns, tail = widths(tiling.fold * sweep.outputs, tiling.columns)
    pixels = _PIXELS * 2 // dtype.itemsize
    loop = Loop(
        tiling.rows, columns + tail, pixels, tiling.stages, dtype.itemsize, form, stored=False
    )
    loop = loop.fitted(target.of(problem.device))
    deep, high, wide = _box(sweep, tiling.fold, loop.depth)
    sums = tiling.rows * (columns + tail) * form.parts
    return routines.prepare(
        _correlate,
        problem if splits == 1 else reduce.first_pass(problem),
        [blocks(sweep, tiling), splits],
        sweep.sizes(),
        {
            **sweep.constants(),
            "STRIDE": sweep.stride,
            "BUNDLE": problem.geometry.groups // sweep.bundles,
            "FOLD": tiling.fold,
            "ROWS": tiling.rows,
            "COLUMNS": columns,
            "TAIL": tail,
            "DEEP": deep,
            "HIGH": high,
            "WIDE": wide,
            "CHANNELS_LAST": "nhwc" in problem.result.layouts,
            "FORM": form,
        },
        reads=("grad", "source"),
        warps=8 if tiling.rows >= 128 and sums >= 128 * 96 else 4,
        stages=loop.stages,
    )
