"""A dense 1x1 convolution whose input channels fit in one product.

Memory bandwidth bounds it. A block keeps one tile of filters and their coefficients, and streams
tiles of positions past them, with the next ones' input and residual already on their way.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from torchconv.jit import target
from torchconv.kernels.common import routines
from torchconv.kernels.common.sizes import cdiv, next_power_of_2
from torchconv.kernels.eight_bit import tiles
from torchconv.kernels.eight_bit.tiles import coefficients, dealt, finish, gathered, product
from torchconv.kernels.grouped.sweep import Sweep
from torchconv.problem import Problem, Routine

_SPARE_BYTES = 3 * 1024  # of shared memory


@triton.jit
def _stream(
    source: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    residual_scale: tl.tensor,
    out_scale: tl.tensor,
    residual: tl.tensor,
    target: tl.tensor,
    rows: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    PER_CHANNEL: tl.constexpr,
    EPILOGUE: tl.constexpr,
    STAGED: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    DTYPE: tl.constexpr = target.dtype.element_ty
    block = tl.program_id(0)
    column = block % TILES * COLUMNS + tl.arange(0, COLUMNS)
    k = tl.arange(0, STEP)[None, :]
    filters = (block % TILES * COLUMNS + dealt(COLUMNS)[:, None]) % OUTPUTS * INPUTS
    filters = tl.load(weight + (filters + k), k < INPUTS, 0.0)
    loaded = coefficients(scale, bias, residual_scale, out_scale, column % OUTPUTS, PER_CHANNEL)

    apart = tl.num_programs(0) // TILES * ROWS
    for first_row in tl.range(block // TILES * ROWS, rows, apart, num_stages=STAGES):
        row = first_row + tl.arange(0, ROWS)[:, None]
        x = tl.load(source + (row * INPUTS + k), (row < rows) & (k < INPUTS), 0.0)
        index, written = row * OUTPUTS + column[None, :], (row < rows) & (column < OUTPUTS)[None, :]
        added = None if residual is None else tl.load(residual + index, written)
        total = gathered(product(x, filters, None, STAGED))
        y = finish(total, added, loaded, DTYPE, EPILOGUE, INTERPRETED)
        tl.store(target + index, y, written)


class Tiling(NamedTuple):
    rows: int = 64
    columns: int = 64
    stages: int = 3


def _fitting(problem: Problem, tiling: Tiling, step: int) -> int:
    """How many blocks shared memory holds."""
    rows, columns, stages = tiling
    waiting = (stages - 1) * problem.residual.dtype.itemsize if problem.residual else 0
    shared = (columns + stages * rows) * step + rows * columns * (
        waiting + problem.result.dtype.itemsize
    )
    return (target.of(problem.device).shared_bytes - _SPARE_BYTES) // shared


def prepare(problem: Problem, sweep: Sweep, tiling: Tiling) -> Routine:
    rows, across = sweep.batch * math.prod(sweep.target), cdiv(sweep.outputs, tiling.columns)
    step = max(next_power_of_2(sweep.inputs), 32)
    while tiling.stages > 1 and not _fitting(problem, tiling, step):
        tiling = tiling._replace(stages=tiling.stages - 1)
    # With more blocks than a multiprocessor runs at once, the last would run alone.
    resident = max(min(_fitting(problem, tiling, step), 4 if tiling.columns <= 64 else 2), 1)
    room = max(resident * target.of(problem.device).multiprocessors // across, 1)
    return routines.prepare(
        _stream,
        problem,
        [across * min(room, cdiv(rows, tiling.rows))],
        {"rows": rows},
        {
            "INPUTS": sweep.inputs,
            "OUTPUTS": sweep.outputs,
            "ROWS": tiling.rows,
            "COLUMNS": tiling.columns,
            "STEP": step,
            "STAGES": tiling.stages,
            **tiles.constants(problem),
        },
        reads=tiles.INPUTS,
        stages=tiling.stages,
        registers=min(512 // resident // 8 * 8, 255),
    )
