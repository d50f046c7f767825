"""Depthwise forward and input gradient without tensor cores, for filters of up to about 9 by 9.

A thread keeps its channels' filters in registers and walks down a strip (see strips.py). It reads
each source row once, adds it to all the target rows that it touches, and writes the one that is
then complete. Memory bandwidth bounds filters of up to about 25 taps, and FMAs the rest.
"""

# Tuples grow as loops unroll, and Triton takes an annotated variable for a constant.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from torchconv.kernels.common import routines
from torchconv.kernels.common.epilogue import activate
from torchconv.kernels.common.sizes import cdiv
from torchconv.kernels.depthwise import rows, strips, words
from torchconv.problem import Problem, Routine


@triton.jit
def _load_taps(
    weight: tl.tensor,
    channel: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STRIP: tl.constexpr,
) -> tl.tuple:
    """The rows of a thread's filters, with the channels of a tap side by side."""
    WIDTH: tl.constexpr = STRIP.channels
    # A thread's filters lie end to end, and start at a multiple of its number of channels.
    weight, everyone = weight + channel * (WIDTH * ROWS * COLUMNS), channel >= 0
    values = ()
    for i in tl.static_range(ROWS * COLUMNS):
        values += words.widen(words.load(weight + i * WIDTH, everyone, WIDTH), WIDTH, STRIP.dtype)
    filters = ()
    for row in tl.static_range(ROWS):
        taps = ()
        for tap in tl.static_range(row * COLUMNS, (row + 1) * COLUMNS):
            for i in tl.static_range(tap, WIDTH * ROWS * COLUMNS, ROWS * COLUMNS):
                taps += (values[i],)
        filters += (taps,)
    return filters


@triton.jit
def _accumulate(
    pending: tl.tuple, loaded: tl.tuple, taps: tl.tuple, STRIP: tl.constexpr
) -> tl.tuple:
    x = ()
    for i in tl.static_range(len(loaded)):
        x += (rows.widen(loaded[i], STRIP.source_runs, STRIP),)
    sums = ()
    for r in tl.static_range(len(pending)):
        row = pending[r]
        for plane in tl.static_range(STRIP.depth_taps):
            for i in tl.static_range(len(STRIP.row_terms[r])):
                row = _add_row(
                    row,
                    x[plane * STRIP.source_rows + STRIP.row_terms[r][i][0]],
                    taps[plane * STRIP.row_taps + STRIP.row_terms[r][i][1]],
                    STRIP.column_terms,
                )
        sums += (row,)
    return sums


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
    EPILOGUE: tl.constexpr,
) -> tl.tuple:
    """Writes the rows that `step` completed, and makes room for new ones."""
    for r in tl.static_range(STRIP.target_rows):
        row = (step - STRIP.lag) * STRIP.target_rows + r
        if residual is not None:
            added = rows.widen(
                rows.load_target(residual, view, row, STRIP), STRIP.target_runs, STRIP
            )
        elements = ()
        for i in tl.static_range(len(fresh)):
            y = pending[r][i] if residual is None else pending[r][i] + added[i]
            elements += (activate(y, EPILOGUE),)
        rows.store_target(target, view, row, elements, STRIP)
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
    counts: tl.tuple,
    steps: tl.tuple,
    sizes: tl.tuple,
    source_pitches: tl.tuple,
    target_pitches: tl.tuple,
    STRIP: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    channel, reading, writing = rows.locate(
        neighbours, counts, sizes, source_pitches, target_pitches, STRIP
    )
    first_step, end_step = steps
    queue = ()
    for i in tl.static_range(STRIP.ahead):
        queue += (rows.load_source(source, reading, first_step + i, end_step, STRIP),)
    taps = _load_taps(weight, channel, STRIP.depth_taps * STRIP.row_taps, STRIP.column_taps, STRIP)
    if bias is None:
        initial = rows.repeat((tl.zeros((STRIP.per_block, 1), tl.float32),), STRIP.channels)
    else:
        initial = _load_taps(bias, channel, 1, 1, STRIP)[0]
    fresh = rows.repeat(initial, STRIP.target_columns)
    pending = rows.repeat_row(fresh, (STRIP.lag + 1) * STRIP.target_rows)

    step = first_step
    while step < end_step:
        for _ in tl.static_range(STRIP.ahead):
            queue += (rows.load_source(source, reading, step + STRIP.ahead, end_step, STRIP),)
            pending = _accumulate(pending, queue[0], taps, STRIP)
            pending = _retire(pending, fresh, residual, target, writing, step, STRIP, EPILOGUE)
            queue = queue[1:]
            step += 1
    while step < counts[4] + STRIP.lag:
        pending = _retire(pending, fresh, residual, target, writing, step, STRIP, EPILOGUE)
        step += 1


def prepare(problem: Problem, shape: strips.Shape) -> tuple[Routine, int]:
    """A routine, and its scratch bytes."""
    cut = strips.cut(problem, shape)
    routine = routines.prepare(
        _convolve,
        problem,
        [cdiv(cut.positions * cut.channels, cut.strip.per_block)],
        {"neighbours": cut.in_channel, **cut.scalars},
        {"STRIP": cut.strip.for_triton()},
        divisors=cut.divisors,
        warps=strips.WARPS,
        stages=1,
    )
    return routine, 0
