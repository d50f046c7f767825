"""The depthwise weight gradient on tensor cores, for middling 16-bit filters in NCHW.

A warp walks down a stack of strips as in stacked.py, and keeps a window of the input's rows. Each
of them, transposed, times a row of the output gradient adds to the gradient of one banded matrix.
The sums of its diagonals go to memory, for reduce.py to add up. Memory bandwidth bounds it.
"""

# Tuples grow as loops unroll, and Triton takes an annotated variable for a constant.
# mypy: disable-error-code="assignment, var-annotated"

import triton
import triton.language as tl

from torchconv.kernels.common import reduce, routines
from torchconv.kernels.common.sizes import cdiv, next_power_of_2
from torchconv.kernels.depthwise import partial_sums, rows, strips
from torchconv.problem import Problem, Routine


@triton.jit
def _transposed(x: tl.tensor) -> tl.tensor:
    """x.T as a product, which Triton keeps in the registers that tensor cores read.

    A load that is carried round a loop would go through shared memory at every use.
    """
    index = tl.arange(0, x.shape[1])
    identity = tl.where(index[:, None] == index[None, :], 1.0, 0.0).to(x.dtype)
    return tl.dot(identity, x.T).to(x.dtype)


@triton.jit
def _correlate(
    grad: tl.tensor,
    source: tl.tensor,
    partials: tl.tensor,
    neighbours: tl.tensor,
    counts: tl.tuple,
    steps: tl.tuple,
    sizes: tl.tuple,
    source_pitches: tl.tuple,
    target_pitches: tl.tuple,
    STRIP: tl.constexpr,
    DIAGONALS: tl.constexpr,
) -> None:
    _channel, of_source, of_grad = rows.locate(
        neighbours, counts, sizes, source_pitches, target_pitches, STRIP
    )
    first_step, end_step = steps
    _, channels, _, _, segment = counts
    LENGTH: tl.constexpr = STRIP.source_runs[0][1]
    ROWS: tl.constexpr = (STRIP.lag + 1) * STRIP.source_rows
    zeros = tl.zeros((LENGTH, STRIP.target_columns), tl.float32)
    sums = rows.repeat((zeros,), STRIP.depth_taps * STRIP.row_taps)
    padding = tl.zeros((LENGTH, STRIP.per_block), source.dtype.element_ty)
    windows = rows.repeat_row(rows.repeat((padding,), ROWS), STRIP.depth_taps)

    for step in range(first_step, segment + STRIP.lag):
        loaded = rows.load_source(source, of_source, step, end_step, STRIP)
        g = rows.load_target(grad, of_grad, step - STRIP.lag, STRIP)[0][0]
        moved, updated = (), ()
        for plane in tl.static_range(STRIP.depth_taps):
            window = ()
            for i in tl.static_range(STRIP.source_rows, ROWS):
                # Triton does not pipeline a loop that hands a value on untouched.
                window += (windows[plane][i] + 0.0,)
            for i in tl.static_range(STRIP.source_rows):
                window += (_transposed(loaded[plane * STRIP.source_rows + i][0][0]),)
            for tap in tl.static_range(STRIP.row_taps):
                x, total = window[tap * STRIP.row_dilation], sums[plane * STRIP.row_taps + tap]
                updated += (tl.dot(x, g, total),)
            moved += (window,)
        windows, sums = moved, updated

    column_tap = tl.arange(0, DIAGONALS)
    is_tap = column_tap < STRIP.column_taps
    shift = column_tap * STRIP.column_dilation - (STRIP.column_padding + STRIP.source_runs[0][0])
    along = shift[:, None] + tl.arange(0, STRIP.target_columns)[None, :] * STRIP.column_stride
    along = tl.where(is_tap[:, None], along, 0)
    part, channel = tl.program_id(0) // channels, tl.program_id(0) % channels
    partials += (part * STRIP.taps + column_tap) * channels + channel
    for row in tl.static_range(len(sums)):
        tl.store(partials, tl.sum(tl.gather(sums[row], along, 0), 1), is_tap)
        partials += channels * STRIP.column_taps


def prepare(problem: Problem, shape: strips.Shape) -> tuple[Routine, int]:
    """For an output gradient and an input that are packed in the shape's layout."""
    cut = strips.cut(problem, shape)
    parts = cdiv(cut.positions, shape.stacked)
    first_pass = routines.prepare(
        _correlate,
        reduce.first_pass(problem),
        [parts * cut.channels],
        {"neighbours": shape.stacked, **cut.scalars},
        {
            "STRIP": cut.strip.for_triton(),
            "DIAGONALS": next_power_of_2(cut.strip.column_taps),
        },
        reads=("grad", "source"),
        divisors=cut.divisors,
        warps=1,
        stages=shape.ahead + 1,
    )
    return partial_sums.after(first_pass, problem, parts)
