"""Any forward convolution, bundle by bundle.

A block multiplies a tile of positions by a tile of one bundle's output channels, along the
flattened filter window. Traffic from L2 bounds a narrow tile, and the tensor cores a wide one.
Each product is waited for, so the tensor cores stay busy only with several blocks at once.

Under much padding in 2D the tiles run along the batch before the height, and skip the rows of taps
that see only padding.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from torchconv.kernels.common import routines
from torchconv.kernels.common.arithmetic import unsigned_divmod, within
from torchconv.kernels.common.sizes import cdiv
from torchconv.kernels.eight_bit import tiles
from torchconv.kernels.eight_bit.tiles import coefficients, dealt, finish, gathered, product
from torchconv.kernels.grouped.sweep import Sweep
from torchconv.problem import Problem, Routine

_MUCH_PADDING = 4  # rows


@triton.jit
def _multiply(
    source: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    residual_scale: tl.tensor,
    out_scale: tl.tensor,
    residual: tl.tensor,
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
    RANK: tl.constexpr,
    SKIP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    EPILOGUE: tl.constexpr,
    STAGED: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> None:
    """A `RANK` of 0 says that each position reads only itself."""
    # Blocks that read the same positions run side by side, so that L2 serves all but one.
    TILES: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    block = tl.program_id(0)
    first_column, bundle = block % TILES * COLUMNS, block // TILES % BUNDLES
    row = block // (TILES * BUNDLES) * ROWS + tl.arange(0, ROWS)[:, None]
    rows = batch * out_depth * out_height * out_width
    exists = row < rows
    # Rows past the last repeat it, and columns past the last wrap round, which spares them a mask.
    row = tl.minimum(row, rows - 1)
    WINDOW: tl.constexpr = FILTER[0] * FILTER[1] * FILTER[2] * INPUTS
    filters = (bundle * OUTPUTS + (first_column + dealt(COLUMNS)[:, None]) % OUTPUTS) * WINDOW

    corner = row
    if RANK > 0:
        sample, w = unsigned_divmod(row, out_width)
        d, h = 0, 0
        if SKIP:
            h, sample = unsigned_divmod(sample, batch)
            row = (sample * out_height + h) * out_width + w
        elif RANK > 1:
            sample, h = unsigned_divmod(sample, out_height)
        if RANK > 2:
            sample, d = unsigned_divmod(sample, out_depth)
        d = d * STRIDE[0] - PADDING[0]
        h = h * STRIDE[1] - PADDING[1]
        w = w * STRIDE[2] - PADDING[2]
        corner = ((sample * depth + d) * height + h) * width + w
    corner = corner * (BUNDLES * INPUTS) + bundle * INPUTS

    column = first_column + tl.arange(0, COLUMNS)
    index = row * (BUNDLES * OUTPUTS) + (bundle * OUTPUTS + column[None, :])
    written = exists & (column[None, :] < OUTPUTS)
    # Loaded after the loop, it would have Triton send the sums through shared memory.
    added = None if residual is None else tl.load(residual + index, written)

    begin, end = 0, (WINDOW + STEP - 1) // STEP
    if SKIP:
        skipped = tl.cdiv(tl.maximum(-tl.max(h), 0), DILATION[1])
        reached = tl.minimum(tl.cdiv(tl.maximum(height - tl.min(h), 0), DILATION[1]), FILTER[1])
        begin = tl.minimum(skipped, reached) * (FILTER[2] * INPUTS) // STEP
        end = tl.cdiv(reached * (FILTER[2] * INPUTS), STEP)

    total = tl.zeros((ROWS, COLUMNS), tl.int32 if source.dtype.element_ty.is_int() else tl.float32)
    for step in range(begin, end):
        k = step * STEP + tl.arange(0, STEP)[None, :]
        if INPUTS % STEP == 0:
            # One tap for the whole step keeps its arithmetic scalar.
            tap = step // (INPUTS // STEP)
            channel, in_window = k - tap * INPUTS, tl.full((1, 1), True, tl.int1)
        else:
            tap, channel, in_window = k // INPUTS, k % INPUTS, k < WINDOW
        reach_d = tap // (FILTER[1] * FILTER[2]) * DILATION[0] if FILTER[0] > 1 else 0
        reach_h = tap // FILTER[2] % FILTER[1] * DILATION[1]
        reach_w = tap % FILTER[2] * DILATION[2]
        mask = in_window
        if PADDING[0] > 0:
            mask &= within(d + reach_d, depth)
        if PADDING[1] > 0:
            mask &= within(h + reach_h, height)
        if PADDING[2] > 0:
            mask &= within(w + reach_w, width)
        reach = ((reach_d * height + reach_h) * width + reach_w) * (BUNDLES * INPUTS)
        x = tl.load(source + (corner + (reach + channel)), mask, 0.0)
        total = product(x, tl.load(weight + (filters + k), in_window, 0.0), total, STAGED)

    output = bundle * OUTPUTS + column % OUTPUTS
    loaded = coefficients(scale, bias, residual_scale, out_scale, output, PER_CHANNEL)
    DTYPE: tl.constexpr = target.dtype.element_ty
    y = finish(gathered(total), added, loaded, DTYPE, EPILOGUE, INTERPRETED)
    tl.store(target + index, y, written)


class Tiling(NamedTuple):
    rows: int
    columns: int
    step: int = 128
    stages: int = 3


def is_pointwise(sweep: Sweep) -> bool:
    return {*sweep.filter, *sweep.stride} == {1} and not any(sweep.padding)


def blocks(sweep: Sweep, tiling: Tiling) -> int:
    rows = cdiv(sweep.batch * math.prod(sweep.target), tiling.rows)
    return rows * cdiv(sweep.outputs, tiling.columns) * sweep.bundles


def prepare(problem: Problem, sweep: Sweep, tiling: Tiling) -> Routine:
    """A routine that takes the bundled weight."""
    rank = 0 if is_pointwise(sweep) else problem.geometry.rank
    return routines.prepare(
        _multiply,
        problem,
        [blocks(sweep, tiling)],
        sweep.sizes(),
        {
            **sweep.constants(),
            "STRIDE": sweep.stride,
            "RANK": rank,
            "SKIP": rank == 2 and sweep.padding[1] >= _MUCH_PADDING,
            "ROWS": tiling.rows,
            "COLUMNS": tiling.columns,
            "STEP": tiling.step,
            **tiles.constants(problem),
        },
        reads=tiles.INPUTS,
        stages=tiling.stages,
    )
