"""The forward pass and the input gradient of filters three rows high, on narrow bundles.

With 32 channels or fewer, an implicit GEMM spends its time fetching the input once for each tap.
Here a block keeps its bundle's filters in shared memory and walks down a strip of columns. Each
row that it reads serves the three output rows that it touches, which cuts that traffic to a third.
Memory bandwidth bounds small groups, and shared memory's bandwidth the rest.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from torchconv import kernels
from torchconv.jit import launch, target
from torchconv.jit.target import Target
from torchconv.kernels.common import products, routines
from torchconv.kernels.common.arithmetic import within
from torchconv.kernels.common.epilogue import deliver
from torchconv.kernels.common.pipeline import RESERVE, prefetch
from torchconv.kernels.common.products import Form, product, rounded, transposed
from torchconv.kernels.common.sizes import cdiv, next_power_of_2
from torchconv.kernels.grouped.sweep import Sweep
from torchconv.kernels.grouped.tiles import widths
from torchconv.problem import Problem, Routine


@triton.jit
def _outputs(OUTPUTS: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Blocks share a bundle's outputs where the filters of all would not fit."""
    output = tl.arange(0, TILE)
    if OUTPUTS > TILE:
        output += tl.program_id(2) * TILE
    return output


@triton.jit
def _window_part(
    weight: tl.tensor,
    k: tl.tensor,
    origin: tl.tuple,
    sizes: tl.tuple,
    bundle: tl.tensor,
    BUNDLES: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    FILTER: tl.constexpr,
    DILATION: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """For elements `k` of a filter row: their place in source row 0, a mask, and three filters."""
    sample, d, w = origin
    batch, depth, height, width = sizes
    tap, channel = k // INPUTS, bundle * INPUTS + k % INPUTS
    in_window = tap < FILTER[0] * FILTER[2]
    d, w = d + tap // FILTER[2] * DILATION[0], w + tap % FILTER[2] * DILATION[2]
    mask = (sample < batch) & in_window & within(d, depth) & within(w, width)
    if CHANNELS_LAST:
        index = ((sample * depth + d) * height * width + w) * (BUNDLES * INPUTS) + channel
    else:
        index = ((sample * (BUNDLES * INPUTS) + channel) * depth + d) * height * width + w
        # This only puts neighbouring threads on neighbouring columns, as nothing is aligned.
        index = tl.max_contiguous(index, (index.shape[0], 1))

    ROW: tl.constexpr = FILTER[2] * INPUTS
    output = _outputs(OUTPUTS, OUTPUT_TILE)[:, None]
    weight += ((bundle * OUTPUTS + output) * FILTER[0] + k // ROW) * (3 * ROW) + k % ROW
    in_filter = (output < OUTPUTS) & in_window
    SIZE: tl.constexpr = BUNDLES * OUTPUTS * FILTER[0] * 3 * ROW
    upper = transposed(products.load(weight, in_filter, SIZE, 1, FORM))
    middle = transposed(products.load(weight + ROW, in_filter, SIZE, 1, FORM))
    lower = transposed(products.load(weight + 2 * ROW, in_filter, SIZE, 1, FORM))
    return index, mask, upper, middle, lower


@triton.jit
def _add_part(totals: tl.tuple, x: tl.tensor, part: tl.tuple) -> tl.tuple:
    upper, middle, lower = part[2], part[3], part[4]
    return product(x, lower, totals[0]), product(x, middle, totals[1]), product(x, upper, totals[2])


@triton.jit
def _walk(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    target: tl.tensor,
    batch: tl.tensor,
    depth: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_depth: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    run: tl.tensor,
    BUNDLES: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    FILTER: tl.constexpr,
    PADDING: tl.constexpr,
    DILATION: tl.constexpr,
    FROM_CHANNELS_LAST: tl.constexpr,
    TO_CHANNELS_LAST: tl.constexpr,
    STRIP: tl.constexpr,
    HEAD: tl.constexpr,
    TAIL: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    AHEAD: tl.constexpr,
    FORM: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    bundle = tl.program_id(0) % BUNDLES
    # A strip runs on into the next plane and sample, so that no width wastes part of it.
    column = tl.program_id(0) // BUNDLES * STRIP + tl.arange(0, STRIP)[:, None]
    plane, w = column // out_width, column % out_width
    sample, d = plane // out_depth, plane % out_depth
    top = tl.program_id(1) * run
    bottom = tl.minimum(top + run, out_height)

    origin, sizes = (sample, d - PADDING[0], w - PADDING[2]), (batch, depth, height, width)
    head = _window_part(
        weight, tl.arange(0, HEAD)[None, :], origin, sizes, bundle,
        BUNDLES, INPUTS, OUTPUTS, FILTER, DILATION, FROM_CHANNELS_LAST, OUTPUT_TILE, FORM,
    )  # fmt: skip
    if TAIL > 0:
        tail = _window_part(
            weight, tl.arange(HEAD, HEAD + TAIL)[None, :], origin, sizes, bundle,
            BUNDLES, INPUTS, OUTPUTS, FILTER, DILATION, FROM_CHANNELS_LAST, OUTPUT_TILE, FORM,
        )  # fmt: skip

    output = _outputs(OUTPUTS, OUTPUT_TILE)[None, :]
    channel, writes = bundle * OUTPUTS + output, (sample < batch) & (output < OUTPUTS)
    if bias is not None:
        bias = tl.load(bias + channel, output < OUTPUTS)
    line = width * (BUNDLES * INPUTS) if FROM_CHANNELS_LAST else width
    if TO_CHANNELS_LAST:
        out_line = out_width * (BUNDLES * OUTPUTS)
        place = plane * out_height * out_line + w * (BUNDLES * OUTPUTS) + channel
    else:
        out_line = out_width
        place = ((sample * (BUNDLES * OUTPUTS) + channel) * out_depth + d) * out_height * out_width
        place = tl.max_contiguous(place + w, (STRIP, 1))

    if AHEAD > 0:
        # Shifted copies fill shared memory, which leaves too few rows in flight to hide DRAM.
        below = (tl.minimum(sample, batch - 1) * depth + tl.minimum(d, depth - 1)) * height * line
        below += (tl.minimum(w, width - 1) * BUNDLES + bundle) * INPUTS

    zeros = tl.zeros((STRIP, OUTPUT_TILE), tl.float32)
    this_row, next_row = zeros, zeros
    for h in range(top - 2, bottom):
        read = h + 2 - PADDING[1]
        row, exists = source + read * line, within(read, height)
        # Every load comes before the first product, for the reason that gemm.py gives.
        x = rounded(tl.load(row + head[0], head[1] & exists, 0.0), FORM)
        if TAIL > 0:
            tail_x = rounded(tl.load(row + tail[0], tail[1] & exists, 0.0), FORM)
        if AHEAD > 0:
            later = tl.minimum(read + AHEAD, bottom + 1 - PADDING[1])
            prefetch(source + (tl.maximum(tl.minimum(later, height - 1), 0) * line + below))
        totals = _add_part((this_row, next_row, zeros), x, head)
        if TAIL > 0:
            totals = _add_part(totals, tail_x, tail)
        index = place + h * out_line
        deliver(totals[0], bias, residual, target, index, writes & (h >= top), EPILOGUE)
        # A plain move of a sum that is still in flight makes ptxas serialise every product.
        this_row = tl.where(h + 1 < bottom, totals[1], 0.0)
        next_row = tl.where(h + 2 < bottom, totals[2], 0.0)


class Tiling(NamedTuple):
    strip: int = 64
    stages: int = 3
    blocks: int = 4  # for each multiprocessor, at most, unless the strips alone are more
    ahead: int = 0  # rows of a channels-last source that are prefetched into L2
    outputs: int = 32  # of a block, at most


def fitted(tiling: Tiling, sweep: Sweep, itemsize: int, form: Form, gpu: Target) -> Tiling | None:
    """With fewer stages, then fewer outputs, then a narrower strip, if shared memory needs it."""
    window = sum(widths(sweep.taps // 3 * sweep.inputs, most=2**16)) * itemsize
    # The parts of a window that long would not fit in the registers of a narrow strip's few warps.
    narrowest = tiling.strip if form.split else 32
    for strip, outputs in ((tiling.strip, tiling.outputs), (tiling.strip, 16), (narrowest, 16)):
        filters = 3 * form.parts * _output_tile(sweep, outputs)
        for stages in range(tiling.stages, min(tiling.stages, 2) - 1, -1):
            if (filters + (stages + form.parts - 1) * strip) * window + RESERVE <= gpu.shared_bytes:
                return tiling._replace(strip=strip, stages=stages, outputs=outputs)
    return None


def _output_tile(sweep: Sweep, most: int) -> int:
    return min(max(next_power_of_2(sweep.outputs), 16), most)


def prepare(problem: Problem, sweep: Sweep, tiling: Tiling, form: Form) -> Routine:
    """A routine that takes the bundled weight.

    The sweep has no stride or spread, and no dilation along the height.
    """
    depth, height, width = sweep.target
    strips = sweep.bundles * cdiv(sweep.batch * depth * width, tiling.strip)
    # Each run of rows reads two more than it writes, so they are no shorter than they must be.
    runs = max(tiling.blocks * target.of(problem.device).multiprocessors // strips, 1)
    run = max(math.ceil(height / runs), 2)
    head, tail = widths(sweep.taps // 3 * sweep.inputs, most=2**16)
    channels_last = "nhwc" in problem.result.layouts
    return routines.prepare(
        _walk,
        problem,
        [strips, cdiv(height, run), cdiv(sweep.outputs, tiling.outputs)],
        {**sweep.sizes(), "run": run},
        {
            **sweep.constants(),
            "FROM_CHANNELS_LAST": "nhwc" in problem.source.layouts,
            "TO_CHANNELS_LAST": channels_last,
            "STRIP": tiling.strip,
            "HEAD": head,
            "TAIL": tail,
            "OUTPUT_TILE": _output_tile(sweep, tiling.outputs),
            "AHEAD": 0 if kernels.interpreted() else tiling.ahead,
            "FORM": form,
        },
        divisors={"out_width": launch.divisor(width, most=1 if channels_last else 8)},
        warps=tiling.strip // 16,
        stages=tiling.stages,
    )
