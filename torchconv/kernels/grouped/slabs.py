"""The forward pass and the input gradient of small filters on groups of up to 16 channels.

A block walks down a stack of strips (see depthwise/strips.py) through a slab of neighbouring
channels. Each warp has 16 of them, and for each tap a block-diagonal matrix that it gathers from
the weight. A position of the stack is loaded once for all the taps that it meets, which spares L2.
The latency of shared memory bounds it.
"""

# Tuples grow as loops unroll, and Triton takes an annotated variable for a constant.
# mypy: disable-error-code="assignment"

import math

import triton
import triton.language as tl

from torchconv.kernels.common import routines
from torchconv.kernels.common.arithmetic import within
from torchconv.kernels.common.epilogue import deliver
from torchconv.kernels.common.sizes import cdiv
from torchconv.kernels.depthwise import rows, strips
from torchconv.problem import Problem, Routine

BUNDLE = 16  # channels of a warp


@triton.jit
def lanes(slab: tl.tensor, STRIP: tl.constexpr) -> tl.tuple:
    """Offsets [warps, 1, 16] within a slab, and which of them are channels."""
    lane = tl.arange(0, STRIP.channels // 16)[:, None, None] * 16 + tl.arange(0, 16)[None, None, :]
    return lane, slab * STRIP.channels + lane < STRIP.column_pitch


@triton.jit
def position(
    row: tl.tensor,
    column: tl.tensor,
    columns: tl.tensor,
    NTH: tl.constexpr,
    channels: tl.tuple,
    STRIP: tl.constexpr,
) -> tl.tuple:
    """The offsets [warps, strips, 16] of the strips' NTH column, and their mask."""
    row += NTH * STRIP.column_phases * STRIP.column_pitch
    mask = within(column + NTH, columns)[None, :, :] & channels[1]
    return row[None, :, :] + channels[0], mask


@triton.jit
def load_source(
    source: tl.tensor,
    view: tl.tuple,
    step: tl.tensor,
    end_step: tl.tensor,
    channels: tl.tuple,
    STRIP: tl.constexpr,
) -> tl.tuple:
    """For each row that a step reads, its positions as [warps, strips, 16]."""
    planes, first_row, row_pitch, column, columns = view
    loaded = ()
    for i in tl.static_range(STRIP.source_rows):
        row = first_row + (step * STRIP.source_rows + i)
        present = tl.where((step < end_step) & within(row, planes[0][1]), columns, 0)
        origin, tiles = planes[0][0] + row * row_pitch, ()
        for j in tl.static_range(len(STRIP.source_runs)):
            index, mask = position(
                origin, column, present, STRIP.source_runs[j][0], channels, STRIP
            )
            tiles += (tl.load(source + index, mask, 0.0),)
        loaded += (tiles,)
    return loaded


@triton.jit
def diagonal(
    slab: tl.tensor, GROUP: tl.constexpr, INPUT_STRIDE: tl.constexpr, STRIP: tl.constexpr
) -> tl.tuple:
    """Where the first tap of [warps, source, target] lies in the weight, and a mask."""
    first = slab * STRIP.channels + tl.arange(0, STRIP.channels // 16)[:, None, None] * 16
    input, output = tl.arange(0, 16)[None, :, None], tl.arange(0, 16)[None, None, :]
    if STRIP.transposed:
        input, output = output, input
    mask = (input // GROUP == output // GROUP) & (first + output < STRIP.column_pitch)
    return (first + output) * (GROUP * STRIP.taps) + input % GROUP * INPUT_STRIDE, mask


@triton.jit
def _add_row(row: tl.tuple, x: tl.tuple, taps: tl.tuple, TERMS: tl.constexpr) -> tl.tuple:
    sums = ()
    for j in tl.static_range(len(row)):
        total = row[j]
        for i in tl.static_range(len(TERMS[j])):
            total = tl.dot(x[TERMS[j][i][0]], taps[TERMS[j][i][1]], total)
        sums += (total,)
    return sums


@triton.jit
def _convolve(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    target: tl.tensor,
    counts: tl.tuple,
    steps: tl.tuple,
    sizes: tl.tuple,
    source_pitches: tl.tuple,
    target_pitches: tl.tuple,
    STRIP: tl.constexpr,
    GROUP: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    TAP_STRIDE: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    _slab, reading, writing = rows.locate(
        STRIP.per_block, counts, sizes, source_pitches, target_pitches, STRIP
    )
    origin, own_rows, row_pitch, column, columns = writing
    slab = tl.program_id(0) % counts[1]
    channels = lanes(slab, STRIP)
    first_tap, on_diagonal = diagonal(slab, GROUP, INPUT_STRIDE, STRIP)
    filters = ()
    for r in tl.static_range(STRIP.row_taps):
        taps = ()
        for tap in tl.static_range(r * STRIP.column_taps, (r + 1) * STRIP.column_taps):
            taps += (tl.load(weight + first_tap + tap * TAP_STRIDE, on_diagonal, 0.0),)
        filters += (taps,)
    zeros = tl.zeros((STRIP.channels // 16, STRIP.per_block, 16), tl.float32)
    if bias is not None:
        bias = tl.load(bias + slab * STRIP.channels + channels[0], channels[1])
    fresh = rows.repeat((zeros,), STRIP.target_columns)
    pending = rows.repeat_row(fresh, STRIP.lag * STRIP.target_rows)

    for step in range(steps[0], counts[4] + STRIP.lag):
        x = load_source(source, reading, step, steps[1], channels, STRIP)
        sums = ()
        for r in tl.static_range(len(STRIP.row_terms)):
            totals = pending[r] if r < len(pending) else fresh
            for i in tl.static_range(len(STRIP.row_terms[r])):
                totals = _add_row(
                    totals,
                    x[STRIP.row_terms[r][i][0]],
                    filters[STRIP.row_terms[r][i][1]],
                    STRIP.column_terms,
                )
            sums += (totals,)
        for r in tl.static_range(STRIP.target_rows):
            row = (step - STRIP.lag) * STRIP.target_rows + r
            present = tl.where(within(row, own_rows), columns, 0)
            for j in tl.static_range(STRIP.target_columns):
                index, mask = position(
                    origin + row * row_pitch, column, present, j, channels, STRIP
                )
                deliver(sums[r][j], bias, residual, target, index, mask, EPILOGUE)
        pending = sums[STRIP.target_rows :]


def shapes(problem: Problem) -> list[strips.Shape]:
    """Those worth timing, for 16 bits in NHWC. There are none unless the problem suits slabs."""
    geometry = problem.geometry
    channels, group = geometry.weight[:2]
    if channels != geometry.input[1] or channels % 8 or channels < 2 * BUNDLE or BUNDLE % group:
        return []
    if geometry.rank != 2 or math.prod(geometry.filter) > 9:
        return []
    # With a stride an implicit GEMM rereads little, unless it has to run in phases.
    if max(geometry.stride) > 1 + (problem.direction == "grad_input") or max(geometry.dilation) > 1:
        return []
    weight, width = problem.direction == "grad_weight", geometry.input[3]
    columns = 7 if width % 7 == 0 and width > 32 and max(geometry.stride) == 1 and not weight else 4
    counts = (32, 16) if weight else (48, 96)
    return [strips.Shape("nhwc", columns, 2, n, channels=2 * BUNDLE, stacked=16) for n in counts]


def weight_strides(problem: Problem) -> dict[str, int]:
    weight = problem.result if problem.direction == "grad_weight" else problem.weight
    group = weight.shape[1]
    taps = weight.numel // (weight.shape[0] * group)
    input, tap = (1, group) if "nhwc" in weight.layouts else (taps, 1)
    return {"GROUP": group, "INPUT_STRIDE": input, "TAP_STRIDE": tap}


def prepare(problem: Problem, shape: strips.Shape) -> Routine:
    """For 16-bit tensors in NHWC.

    The weight may be packed in either layout.
    """
    cut = strips.cut(problem, shape)
    return routines.prepare(
        _convolve,
        problem,
        [cdiv(cut.positions, shape.stacked) * cut.channels],
        cut.scalars,
        {"STRIP": cut.strip.for_triton(), **weight_strides(problem)},
        divisors=cut.divisors,
        warps=shape.channels // BUNDLE,
        stages=shape.ahead + 1,
    )
