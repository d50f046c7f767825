"""The forward pass and the input gradient of any channels-last convolution, bundle by bundle.

A block multiplies a tile of positions by a tile of one bundle's output channels, along the
flattened filter window. Traffic from L2 bounds a narrow tile, and the tensor cores a wide one.

- Folding makes neighbouring output columns into further channels, with the filter shifted for
  each. A long filter's input is then read once for them all.
- A strided input gradient runs in phases, each of which meets only some of the taps.
- A 1x1 filter may read a channels-first source, and any filter may write a channels-first target
  unless it folds, splits or has phases.
- Splitting shares the window among blocks when there are too few tiles.
- Under a split or much padding the tiles run along the batch before the height, and skip the rows
  of taps that see only padding.
- A kernel that measures its result tiles each sample apart. Each tile, phase and fold is a run.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from torchconv.jit import launch, target
from torchconv.kernels.common import moments, products, reduce, routines
from torchconv.kernels.common.arithmetic import within
from torchconv.kernels.common.epilogue import deliver
from torchconv.kernels.common.pipeline import Loop
from torchconv.kernels.common.products import Form, product, rounded, transposed
from torchconv.kernels.common.sizes import cdiv
from torchconv.kernels.grouped.sweep import Sweep
from torchconv.kernels.grouped.tiles import widths
from torchconv.problem import Problem, Routine

_MUCH_PADDING = 4  # rows


@triton.jit
def _axis(
    position: tl.tensor,
    phase: tl.tensor,
    TAPS: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    SPREAD: tl.constexpr,
) -> tl.tuple:
    """Where each position starts reading, the first tap that it meets, and how many it meets."""
    if SPREAD == 1:
        start, first, count = position * STRIDE - PADDING, 0, TAPS
    else:
        first = (PADDING % SPREAD + SPREAD - phase) % SPREAD
        start = position + (phase + first - PADDING) // SPREAD
        count = (TAPS + SPREAD - 1 - first) // SPREAD
    return start, first, count


@triton.jit
def _filter_tile(
    weight: tl.tensor,
    column: tl.tensor,
    offset: tl.tensor,
    tap: tl.tensor,
    mask: tl.tensor,
    BUNDLES: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    FILTER: tl.constexpr,
    STRIDE: tl.constexpr,
    FOLD: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tuple:
    """Columns past the last wrap round, which spares them a mask."""
    WINDOW: tl.constexpr = FILTER[0] * FILTER[1] * FILTER[2] * INPUTS
    index = column % OUTPUTS * WINDOW
    if FOLD > 1:
        shift = column // OUTPUTS * STRIDE[2]
        index -= shift * INPUTS
        mask &= within(tap - shift[:, None], FILTER[2])
    weight += index[:, None] + offset
    return transposed(products.load(weight, mask, BUNDLES * OUTPUTS * WINDOW, 1, FORM))


@triton.jit
def _write(
    total: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    target: tl.tensor,
    partials: tl.tensor,
    runs: tl.tensor,
    place: tl.tensor,
    room: tl.tensor,
    channel_stride: tl.tensor,
    column: tl.tensor,
    bundle: tl.tensor,
    BUNDLES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    FOLD: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    """`place` is each row's index in channel 0, and `room` how many of its positions exist."""
    channel, shift = bundle * OUTPUTS + column % OUTPUTS, column // OUTPUTS
    offset = shift * (BUNDLES * OUTPUTS) + channel
    if channel_stride is not None:
        offset = channel * channel_stride
    index = place[:, None] + offset[None, :]
    if bias is not None:
        bias = tl.load(bias + channel)[None, :]
    mask = shift[None, :] < room[:, None]
    deliver(total, bias, residual, target, index, mask, EPILOGUE)
    if partials is not None:
        # Read back from L2, a thread has more rows of fewer columns, and far less to exchange.
        tl.debug_barrier()
        stored, count = tl.load(target + index, mask, 0.0), tl.zeros(shift.shape, tl.float32)
        for fold in tl.static_range(FOLD):
            count = tl.where(shift == fold, tl.sum((room > fold).to(tl.float32)), count)
        moments.of_tile(stored, mask, count, partials + (channel * runs + shift) * 4, shift < FOLD)


@triton.jit
def _multiply(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    target: tl.tensor,
    partials: tl.tensor,
    batch: tl.tensor,
    depth: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_depth: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    volume: tl.tensor,
    BUNDLES: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    FILTER: tl.constexpr,
    PADDING: tl.constexpr,
    DILATION: tl.constexpr,
    STRIDE: tl.constexpr,
    SPREAD: tl.constexpr,
    FOLD: tl.constexpr,
    SPLIT: tl.constexpr,
    SKIP: tl.constexpr,
    PLANAR_SOURCE: tl.constexpr,
    PLANAR_TARGET: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TAIL: tl.constexpr,
    STEP: tl.constexpr,
    FORM: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    # Blocks that read the same positions run side by side, so that L2 serves all but one.
    TILES: tl.constexpr = (FOLD * OUTPUTS + COLUMNS + TAIL - 1) // (COLUMNS + TAIL)
    PHASES: tl.constexpr = SPREAD[0] * SPREAD[1] * SPREAD[2]
    block = tl.program_id(0)
    column = block % TILES * (COLUMNS + TAIL) + tl.arange(0, COLUMNS)
    phase = block // TILES % PHASES
    bundle = block // (TILES * PHASES) % BUNDLES
    row = block // (TILES * PHASES * BUNDLES) * ROWS + tl.arange(0, ROWS)
    phase_d, phase_h = phase // (SPREAD[1] * SPREAD[2]), phase // SPREAD[2] % SPREAD[1]
    phase_w = phase % SPREAD[2]

    planes, lines = tl.cdiv(out_depth, SPREAD[0]), tl.cdiv(out_height, SPREAD[1])
    across = tl.cdiv(out_width, SPREAD[2] * FOLD)
    IN_ORDER: tl.constexpr = FOLD * PHASES == 1
    rows = batch * volume if IN_ORDER else batch * planes * lines * across
    runs = 0
    if partials is not None:
        each = planes * lines * across
        tile, tiles = block // (TILES * PHASES * BUNDLES), tl.cdiv(each, ROWS)
        own, runs = tile // tiles, tiles * (PHASES * FOLD)
        row, rows = row - own * (tiles * ROWS - each), (own + 1) * each
        partials += (own * (BUNDLES * OUTPUTS) * runs + (tile % tiles * PHASES + phase) * FOLD) * 4
    exists = row < rows
    # Rows past the last repeat it, which spares them a mask.
    line, w = tl.minimum(row, rows - 1) // across, tl.minimum(row, rows - 1) % across * FOLD
    if SKIP:
        sample, h, d = line % batch, line // batch % lines, line // (batch * lines)
    else:
        sample, h, d = line // (lines * planes), line % lines, line // lines % planes

    SPAN: tl.constexpr = FILTER[2] + (FOLD - 1) * STRIDE[2]
    start_d, first_d, count_d = _axis(d, phase_d, FILTER[0], STRIDE[0], PADDING[0], SPREAD[0])
    start_h, first_h, count_h = _axis(h, phase_h, FILTER[1], STRIDE[1], PADDING[1], SPREAD[1])
    start_w, first_w, count_w = _axis(w, phase_w, SPAN, STRIDE[2], PADDING[2], SPREAD[2])
    if SKIP and FILTER[1] > 1:
        skipped = tl.cdiv(tl.maximum(-tl.max(start_h), 0), DILATION[1])
        reached = tl.cdiv(tl.maximum(height - tl.min(start_h), 0), DILATION[1])
        count_h = tl.maximum(tl.minimum(count_h, reached) - skipped, 0)
        first_h += skipped * SPREAD[1]
        start_h += skipped * DILATION[1]
    corner = ((sample * depth + start_d) * height + start_h) * width + start_w
    corner = corner * (BUNDLES * INPUTS) + bundle * INPUTS
    weight += bundle * (OUTPUTS * FILTER[0] * FILTER[1] * FILTER[2] * INPUTS)

    length = count_d * count_h * count_w * INPUTS
    # The pipeline works out a step's addresses even if there is no step to take.
    if SPREAD[2] > 1:
        count_w = tl.maximum(count_w, 1)
    if SPREAD[1] > 1 or SKIP:
        count_h = tl.maximum(count_h, 1)
    begin, end = 0, tl.cdiv(length, STEP)
    if SPLIT:
        share = tl.cdiv(end, tl.num_programs(1))
        begin = tl.program_id(1) * share
        end = tl.minimum(begin + share, end)
        target += tl.program_id(1) * batch * volume * BUNDLES * OUTPUTS

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    if TAIL > 0:
        tail = tl.zeros((ROWS, TAIL), tl.float32)
        tail_column = block % TILES * (COLUMNS + TAIL) + COLUMNS + tl.arange(0, TAIL)
    for step in range(begin, end):
        k = step * STEP + tl.arange(0, STEP)[None, :]
        if INPUTS % STEP == 0:
            # One tap for the whole step keeps its arithmetic scalar.
            tap = step // (INPUTS // STEP)
            in_window = tl.full((1, 1), True, tl.int1)
        else:
            tap = k // INPUTS
            in_window = k < length
        channel = k - tap * INPUTS if INPUTS % STEP == 0 else k % INPUTS
        tap_d, tap_h, tap_w = 0, 0, tap
        if FILTER[0] * FILTER[1] > 1:
            tap_h, tap_w = tap // count_w, tap % count_w
        if FILTER[0] > 1:
            tap_d, tap_h = tap_h // count_h, tap_h % count_h

        if PLANAR_SOURCE:
            mask = in_window & exists[:, None]
            index = (row // volume * (BUNDLES * INPUTS) * volume + row % volume)[:, None]
            index += (bundle * INPUTS + channel) * volume
        else:
            mask = in_window & within(start_w[:, None] + tap_w * DILATION[2], width)
            if FILTER[1] > 1 or PADDING[1] != 0 or SPREAD[1] > 1:
                mask &= within(start_h[:, None] + tap_h * DILATION[1], height)
            if FILTER[0] > 1 or PADDING[0] != 0 or SPREAD[0] > 1:
                mask &= within(start_d[:, None] + tap_d * DILATION[0], depth)
            reach = tap_d * DILATION[0] * height + tap_h * DILATION[1]
            reach = reach * width + tap_w * DILATION[2]
            index = corner[:, None] + (reach * (BUNDLES * INPUTS) + channel)
        x = rounded(tl.load(source + index, mask, 0.0), FORM)

        offset = (first_d + tap_d * SPREAD[0]) * FILTER[1] + first_h + tap_h * SPREAD[1]
        offset = (offset * FILTER[2] + first_w + tap_w * SPREAD[2]) * INPUTS + channel
        filters = _filter_tile(
            weight, column, offset, tap_w, in_window,
            BUNDLES, INPUTS, OUTPUTS, FILTER, STRIDE, FOLD, FORM,
        )  # fmt: skip
        # Every load comes before the first product. If two operands take turns at one place in
        # shared memory, ptxas 12.8 may describe the second with a register that it never set.
        if TAIL > 0:
            tail_filters = _filter_tile(
                weight, tail_column, offset, tap_w, in_window,
                BUNDLES, INPUTS, OUTPUTS, FILTER, STRIDE, FOLD, FORM,
            )  # fmt: skip
        total = product(x, filters, total)
        if TAIL > 0:
            tail = product(x, tail_filters, tail)

    channel_stride = volume if PLANAR_TARGET else None
    room = exists.to(tl.int32)
    if PLANAR_TARGET:
        place = row // volume * (BUNDLES * OUTPUTS) * volume + row % volume
    elif IN_ORDER and SPLIT == SKIP:
        place = row * (BUNDLES * OUTPUTS)
    else:
        d, h, w = d * SPREAD[0] + phase_d, h * SPREAD[1] + phase_h, w * SPREAD[2] + phase_w
        place = (((sample * out_depth + d) * out_height + h) * out_width + w) * (BUNDLES * OUTPUTS)
        exists &= (d < out_depth) & (h < out_height)
        room = tl.where(exists, tl.minimum(out_width - w, FOLD), 0)
    _write(
        total, bias, residual, target, partials, runs, place, room, channel_stride,
        column, bundle, BUNDLES, OUTPUTS, FOLD, EPILOGUE,
    )  # fmt: skip
    if TAIL > 0:
        _write(
            tail, bias, residual, target, partials, runs, place, room, channel_stride,
            tail_column, bundle, BUNDLES, OUTPUTS, FOLD, EPILOGUE,
        )  # fmt: skip


class Tiling(NamedTuple):
    rows: int = 128
    columns: int = 128  # at most
    fold: int = 1  # needs a last axis without dilation or spread
    step_bytes: int = 128
    stages: int = 3


def blocks(sweep: Sweep, tiling: Tiling) -> int:
    apart = (*sweep.spread[:2], sweep.spread[2] * tiling.fold)
    rows = sweep.batch * math.prod(map(cdiv, sweep.target, apart))
    columns = tiling.fold * sweep.outputs
    tiles = cdiv(columns, sum(widths(columns, tiling.columns)))
    return cdiv(rows, tiling.rows) * tiles * sweep.bundles * math.prod(sweep.spread)


def runs(sweep: Sweep, tiling: Tiling) -> int:
    """Of one sample's channel, in a kernel that measures."""
    apart = (*sweep.spread[:2], sweep.spread[2] * tiling.fold)
    return cdiv(math.prod(map(cdiv, sweep.target, apart)), tiling.rows) * math.prod(apart)


def prepare(
    problem: Problem, sweep: Sweep, tiling: Tiling, splits: int, form: Form, measures: bool = False
) -> Routine:
    """A routine that takes the bundled weight. One that `measures` is channels-last and unsplit.

    Several splits, which take no fold or spread, write float32 partial sums without an epilogue, in
    the order of the tiles: lines, samples, columns, channels.
    """
    dtype = problem.dtype
    columns, tail = widths(tiling.fold * sweep.outputs, tiling.columns)
    step = tiling.step_bytes // dtype.itemsize
    # A step that divides the channels is cheaper, if it is not much shorter.
    step = step // 2 if sweep.inputs % step == step // 2 >= 32 else step
    step = min(step, form.split or step)
    loop = Loop(tiling.rows, columns + tail, step, tiling.stages, dtype.itemsize, form, stored=True)
    loop = loop.fitted(target.of(problem.device))
    sums = tiling.rows * (columns + tail) * form.parts
    planar_source, planar_target = (
        "nhwc" not in t.layouts for t in (problem.source, problem.result)
    )
    volume = math.prod(sweep.target)
    vector = launch.divisor(volume, most=8 if planar_source or planar_target else 1)
    if vector < 8 and problem.geometry.rank == 1:
        vector = 1  # Lengths vary from call to call, and each class of them is compiled.
    padded = sweep.padding[1] >= _MUCH_PADDING and max(tiling.fold, *sweep.spread) == 1
    apart = sweep.batch * blocks(sweep._replace(batch=1), tiling) if measures else 0
    return routines.prepare(
        _multiply,
        problem if splits == 1 else reduce.first_pass(problem),
        [apart if measures else blocks(sweep, tiling), splits],
        {**sweep.sizes(), "volume": volume},
        {
            **sweep.constants(),
            "STRIDE": sweep.stride,
            "SPREAD": sweep.spread,
            "FOLD": tiling.fold,
            "SPLIT": splits > 1,
            "SKIP": splits > 1 or (padded and not planar_target and not measures),
            "PLANAR_SOURCE": planar_source,
            "PLANAR_TARGET": planar_target,
            "ROWS": tiling.rows,
            "COLUMNS": columns,
            "TAIL": tail,
            "STEP": loop.depth,
            "FORM": form,
        },
        measures=measures,
        divisors={"volume": vector},
        warps=8 if sums > 128 * 96 else 4,
        stages=loop.stages,
    )
