"""The depthwise weight gradient on tensor cores, for large filters of stride 1 in NCHW.

The gradient of a channel's banded matrix (see bands.py) is its windows, transposed, times its
patches of the output gradient. A tap's gradient is the sum of that along the tap's diagonal. A
block forms a few window rows' part of the product, over a share of the patches, and sums its
diagonals. Loads from L2 bound the speed.
"""

import triton
import triton.language as tl

from torchconv.errors import Refusal
from torchconv.jit import target
from torchconv.kernels.common import reduce, routines
from torchconv.kernels.common.products import Form, operand, product, rounded
from torchconv.kernels.common.sizes import cdiv, next_power_of_2
from torchconv.kernels.depthwise import bands, partial_sums
from torchconv.problem import Problem, Routine

_PRODUCT_ROWS = 128


@triton.jit
def _correlate(
    grad: tl.tensor,
    source: tl.tensor,
    partials: tl.tensor,
    shares: tl.tensor,
    channels: tl.tensor,
    patches: tl.tensor,
    abreast: tl.tensor,
    across: tl.tensor,
    source_rows: tl.tensor,
    source_columns: tl.tensor,
    target_rows: tl.tensor,
    target_columns: tl.tensor,
    row_padding: tl.tensor,
    column_padding: tl.tensor,
    first_column: tl.tensor,
    FILTER_ROWS: tl.constexpr,
    PATCHES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    FILTER_COLUMNS: tl.constexpr,
    DIAGONALS: tl.constexpr,
    WINDOW_ROWS: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    GROUPS: tl.constexpr = (FILTER_ROWS + ROWS + WINDOW_ROWS - 2) // WINDOW_ROWS
    block = tl.program_id(0)
    first_down, chunk = block % GROUPS * WINDOW_ROWS, block // GROUPS % CHUNKS
    share, channel = block // (GROUPS * CHUNKS) % shares, block // (GROUPS * CHUNKS) // shares
    first_right = first_column + chunk * CHUNK
    down = first_down - row_padding + tl.arange(0, WINDOW_ROWS * CHUNK)[None, :] // CHUNK
    right = first_right + tl.arange(0, WINDOW_ROWS * CHUNK)[None, :] % CHUNK
    row = tl.arange(0, ROWS * COLUMNS)[None, :] // COLUMNS
    column = tl.arange(0, ROWS * COLUMNS)[None, :] % COLUMNS

    # Patches for which these rows of the window are all padding are left out.
    begin = tl.maximum(row_padding - first_down - WINDOW_ROWS + ROWS, 0) // ROWS * abreast
    end = tl.cdiv(tl.maximum(source_rows + row_padding - first_down, 0), ROWS) * abreast
    end = tl.minimum(end, patches)
    length = tl.cdiv(tl.maximum(end - begin, 0), shares * PATCHES) * PATCHES
    begin += share * length
    total = tl.zeros((WINDOW_ROWS * CHUNK, ROWS * COLUMNS), tl.float32)
    for first in range(begin, tl.minimum(begin + length, end), PATCHES):
        patch = first + tl.arange(0, PATCHES)[:, None]
        sample, top, left = bands.locate(patch, abreast, across, ROWS, COLUMNS)
        plane = sample * channels + channel
        mask = (patch < end) & (top + down >= 0) & (top + down < source_rows)
        mask &= (left + right >= 0) & (left + right < source_columns)
        offset = (plane * source_rows + top) * source_columns + left
        x = tl.load(source + (offset + (down * source_columns + right)), mask, 0.0)
        inside = (patch < end) & (top + row < target_rows) & (left + column < target_columns)
        offset = (plane * target_rows + top) * target_columns + left
        g = tl.load(grad + (offset + (row * target_columns + column)), inside, 0.0)
        total = product(rounded(x, FORM).T, operand(rounded(g, FORM), FORM), total)

    window_row = tl.arange(0, WINDOW_ROWS * DIAGONALS)[:, None] // DIAGONALS
    filter_column = tl.arange(0, WINDOW_ROWS * DIAGONALS)[:, None] % DIAGONALS
    along = column + filter_column - column_padding - first_right
    diagonals = tl.gather(total, window_row * CHUNK + (along & (CHUNK - 1)), 0)
    diagonals = tl.where((along >= 0) & (along < CHUNK), diagonals, 0.0)
    sums = tl.sum(diagonals.reshape(WINDOW_ROWS * DIAGONALS, ROWS, COLUMNS), 2)

    patch_row = tl.arange(0, ROWS)[None, :]
    filter_row = first_down + window_row - patch_row
    part = (share * CHUNKS + chunk) * ROWS + patch_row
    tap = (part * FILTER_ROWS + filter_row) * FILTER_COLUMNS + filter_column
    is_tap = (filter_row >= 0) & (filter_row < FILTER_ROWS) & (filter_column < FILTER_COLUMNS)
    tl.store(partials + tap * channels + channel, sums, is_tap)


def prepare(problem: Problem, tile: bands.Tile, form: Form) -> tuple[Routine, int]:
    """For an output gradient and an input that are packed in NCHW."""
    scalars, constants, divisors = bands.cut(problem, tile)
    channels, _, filter_rows, filter_columns = problem.geometry.lifted(2).weight
    diagonals = next_power_of_2(filter_columns)
    window_rows = min(_PRODUCT_ROWS // tile.chunk, next_power_of_2(filter_rows))
    if window_rows * diagonals > 2 * _PRODUCT_ROWS:
        raise Refusal("its filter has too many diagonals for a block's registers")
    blocks = channels * constants["CHUNKS"] * cdiv(filter_rows + tile.rows - 1, window_rows)
    wanted = 8 * target.of(problem.device).multiprocessors // blocks
    shares = max(min(wanted, scalars["patches"] // (8 * tile.patches)), 1)
    first_pass = routines.prepare(
        _correlate,
        reduce.first_pass(problem),
        [blocks * shares],
        {"shares": shares, **scalars},
        {
            **constants,
            "FILTER_COLUMNS": filter_columns,
            "DIAGONALS": diagonals,
            "WINDOW_ROWS": window_rows,
            "FORM": form,
        },
        reads=("grad", "source"),
        divisors=divisors,
        warps=tile.warps,
        stages=tile.stages,
    )
    return partial_sums.after(first_pass, problem, shares * constants["CHUNKS"] * tile.rows)
