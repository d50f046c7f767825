"""Depthwise forward and input gradient on tensor cores, for middling filters in NCHW.

A block is one warp, which walks down a stack of one channel's strips (see strips.py) as a thread of
direct.py walks down one. A row of the stack is a matrix, and each row of the filter is a small
banded matrix that stays in shared memory. Memory bandwidth bounds it. As in bands.py, a NaN or an
infinity in the source spreads across the strip.
"""

# Tuples grow as loops unroll, and Triton takes an annotated variable for a constant.
# mypy: disable-error-code="assignment"

from dataclasses import replace

import triton
import triton.language as tl

from torchconv.jit import target
from torchconv.jit.target import Target
from torchconv.kernels.common import routines
from torchconv.kernels.common.arithmetic import within
from torchconv.kernels.common.epilogue import deliver
from torchconv.kernels.common.pipeline import RESERVE
from torchconv.kernels.common.products import Form, operand, product, rounded
from torchconv.kernels.common.sizes import cdiv
from torchconv.kernels.depthwise import rows, strips
from torchconv.problem import Problem, Routine


@triton.jit
def _load_bands(weight: tl.tensor, STRIP: tl.constexpr, FORM: tl.constexpr) -> tl.tuple:
    """For each row of the filter, the matrix that takes a strip's sources to its targets."""
    source = tl.arange(0, STRIP.source_runs[0][1])[:, None] + STRIP.source_runs[0][0]
    target = tl.arange(0, STRIP.target_columns)[None, :]
    if STRIP.transposed:
        shift = target - source * STRIP.column_stride + STRIP.column_padding
    else:
        shift = source - target * STRIP.column_stride + STRIP.column_padding
    tap = shift // STRIP.column_dilation
    in_band = within(tap, STRIP.column_taps)
    in_band &= tap * STRIP.column_dilation == shift
    bands = ()
    for row in tl.static_range(STRIP.depth_taps * STRIP.row_taps):
        band = tl.load(weight + tap + row * STRIP.column_taps, in_band, 0.0)
        bands += (operand(rounded(band, FORM), FORM),)
    return bands


@triton.jit
def _accumulate(
    pending: tl.tuple, loaded: tl.tuple, bands: tl.tuple, STRIP: tl.constexpr, FORM: tl.constexpr
) -> tl.tuple:
    sums = ()
    for r in tl.static_range(len(pending)):
        total = pending[r]
        for plane in tl.static_range(STRIP.depth_taps):
            for i in tl.static_range(len(STRIP.row_terms[r])):
                x = loaded[plane * STRIP.source_rows + STRIP.row_terms[r][i][0]][0][0]
                band = bands[plane * STRIP.row_taps + STRIP.row_terms[r][i][1]]
                total = product(rounded(x, FORM), band, total)
        sums += (total,)
    return sums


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
    FORM: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    _channel, reading, writing = rows.locate(
        neighbours, counts, sizes, source_pitches, target_pitches, STRIP
    )
    first_step, end_step = steps
    _, channels, _, _, segment = counts
    origin, own_rows, row_pitch, column, columns = writing
    channel = tl.program_id(0) % channels
    bands = _load_bands(weight + channel * STRIP.taps, STRIP, FORM)
    fresh = tl.zeros((STRIP.per_block, STRIP.target_columns), tl.float32)
    if bias is not None:
        fresh += tl.load(bias + channel).to(tl.float32)
    pending = rows.repeat((fresh,), (STRIP.lag + 1) * STRIP.target_rows)

    for step in range(first_step, segment + STRIP.lag):
        loaded = rows.load_source(source, reading, step, end_step, STRIP)
        pending = _accumulate(pending, loaded, bands, STRIP, FORM)
        for r in tl.static_range(STRIP.target_rows):
            row = (step - STRIP.lag) * STRIP.target_rows + r
            offset = origin + row * row_pitch
            present = tl.where(within(row, own_rows), columns, 0)
            index, mask = rows.target_run(0, column, present, 0, STRIP)
            added = None if residual is None else residual + offset
            deliver(pending[r], None, added, target + offset, index, mask, EPILOGUE)
        pending = pending[STRIP.target_rows :] + rows.repeat((fresh,), STRIP.target_rows)


def _stages(strip: strips.Strip, itemsize: int, form: Form, gpu: Target) -> int:
    """As many as fit in shared memory beside the bands and a row of results."""
    run = strip.source_runs[0][1] * strip.depth_taps * itemsize
    bands = strip.row_taps * run * strip.target_columns * form.parts
    room = gpu.shared_bytes - bands - strip.per_block * strip.target_columns * 4 - RESERVE
    return min(max(room // (strip.per_block * strip.source_rows * run), 1), strip.ahead + 1)


def prepare(problem: Problem, shape: strips.Shape, form: Form) -> tuple[Routine, int]:
    """A routine, and its scratch bytes."""
    cut = strips.cut(problem, shape)
    # A band is mostly zeros, which add no error. Cut any finer, Triton would keep it in registers.
    form = replace(form, split=32) if form.split else form
    routine = routines.prepare(
        _convolve,
        problem,
        [cdiv(cut.positions, shape.stacked) * cut.channels],
        {"neighbours": shape.stacked, **cut.scalars},
        {"STRIP": cut.strip.for_triton(), "FORM": form},
        divisors=cut.divisors,
        warps=1,
        stages=_stages(cut.strip, problem.dtype.itemsize, form, target.of(problem.device)),
    )
    return routine, 0
