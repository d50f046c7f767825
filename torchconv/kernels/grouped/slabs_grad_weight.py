"""The weight gradient of small filters on groups of up to 16 channels.

A block walks down a slab as in slabs.py, and keeps a window of the output gradient's rows. A warp
sums a 16 by 16 matrix for each tap, whose diagonal blocks go to memory for reduce.py to add up.
Memory bandwidth bounds it.
"""

# Tuples grow as loops unroll, and Triton takes an annotated variable for a constant.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from torchconv.kernels.common import reduce, routines
from torchconv.kernels.common.sizes import cdiv
from torchconv.kernels.depthwise import rows, strips
from torchconv.kernels.grouped import slabs
from torchconv.problem import Problem, Routine


@triton.jit
def _transposed(x: tl.tensor) -> tl.tensor:
    """As a product, which Triton keeps in the registers that tensor cores read."""
    index = tl.arange(0, 16)
    identity = tl.where(index[None, :, None] == index[None, None, :], 1.0, 0.0).to(x.dtype)
    return tl.dot(identity.broadcast_to(x.shape[0], 16, 16), x.permute(0, 2, 1)).to(x.dtype)


@triton.jit
def _add_row(sums: tl.tuple, x: tl.tuple, grad: tl.tuple, TERMS: tl.constexpr) -> tl.tuple:
    updated = ()
    for tap in tl.static_range(len(sums)):
        total = sums[tap]
        for j in tl.static_range(len(grad)):
            total = tl.dot(grad[j], x[TERMS[j][tap][0]], total)
        updated += (total,)
    return updated


@triton.jit
def _correlate(
    grad: tl.tensor,
    source: tl.tensor,
    partials: tl.tensor,
    counts: tl.tuple,
    steps: tl.tuple,
    sizes: tl.tuple,
    source_pitches: tl.tuple,
    target_pitches: tl.tuple,
    STRIP: tl.constexpr,
    GROUP: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    TAP_STRIDE: tl.constexpr,
) -> None:
    _slab, of_source, of_grad = rows.locate(
        STRIP.per_block, counts, sizes, source_pitches, target_pitches, STRIP
    )
    origin, own_rows, row_pitch, column, columns = of_grad
    part, slab = tl.program_id(0) // counts[1], tl.program_id(0) % counts[1]
    channels = slabs.lanes(slab, STRIP)
    zeros = tl.zeros((STRIP.channels // 16, 16, 16), tl.float32)
    sums = rows.repeat_row(rows.repeat((zeros,), STRIP.column_taps), STRIP.row_taps)
    padding = tl.zeros((STRIP.channels // 16, 16, STRIP.per_block), grad.dtype.element_ty)
    window = rows.repeat_row(rows.repeat((padding,), STRIP.target_columns), STRIP.lag)

    for step in range(steps[1]):
        x = slabs.load_source(source, of_source, step, steps[1], channels, STRIP)
        present = tl.where(step < own_rows, columns, 0)
        newest = ()
        for j in tl.static_range(STRIP.target_columns):
            index, mask = slabs.position(
                origin + step * row_pitch, column, present, j, channels, STRIP
            )
            newest += (_transposed(tl.load(grad + index, mask, 0.0)),)
        grads = ()
        for r in tl.static_range(STRIP.lag):
            kept = ()
            for j in tl.static_range(STRIP.target_columns):
                # Triton does not pipeline a loop that hands a value on untouched.
                kept += (window[r][j] + 0.0,)
            grads += (kept,)
        grads += (newest,)
        updated = ()
        # The oldest row of the window meets the last rows of the filter.
        for r in tl.static_range(STRIP.lag, -1, -1):
            for i in tl.static_range(len(STRIP.row_terms[r])):
                updated += (
                    _add_row(
                        sums[STRIP.row_terms[r][i][1]],
                        x[STRIP.row_terms[r][i][0]],
                        grads[r],
                        STRIP.column_terms,
                    ),
                )
        sums, window = updated, grads[1:]

    first_tap, on_diagonal = slabs.diagonal(slab, GROUP, INPUT_STRIDE, STRIP)
    partials += part * (STRIP.column_pitch * GROUP * STRIP.taps) + first_tap
    for r in tl.static_range(STRIP.row_taps):
        for j in tl.static_range(STRIP.column_taps):
            total = sums[r][j].permute(0, 2, 1)
            tl.store(partials + (r * STRIP.column_taps + j) * TAP_STRIDE, total, on_diagonal)


def prepare(problem: Problem, shape: strips.Shape) -> tuple[Routine, int]:
    """A routine that writes float32 partial sums, and how many of those."""
    cut = strips.cut(problem, shape)
    parts = cdiv(cut.positions, shape.stacked)
    routine = routines.prepare(
        _correlate,
        reduce.first_pass(problem),
        [parts * cut.channels],
        cut.scalars,
        {"STRIP": cut.strip.for_triton(), **slabs.weight_strides(problem)},
        reads=("grad", "source"),
        divisors=cut.divisors,
        warps=shape.channels // slabs.BUNDLE,
        stages=shape.ahead + 1,
    )
    return routine, parts
