"""Depthwise forward and input gradient without tensor cores, for filters of up to about 9 by 9.

A thread keeps its channels' filters in registers and walks down a strip (see strips.py). It reads
each source row once, adds it to all the target rows that it touches, and writes the one that is
then complete. Memory bandwidth bounds filters of up to about 25 taps, and FMAs the rest.
"""

# Tuples grow as loops unroll, and Triton takes an annotated variable for a constant.
# mypy: disable-error-code="assignment, misc"

from collections.abc import Callable

import triton
import triton.language as tl

from torchconv.kernels import launch
from torchconv.kernels.depthwise import rows, strips
from torchconv.kernels.epilogue import activate
from torchconv.problem import Problem


@triton.jit
def _load_taps(
    weight: tl.tensor, channel: tl.tensor, TAPS: tl.constexpr, STRIP: tl.constexpr
) -> tl.tuple:
    """A thread's filters, with the channels of a tap side by side."""
    weight += channel * (STRIP.channels * TAPS)
    values = ()
    for i in tl.static_range(TAPS):
        # A thread's filters lie end to end, and start at a multiple of its number of channels.
        pointers = rows.vector(weight + i * STRIP.channels, STRIP.channels, True)
        values += rows.widen((tl.load(pointers),), STRIP)
    taps = ()
    for i in tl.static_range(TAPS):
        for j in tl.static_range(STRIP.channels):
            taps += (values[j * TAPS + i],)
    return taps


@triton.jit
def _accumulate(
    pending: tl.tuple, loaded: tl.tuple, taps: tl.tuple, STRIP: tl.constexpr
) -> tl.tuple:
    x = ()
    for i in tl.static_range(len(loaded)):
        x += (rows.widen(loaded[i], STRIP),)
    sums = ()
    for r in tl.static_range(len(pending)):
        row = pending[r]
        for plane in tl.static_range(STRIP.depth_taps):
            for i in tl.static_range(len(STRIP.row_terms[r])):
                row = _add_row(
                    row,
                    x[plane * STRIP.source_rows + STRIP.row_terms[r][i][0]],
                    _filter_row(taps, plane * STRIP.row_taps + STRIP.row_terms[r][i][1], STRIP),
                    STRIP.column_terms,
                )
        sums += (row,)
    return sums


@triton.jit
def _filter_row(taps: tl.tuple, ROW: tl.constexpr, STRIP: tl.constexpr) -> tl.tuple:
    LENGTH: tl.constexpr = STRIP.column_taps * STRIP.channels
    return taps[ROW * LENGTH : (ROW + 1) * LENGTH]


@triton.jit
def _add_row(row: tl.tuple, x: tl.tuple, taps: tl.tuple, TERMS: tl.constexpr) -> tl.tuple:
    sums = ()
    for j in tl.static_range(len(row)):
        total = row[j]
        for i in tl.static_range(len(TERMS[j])):
            total = tl.fma(x[TERMS[j][i][0]], taps[TERMS[j][i][1]], total)
        sums += (total,)
    return sums


@triton.jit
def _retire(
    pending: tl.tuple,
    fresh: tl.tuple,
    residual: tl.tensor,
    target: tl.tensor,
    view: tl.tuple,
    step: tl.tensor,
    STRIP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SLOPE: tl.constexpr,
) -> tl.tuple:
    """Writes the rows that `step` completed, and makes room for new ones."""
    origin, own_rows, row_pitch, column, columns = view
    for r in tl.static_range(STRIP.target_rows):
        row = (step - STRIP.lag) * STRIP.target_rows + r
        offset = origin + row * row_pitch
        present = tl.where(rows.below(row, own_rows), columns, 0)
        for i in tl.static_range(len(STRIP.target_runs)):
            y = rows.pack(
                pending[r],
                STRIP.target_runs[i][0] * STRIP.channels,
                STRIP.target_runs[i][1] * STRIP.channels,
                1,
            )
            if residual is not None:
                pointers, mask = rows.target_run(residual + offset, column, present, i, STRIP)
                y += tl.load(pointers, mask).to(tl.float32)
            pointers, mask = rows.target_run(target + offset, column, present, i, STRIP)
            tl.store(pointers, activate(y, ACTIVATION, SLOPE), mask)
        pending += (fresh,)
    return pending[STRIP.target_rows :]


@triton.jit
def _convolve(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    target: tl.tensor,
    neighbours: tl.tensor,
    positions: tl.tensor,
    channels: tl.tensor,
    tiles: tl.tensor,
    segments: tl.tensor,
    segment: tl.tensor,
    first_step: tl.tensor,
    end_step: tl.tensor,
    source_depth: tl.tensor,
    source_rows: tl.tensor,
    source_columns: tl.tensor,
    source_batch_pitch: tl.tensor,
    source_channel_pitch: tl.tensor,
    source_depth_pitch: tl.tensor,
    source_row_pitch: tl.tensor,
    target_depth: tl.tensor,
    target_rows: tl.tensor,
    target_columns: tl.tensor,
    target_batch_pitch: tl.tensor,
    target_channel_pitch: tl.tensor,
    target_depth_pitch: tl.tensor,
    target_row_pitch: tl.tensor,
    STRIP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SLOPE: tl.constexpr,
) -> None:
    channel, reading, writing = rows.locate(
        (neighbours, positions, channels, tiles, segments, segment),
        (source_depth, source_rows, source_columns),
        (source_batch_pitch, source_channel_pitch, source_depth_pitch, source_row_pitch),
        (target_depth, target_rows, target_columns),
        (target_batch_pitch, target_channel_pitch, target_depth_pitch, target_row_pitch),
        STRIP,
    )
    queue = ()
    for i in tl.static_range(STRIP.ahead):
        queue += (rows.load_source(source, reading, first_step + i, end_step, STRIP),)
    taps = _load_taps(weight, channel, STRIP.taps, STRIP)
    if bias is None:
        initial = rows.repeat((tl.zeros((STRIP.per_block, 1), tl.float32),), STRIP.channels)
    else:
        initial = _load_taps(bias, channel, 1, STRIP)
    fresh = rows.repeat(initial, STRIP.target_columns)
    pending = rows.repeat((fresh,), (STRIP.lag + 1) * STRIP.target_rows)

    step = first_step
    while step < end_step:
        for _ in tl.static_range(STRIP.ahead):
            queue += (rows.load_source(source, reading, step + STRIP.ahead, end_step, STRIP),)
            pending = _accumulate(pending, queue[0], taps, STRIP)
            pending = _retire(
                pending, fresh, residual, target, writing, step, STRIP, ACTIVATION, SLOPE
            )
            queue = queue[1:]
            step += 1
    while step < segment + STRIP.lag:
        pending = _retire(pending, fresh, residual, target, writing, step, STRIP, ACTIVATION, SLOPE)
        step += 1


def prepare(problem: Problem, shape: strips.Shape) -> tuple[Callable[..., None], int]:
    """A function of (first, weight, bias, residual, result), and its scratch bytes."""
    strip, scalars, divisors = strips.cut(problem, shape)
    in_channel = scalars["tiles"] * scalars["segments"] * scalars["target_depth"]
    operands = {
        "source": problem.first,
        "weight": problem.second,
        "bias": problem.bias,
        "residual": problem.residual,
        "target": problem.result,
    }
    routine = launch.prepare(
        _convolve,
        problem.device,
        [triton.cdiv(scalars["positions"] * scalars["channels"], strip.per_block)],
        {name: operand and operand.dtype for name, operand in operands.items()},
        {"neighbours": 1 if strip.channels_last else in_channel, **scalars},
        {
            "STRIP": strip.for_triton(),
            "ACTIVATION": problem.activation.name,
            "SLOPE": problem.activation.slope,
        },
        divisors=divisors,
        warps=strips.WARPS,
        stages=1,
    )
    return routine, 0
