"""The depthwise weight gradient without tensor cores, for filters of up to about 9 by 9.

A thread walks down a strip as in direct.py, with the roles swapped: it keeps a sum for each tap,
and a window of the output gradient's rows. Its sums go to memory, a warp's together in NCHW, for
reduce.py to add up. The same limits bound it: memory for small filters, FMAs for large.
"""

# Tuples grow as loops unroll, and Triton takes an annotated variable for a constant.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from torchconv.kernels.common import reduce, routines
from torchconv.kernels.common.sizes import cdiv
from torchconv.kernels.depthwise import partial_sums, rows, strips, words
from torchconv.problem import Problem, Routine


@triton.jit
def _accumulate(
    sums: tl.tuple, loaded: tl.tuple, window: tl.tuple, STRIP: tl.constexpr
) -> tl.tuple:
    x = ()
    for i in tl.static_range(len(loaded)):
        x += (rows.widen(loaded[i], STRIP.source_runs, STRIP),)
    updated = ()
    for plane in tl.static_range(STRIP.depth_taps):
        # The oldest row of the window meets the last rows of the filter.
        for r in tl.static_range(STRIP.lag, -1, -1):
            for i in tl.static_range(len(STRIP.row_terms[r])):
                updated += (
                    _add_row(
                        sums[plane * STRIP.row_taps + STRIP.row_terms[r][i][1]],
                        x[plane * STRIP.source_rows + STRIP.row_terms[r][i][0]],
                        window[r],
                        STRIP,
                    ),
                )
    return updated


@triton.jit
def _add_row(sums: tl.tuple, x: tl.tuple, grad: tl.tuple, STRIP: tl.constexpr) -> tl.tuple:
    updated = ()
    for tap in tl.static_range(STRIP.column_taps):
        for channel in tl.static_range(STRIP.channels):
            total = sums[tap * STRIP.channels + channel]
            for j in tl.static_range(channel, len(grad), STRIP.channels):
                total = tl.fma(x[STRIP.column_terms[j][tap][0]], grad[j], total)
            updated += (total,)
    return updated


@triton.jit
def _correlate(
    grad: tl.tensor,
    source: tl.tensor,
    partials: tl.tensor,
    neighbours: tl.tensor,
    parts: tl.tensor,
    counts: tl.tuple,
    steps: tl.tuple,
    sizes: tl.tuple,
    source_pitches: tl.tuple,
    target_pitches: tl.tuple,
    STRIP: tl.constexpr,
) -> None:
    channel, of_source, of_grad = rows.locate(
        neighbours, counts, sizes, source_pitches, target_pitches, STRIP
    )
    first_step, end_step = steps
    queue, grads = (), ()
    for i in tl.static_range(STRIP.ahead):
        queue += (rows.load_source(source, of_source, first_step + i, end_step, STRIP),)
        grads += (rows.load_target(grad, of_grad, first_step + i, STRIP),)
    zeros = rows.repeat((tl.zeros((STRIP.per_block, 1), tl.float32),), STRIP.channels)
    sums = rows.repeat_row(rows.repeat(zeros, STRIP.column_taps), STRIP.depth_taps * STRIP.row_taps)
    window = rows.repeat_row(rows.repeat(zeros, STRIP.target_columns), STRIP.lag + 1)
    if STRIP.lag > 0:
        for row in range(first_step):
            window += (
                rows.widen(rows.load_target(grad, of_grad, row, STRIP), STRIP.target_runs, STRIP),
            )
            window = window[1:]

    step = first_step
    while step < end_step:
        for _ in tl.static_range(STRIP.ahead):
            queue += (rows.load_source(source, of_source, step + STRIP.ahead, end_step, STRIP),)
            grads += (rows.load_target(grad, of_grad, step + STRIP.ahead, STRIP),)
            window += (rows.widen(grads[0], STRIP.target_runs, STRIP),)
            sums = _accumulate(sums, queue[0], window[1:], STRIP)
            queue, grads, window = queue[1:], grads[1:], window[1:]
            step += 1

    if STRIP.channels_last:
        group = tl.program_id(0) * STRIP.per_block + tl.arange(0, STRIP.per_block)[:, None]
    else:
        group = (
            tl.program_id(0) * (STRIP.per_block // 32)
            + tl.arange(0, STRIP.per_block // 32)[:, None]
        )
    channels = counts[1]
    part, channel = group // channels, group % channels
    partials += (part * STRIP.taps * channels + channel) * STRIP.channels
    for row in tl.static_range(len(sums)):
        for tap in tl.static_range(STRIP.column_taps):
            totals = sums[row][tap * STRIP.channels : (tap + 1) * STRIP.channels]
            if not STRIP.channels_last:
                totals = (tl.sum(totals[0].reshape(STRIP.per_block // 32, 32), 1, keep_dims=True),)
            words.store(partials, totals, part < parts)
            partials += channels * STRIP.channels


def prepare(problem: Problem, shape: strips.Shape) -> tuple[Routine, int]:
    """For an output gradient and an input that are packed in the shape's layout."""
    cut = strips.cut(problem, shape)
    neighbours = 1 if cut.strip.channels_last else 32
    parts = cdiv(cut.positions, neighbours)
    threads = parts * neighbours * cut.channels
    first_pass = routines.prepare(
        _correlate,
        reduce.first_pass(problem),
        [cdiv(threads, cut.strip.per_block)],
        {"neighbours": neighbours, "parts": parts, **cut.scalars},
        {"STRIP": cut.strip.for_triton()},
        reads=("grad", "source"),
        divisors=cut.divisors,
        warps=strips.WARPS,
        stages=1,
    )
    return partial_sums.after(first_pass, problem, parts)
